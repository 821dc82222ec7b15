"""The OSv runtime's reader of NoCloud disks, on disks that pycdlib writes."""

import pytest

from tests.runtime.targets import NAMINGS, SECTOR, iso

FILES = {"user-data": b"user", "meta-data": b"meta"}


@pytest.fixture(params=NAMINGS)
def read(request, parse):
    return lambda files, **more: parse("iso", iso(files, **NAMINGS[request.param], **more))[0]


@pytest.mark.parametrize("size", [0, 1, SECTOR, 3 * SECTOR + 1])
def test_both_files_are_read_whole(read, size):
    data = (b"0123456" * SECTOR)[:size]
    assert read(FILES | {"user-data": data}) == data + b"|meta"


def test_they_are_found_in_a_folder_of_several_sectors(read):
    assert read(FILES | {f"file-{index}": b"x" for index in range(150)}) == b"user|meta"


def test_an_editors_copy_is_not_taken_for_the_file(read):
    assert read(FILES | {"user-data.bak": b"old", "meta-data.old": b"old"}) == b"user|meta"


def test_a_folder_is_not_taken_for_the_file(read):
    assert read(FILES | {"user-data": None}) == b"|meta"


@pytest.mark.parametrize(("label", "seen"), [("CIDATA", b"user|meta"), ("cidata2", b"no seed")])
def test_the_label_decides(read, label, seen):
    assert read(FILES, label=label) == seen


def test_a_disk_that_is_cut_off_says_so(parse):
    [seen] = parse("iso", iso(FILES)[: -SECTOR // 2])
    assert seen.startswith(b"died: the cidata disk is cut off")


def test_a_record_that_ends_outside_its_folder_is_not_read(parse):
    disk = bytearray(iso(FILES))
    record = disk.index(b"USER_DATA") - 33
    disk[166:170] = (record % SECTOR + disk[record] - 1).to_bytes(4, "little")  # the root's size
    assert parse("iso", bytes(disk)) == [b"|meta"]


def test_a_name_that_ends_outside_its_record_is_not_read(parse):
    disk = iso(FILES, rock_ridge="1.09").replace(b"USER_DATA", b"ELSEWHERE")
    overlong = disk.replace(b"NM\x0e\1\0user-dataP", b"NM\xff\1\0user-data\0")
    assert parse("iso", disk, overlong) == [b"user|meta", b"|meta"]

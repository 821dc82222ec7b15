"""A guest's memory in a save. This process's own memory stands for the guest's."""

import ctypes
import mmap
import random
import shutil
from pathlib import Path

import pytest

from osvhpc.job.snapshot import pages
from osvhpc.vm.memory import EXTENT, PAGE, Block

SIZE = 16 * EXTENT


@pytest.fixture(params=["private", "shared"])
def new_memory(request, tmp_path_factory):
    def make():
        if request.param == "private":
            data = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
            address = ctypes.addressof(ctypes.c_char.from_buffer(data))
            return data, Block(Path("/proc/self/mem"), address, SIZE)
        with (path := tmp_path_factory.mktemp("dimm") / "file").open("w+b") as file:
            file.truncate(SIZE)
            return mmap.mmap(file.fileno(), SIZE), Block(path, 0, SIZE)

    return make


def save(block, folder, earlier=None, meanwhile=None):
    folder.mkdir()
    writer = pages.Writer(block, path := folder / "1.ram.index", earlier)
    if meanwhile:
        writer.scan()
        meanwhile()
    writer.scan()
    index, packs = writer.finish()
    path.write_bytes(index)
    assert {*packs, path} == set(folder.iterdir())
    written = sum(pack.stat().st_size for pack in packs if pack.stat().st_nlink == 1)
    if earlier:
        shutil.rmtree(earlier.parent)
    return path, written // PAGE


def test_only_pages_that_are_used_and_changed_are_written(new_memory, tmp_path):
    data, block = new_memory()
    data[EXTENT : EXTENT + 100 * PAGE] = random.Random(1).randbytes(100 * PAGE)
    data[-PAGE:] = bytes(PAGE)
    first, written = save(block, tmp_path / "first")
    assert written == 100
    for page in range(0, 100, 10):
        data[EXTENT + page * PAGE] ^= 1
    second, written = save(block, tmp_path / "second", first)
    assert written == 10
    assert save(block, tmp_path / "third", second)[1] == 0


def test_every_save_of_a_series_loads_and_stays_small(new_memory, tmp_path):
    (data, block), chance, last = new_memory(), random.Random(2), None

    def change():
        for page in chance.sample(range(SIZE // PAGE), chance.choice([3, 30, 600])):
            data[page * PAGE : (page + 1) * PAGE] = chance.choice(
                [bytes(PAGE), chance.randbytes(PAGE), chance.randbytes(PAGE)]
            )

    for number in range(25):
        change()
        last, _ = save(block, tmp_path / str(number), last, chance.choice([None, change]))
        copy, other = new_memory()
        copy[chance.randrange(SIZE)] = 1
        pages.load(other, last)
        assert copy[:] == data[:]
        assert sum(each.stat().st_size for each in last.parent.iterdir()) < 3 * SIZE

"""Images that cannot boot are refused before any guest starts."""

import struct
import subprocess
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import boot_disks

SIZE = 1 << 20
ARM64 = "b921b045-1df0-41c3-af44-4c6f280d3fae"
X86_64 = "4f68bce3-e8cd-4db1-96e7-fbcaf984b709"


def disk(code=b"\xeb", root=None):
    """It has one partition, which fills it; in a GPT if ROOT gives its type."""
    entry = struct.pack("<4xB3xII", 0xEE if root else 0x83, 1, SIZE // 512 - 1)
    data = (code.ljust(446, b"\0") + entry).ljust(510, b"\0") + b"\x55\xaa"
    if root:
        data += b"EFI PART".ljust(512, b"\0")
        data += struct.pack("<16s24xQ80x", uuid.UUID(root).bytes_le, SIZE // 512 - 1)
    return data.ljust(17 << 10, b"\0").ljust(SIZE, b"x")


def saved(folder, data, form):
    (folder / "source").write_bytes(data)
    command = ["qemu-img", "convert", "-f", "raw", "-O", form, "source", "an, image"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "an, image"


@pytest.mark.parametrize("form", ["raw", "qcow2"])
@pytest.mark.parametrize("root", [None, X86_64])
def test_a_whole_image_passes_until_it_is_cut_off(tmp_path, form, root):
    image = saved(tmp_path, disk(root=root), form)
    boot_disks.require_bootable(image)
    assert boot_disks.format_of(image) == form
    image.write_bytes(image.read_bytes()[: SIZE // 2])
    with pytest.raises(OsvhpcError, match="is cut off"):
        boot_disks.require_bootable(image)


@pytest.mark.parametrize("form", ["raw", "qcow2"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (disk(b"", ARM64), "is for arm64"),
        (disk(b"", X86_64), "no x86 boot code"),
        (b"<html>Not found</html>", "not a bootable disk"),
        (b"", "not a bootable disk|cut off"),
    ],
    ids=["arm64", "uefi", "text", "empty"],
)
def test_an_unfit_image(tmp_path, form, data, words):
    with pytest.raises(OsvhpcError, match=words):
        boot_disks.require_bootable(saved(tmp_path, data, form))


@given(st.integers(0, 2000), st.binary(max_size=64), st.integers(0, 2000))
def test_a_damaged_head_gets_a_verdict(place, noise, size):
    whole = disk(root=X86_64)[:2000]
    head = (whole[:place] + noise + whole[place + len(noise) :])[:size]
    problem = boot_disks.head_problem(head, SIZE)
    assert problem or head[510:512] == b"\x55\xaa"


def test_names_in_the_pool(tmp_path):
    (tmp_path / "debian.qcow2").touch()
    assert boot_disks.find("debian", str(tmp_path)) == tmp_path / "debian.qcow2"
    with pytest.raises(OsvhpcError, match="no image named debain") as caught:
        boot_disks.find("debain", str(tmp_path))
    assert "debian" in caught.value.hint
    with pytest.raises(OsvhpcError, match="does not exist"):
        boot_disks.find(str(tmp_path / "absent"), None)

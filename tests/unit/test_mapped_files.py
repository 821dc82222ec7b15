"""The rank proxy's half of writing back a mapped file."""

import ctypes
import errno
import os
import random

import pytest

from osvhpc.job.proxy import mapped_files
from osvhpc.runtime.abi.wire import STORE_RUN

PAGE = 4096


def forbidden(*_):
    ctypes.set_errno(errno.EPERM)
    return -1


@pytest.fixture(params=["allowed", "forbidden"])
def fd(request, tmp_path, monkeypatch):
    """Five pages of dots, where process_vm_readv is allowed or forbidden."""
    if request.param == "forbidden":
        monkeypatch.setattr(mapped_files._libc, "process_vm_readv", forbidden)
    (tmp_path / "file").write_bytes(b"." * 5 * PAGE)
    with open(tmp_path / "file", "a+b") as file:
        yield file.fileno()


def test_only_the_runs_change(fd):
    rng, wanted, runs, data, at = random.Random(0), bytearray(b"." * 5 * PAGE), b"", b"", PAGE
    for _ in range(2500):
        skip, new = rng.randint(0, 3), rng.randbytes(rng.randint(1, 3))
        wanted[at + skip : at + skip + len(new)] = new
        runs, data, at = runs + STORE_RUN.pack(skip, len(new)), data + new, at + skip + len(new)
    assert mapped_files.store(fd, runs, data, PAGE) == 0
    assert os.pread(fd, 6 * PAGE, 0) == wanted


def test_a_truncated_file_does_not_grow_again(fd):
    runs = STORE_RUN.pack(0, 1) + STORE_RUN.pack(2 * PAGE, 1)
    assert mapped_files.store(fd, runs, b"ab", 4 * PAGE) == 0
    assert os.pread(fd, 3 * PAGE, 4 * PAGE) == b"a" + b"." * (PAGE - 1)

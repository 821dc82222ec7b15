"""Stand-ins for the files of an OSv release."""

import functools
import gzip
import io
import tarfile
import tempfile
from pathlib import Path

from tests.unit import native

ELF = "osv-loader.elf.x86_64.gz"
BOOTSTRAP = "osv.bootstrap.mpm.x86_64"
DISK_HEAD = "osv-loader.qemu.x86_64"
BOOT_SECTOR = bytes(510) + b"\x55\xaa"
PAGE = b"<html><body>Please sign in</body></html>\n" * 30
_ROOM = "@" * 40


@functools.cache
def _template(symbol):
    with tempfile.TemporaryDirectory() as folder:
        source = f'const char banner[] = "OSv {_ROOM}"; void {symbol}(void) {{}}'
        return Path(native.library(Path(folder, "kernel"), source, "-nostdlib")).read_bytes()


def kernel(version="v0.57.0", symbol="osv_execve"):
    return _template(symbol).replace(_ROOM.encode(), f"{version}\n".ljust(40, "\0").encode())


def tar(members):
    """A member holds bytes, or is a link to a text."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def packed(data):
    return gzip.compress(data, mtime=0)


LIBRARIES = {"/libenviron.so": b"environ", "/libvdso.so": b"vdso"}


def assets(version="v0.57.0"):
    return {ELF: packed(kernel(version)), BOOTSTRAP: packed(tar(LIBRARIES)), DISK_HEAD: BOOT_SECTOR}


def kept(home):
    """All that is in the store of kernels, but its lock."""
    return sorted(p.name for p in (home / "osvhpc/store/kernels").glob("*") if p.name != ".lock")

"""Finds the cloud disk or image that img= names, and tells what would keep it from booting."""

from __future__ import annotations

import json
import os
import struct
import tempfile
import uuid
from pathlib import Path

from osvhpc.core import cache, tools
from osvhpc.core.errors import OsvhpcError, suggestion
from osvhpc.core.files import Identity

_FORMAT = 1
_SUFFIXES = ("", ".qcow2", ".img", ".raw")
_SECTOR = 512
_HEAD = 64 << 10
_QCOW2 = b"QFI\xfb"
_GPT_PROTECTIVE = 0xEE
_CHECK_FOUND_LEAKS = 3
# Types of root partition, from the Discoverable Partitions Specification.
_OTHER_ROOTS = {
    "b921b045-1df0-41c3-af44-4c6f280d3fae": "arm64",
    "69dad710-2ce4-4e3c-b16c-21a1d49abed3": "32-bit Arm",
    "c31c45e6-3f39-412e-80fb-4809c4980599": "ppc64le",
    "72ec70a6-cf74-40e6-bd49-4bda08e8f224": "riscv64",
    "5eead9a9-fe09-4a1e-a1d7-520d00531306": "s390x",
}


def find(name: str, pool: str | None) -> Path:
    """NAME is an absolute path, or a name in the pool."""
    if os.path.isabs(name):
        if not os.path.isfile(name):
            raise OsvhpcError(f"the image {name} does not exist", "check the path in img=")
        return Path(name)
    for suffix in _SUFFIXES if pool else ():
        if (path := Path(pool or "", name + suffix)).is_file():
            return path
    known = sorted(path.stem for path in Path(pool).glob("[!.]*")) if pool else []
    hint = (
        suggestion(name, known)
        if known
        else "`osvhpc linux build-image FILE` makes one for img=FILE"
    )
    raise OsvhpcError(f"there is no image named {name}, here or in the site's pool", hint)


def format_of(path: Path) -> str:
    with path.open("rb") as file:
        return "qcow2" if file.read(len(_QCOW2)) == _QCOW2 else "raw"


def _read_head(path: Path, form: str) -> tuple[bytes, int]:
    """The start of the disk as a guest sees it, and its size."""
    if form == "raw":
        with path.open("rb") as file:
            return file.read(_HEAD), path.stat().st_size
    tools.run(["qemu-img", "check", "-U", "-f", form, path], "qemu-utils", fine=_CHECK_FOUND_LEAKS)
    facts = json.loads(tools.run(["qemu-img", "info", "-U", "--output=json", path], "qemu-utils"))
    with tempfile.NamedTemporaryFile() as head:
        copy = (f"bs={_HEAD}", "count=1", f"if={path}", f"of={head.name}")
        tools.run(["qemu-img", "dd", "-U", "-f", form, *copy], "qemu-utils")
        return head.read(), facts["virtual-size"]


def head_problem(head: bytes, size: int) -> str | None:
    if head[510:512] != b"\x55\xaa":
        return "is not a bootable disk: it has no partition table or boot sector"
    entries = [struct.unpack_from("<4xB3xII", head, 446 + 16 * index) for index in range(4)]
    end = max(
        (start + count for kind, start, count in entries if kind not in (0, _GPT_PROTECTIVE)),
        default=0,
    )
    table = head[2 * _SECTOR : 34 * _SECTOR] if head[_SECTOR:].startswith(b"EFI PART") else b""
    for kind, last in struct.iter_unpack("<16s24xQ80x", table[: len(table) // 128 * 128]):
        if architecture := _OTHER_ROOTS.get(str(uuid.UUID(bytes_le=kind))):
            return f"is for {architecture}, and guests are x86-64"
        end = max(end, last + 1)
    if end * _SECTOR > size:
        return f"is cut off: its partitions need {end * _SECTOR} bytes, and it has {size}"
    if not any(head[:440]):
        return "has no x86 boot code: it is for another architecture, or for UEFI alone"
    return None


def require_bootable(path: Path) -> None:
    def make(verdict: Path) -> None:
        try:
            problem = head_problem(*_read_head(path, format_of(path)))
        except tools.ToolError as error:  # not kept: it may be a missing backing file
            reason = error.message.splitlines()[0]
            raise OsvhpcError(
                f"the image {path} is cut off or damaged ({reason})", "copy it again"
            ) from None
        verdict.write_text(problem or "")

    key = (_FORMAT, str(path), Identity.of(path))
    if problem := cache.cached("bootable", key, make, limit=1 << 20).read_text():
        raise OsvhpcError(
            f"the image {path} {problem}", "use a whole x86-64 cloud image that a BIOS boots"
        )

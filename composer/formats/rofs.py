"""Writes ROFS, OSv's read-only file system, with no VM and no root."""

from __future__ import annotations

import os
import shutil
import stat
import struct
from collections.abc import Mapping
from typing import BinaryIO

import msgspec

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.core.filesystem import HOST, FileSystem

BLOCK = 512
MAGIC = 0xDEADBEAD
_VERSION = 1
_LONGEST_NAME = 255
_LONGEST_TARGET = 4095  # OSv reads a link into PATH_MAX bytes


class Copy(msgspec.Struct, frozen=True):
    """A file, which must still be as IDENTITY says."""

    source: str
    identity: Identity
    files: FileSystem = HOST


class Link(msgspec.Struct, frozen=True):
    target: str


class Folder(msgspec.Struct, frozen=True):
    pass


Entry = bytes | Copy | Link | Folder
_Tree = dict[bytes, "_Tree | bytes | Copy | Link"]


class FileChangedError(OsvhpcError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} changed while it was being read", "try again once it is written")


def _check_target(path: str, target: bytes) -> None:
    if not target or 0 in target or len(target) > _LONGEST_TARGET:
        raise OsvhpcError(
            f"the link {path!r} cannot be in an image",
            f"give it a target of 1 to {_LONGEST_TARGET} bytes, with no NUL",
        )


def _tree(entries: Mapping[str, Entry]) -> _Tree:
    root: _Tree = {}
    for path, entry in entries.items():
        names = [name for name in os.fsencode(path).split(b"/") if name]
        if any(name in (b".", b"..") or len(name) > _LONGEST_NAME or 0 in name for name in names):
            raise OsvhpcError(f"{path!r} cannot be a path in an image", "rename it")
        if not names and not isinstance(entry, Folder):
            raise OsvhpcError(f"{path!r} is an image's root, so must be a folder", "give it a name")
        if isinstance(entry, Link):
            _check_target(path, os.fsencode(entry.target))
        folder = root
        for depth, name in enumerate(names, 1):
            is_leaf = depth == len(names) and not isinstance(entry, Folder)
            if (name in folder) if is_leaf else not isinstance(folder.get(name, {}), dict):
                raise OsvhpcError(f"{path} clashes with another path in the image", "rename one")
            child = folder.setdefault(
                name, entry if is_leaf and not isinstance(entry, Folder) else {}
            )
            if isinstance(child, dict):
                folder = child
    return root


def _copy(entry: Copy, out: BinaryIO) -> None:
    if not (on_host := entry.files.host_path(entry.source)):
        with entry.files.open(entry.source) as file:
            shutil.copyfileobj(file, out)
        return
    entry.identity.settle()
    out.flush()
    try:
        source = os.open(on_host, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        raise FileChangedError(entry.source) from None
    try:
        left = entry.identity.size if Identity.of(source) == entry.identity else 0
        while left and (sent := os.sendfile(out.fileno(), source, None, left)):
            left -= sent
        if left or Identity.of(source) != entry.identity:
            raise FileChangedError(entry.source)
    finally:
        os.close(source)
    out.seek(0, os.SEEK_END)


def write(entries: Mapping[str, Entry], out: BinaryIO, series: int = 0) -> int:
    """Appends the file system to OUT, and returns its size. Equal entries give equal bytes.

    OSv v0.57.0 caches a file by its inode's number alone, so two file systems that one guest
    mounts need a different SERIES each."""
    start = out.tell()
    out.write(bytes(BLOCK))

    def next_block() -> int:
        out.write(bytes(-(out.tell() - start) % BLOCK))
        return (out.tell() - start) // BLOCK

    names: list[bytes] = []
    links: list[bytes] = []
    inodes: list[bytes] = []
    nodes: list[_Tree | bytes | Copy | Link] = [_tree(entries)]
    for number, node in enumerate(nodes, 1):  # grows as folders are met
        if isinstance(node, dict):
            mode, offset, count = stat.S_IFDIR, len(names), len(node)
            for name in sorted(node):
                nodes.append(node[name])
                names.append(struct.pack("<QH", len(nodes), len(name)) + name)
        elif isinstance(node, Link):
            mode, offset, count = stat.S_IFLNK, len(links), 1
            target = os.fsencode(node.target)
            links.append(struct.pack("<H", len(target)) + target)
        elif isinstance(node, Copy):
            mode, offset, count = stat.S_IFREG, next_block(), node.identity.size
            _copy(node, out)
        else:
            mode, offset, count = stat.S_IFREG, next_block(), len(node)
            out.write(node)
        unique = number + (series << 32 if mode == stat.S_IFREG else 0)
        inodes.append(struct.pack("<4Q", mode, unique, offset, count))

    tables = next_block()
    out.write(b"".join(names + links + inodes))
    end = next_block()
    counts = (len(names), len(links), len(inodes))
    out.seek(start)
    out.write(struct.pack("<8Q", MAGIC, _VERSION, BLOCK, tables, end - tables, *counts))
    out.seek(0, os.SEEK_END)
    return end * BLOCK

"""Writes a root file. Files' bytes go straight to it, so only their names take memory."""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from osvhpc.composer.roots import root_file
from osvhpc.composer.roots.root_file import Record, UnfitError
from osvhpc.packages.mpm.file_tree import MOST_LINKS

MOST_ENTRIES = 2_000_000
MOST_BYTES = 128 << 30
_FREE_BYTES, _RATIO = 256 << 20, 200
_LONGEST_NAME, _LONGEST_PATH, _MOST_LEVELS = 255, 4095, 200
_PROGRAM_FOLDERS = ([b"bin"], [b"usr", b"bin"])
_FOREIGN_ENOUGH = 8
_ELF, _X86_64 = b"\x7fELF", b"\x3e\x00"
OTHER_ARCHITECTURE = "build or pull it for linux/amd64"


def limit_for(packed_size: int) -> int:
    """The most bytes that a source of this size may expand to."""
    return min(_FREE_BYTES + _RATIO * packed_size, MOST_BYTES)


class _Inode:
    __slots__ = ("data_at", "links", "mode", "modified", "number", "size", "target")

    def __init__(self, mode: int, modified: float, data_at: int = 0, size: int = 0) -> None:
        self.mode, self.data_at, self.size = mode, data_at, size
        self.modified = min(max(int(modified), 0), 1 << 33)
        self.number = self.links = 0
        self.target = b""


class _Node:
    __slots__ = ("children", "inode", "layer")

    def __init__(self, inode: _Inode, layer: int) -> None:
        self.inode, self.layer = inode, layer
        self.children: dict[bytes, _Node] | None = {} if stat.S_ISDIR(inode.mode) else None


def _shown(names: list[bytes]) -> str:
    return repr(os.fsdecode(b"/" + b"/".join(names))[:200])


def _split(path: str) -> list[bytes]:
    names = [name for name in os.fsencode(path).split(b"/") if name not in (b"", b".")]
    if b".." in names:
        raise UnfitError(f"{path[:200]!r} leaves its root")
    if any(len(name) > _LONGEST_NAME or 0 in name for name in names):
        raise UnfitError(f"{path[:200]!r} cannot be a file's name")
    return names


class Builder:
    """A later entry replaces an earlier one, as when layers are unpacked over each other. Links on
    the way to an entry are followed inside the root. Owners and set-id bits are dropped, and the
    user may read everything."""

    def __init__(self, out: BinaryIO, limit: int) -> None:
        self._out, self.limit = out, limit
        self._layer = self._entries = self._used = 0
        self._top = self._new_folder()
        self._native = self._foreign = self._foreign_programs = 0
        out.write(bytes(root_file.HEADER_SIZE))

    def _new_folder(self) -> _Node:
        return _Node(_Inode(stat.S_IFDIR | 0o755, 0), self._layer)

    def charge(self, size: int) -> None:
        """Counts SIZE bytes against the limit."""
        self._used += size
        if self._used > self.limit:
            raise UnfitError(f"it expands past its limit of {self.limit >> 20} MiB")

    def _put(self, folder: _Node, name: bytes, node: _Node) -> _Node:
        assert folder.children is not None
        self._entries += 1
        if self._entries > MOST_ENTRIES:
            raise UnfitError(f"it has more than {MOST_ENTRIES:,} entries")
        folder.children[name] = node
        return node

    def _descend(self, names: list[bytes], *, making: bool) -> _Node | None:
        """The folder at NAMES. Without MAKING, a missing one gives None."""
        trail, links = [self._top], 0
        pending = [(name, False) for name in reversed(names)]
        while pending:
            name, is_from_link = pending.pop()
            if name == b"..":
                if len(trail) == 1:
                    raise UnfitError(f"a link on the way to {_shown(names)} leaves its root")
                trail.pop()
            elif name not in (b"", b"."):
                node = (trail[-1].children or {}).get(name)
                if not node and not making:
                    return None
                if not node and is_from_link:
                    raise UnfitError(f"a link on the way to {_shown(names)} leaves its root")
                node = node or self._put(trail[-1], name, self._new_folder())
                if target := node.inode.target:
                    if (links := links + 1) > MOST_LINKS:
                        raise UnfitError(f"the links on the way to {_shown(names)} form a loop")
                    pending += [(each, True) for each in reversed(target.split(b"/"))]
                    del trail[1 if target.startswith(b"/") else len(trail) :]
                elif node.children is not None:
                    trail.append(node)
                elif making:
                    raise UnfitError(f"it puts files under {_shown(names)}, which is no folder")
                else:
                    return None
        if len(trail) > _MOST_LEVELS:
            raise UnfitError(f"its folders are more than {_MOST_LEVELS} deep")
        for node in trail if making else ():
            node.layer = self._layer
        return trail[-1]

    def _add(self, path: str, inode: _Inode) -> None:
        *above, name = _split(path) or [b""]
        folder = self._descend(above, making=True)
        assert folder
        self.charge(len(path) + root_file.ENTRY.size)
        old = (folder.children or {}).get(name) if name else folder
        if old and old.children is not None and stat.S_ISDIR(inode.mode):
            old.inode, old.layer = inode, self._layer
        elif name:
            self._put(folder, name, _Node(inode, self._layer))
        else:
            raise UnfitError("its top is no folder")

    def _note_architecture(self, path: str, start: bytes) -> None:
        if start.startswith(_ELF) and start[18:20] == _X86_64:
            self._native += 1
        elif start.startswith(_ELF):
            self._foreign += 1
            self._foreign_programs += _split(path)[:-1] in _PROGRAM_FOLDERS
            if self._foreign_programs >= _FOREIGN_ENOUGH:
                self._require_native()

    def _require_native(self) -> None:
        if self._foreign and not self._native:
            raise UnfitError("its programs are not for x86-64", OTHER_ARCHITECTURE)

    def folder(self, path: str, mode: int = 0o755, modified: float = 0) -> None:
        self._add(path, _Inode(stat.S_IFDIR | mode & 0o1777 | 0o500, modified))

    def file(self, path: str, mode: int, modified: float, blocks: Iterable[bytes]) -> None:
        mode = mode & 0o777 | 0o400 | (0o100 if mode & 0o111 else 0)
        self._add(path, inode := _Inode(stat.S_IFREG | mode, modified, self._out.tell()))
        for block in blocks:
            if not inode.size:
                self._note_architecture(path, block)
            self.charge(len(block))
            inode.size += self._out.write(block)

    def link(self, path: str, target: str, modified: float = 0) -> None:
        text = os.fsencode(target)
        if not 0 < len(text) <= _LONGEST_PATH or 0 in text:
            raise UnfitError(f"the link {path[:200]!r} has no usable target")
        inode = _Inode(stat.S_IFLNK | 0o777, modified, self._out.tell(), self._out.write(text))
        inode.target = text
        self.charge(len(text))
        self._add(path, inode)

    def _find(self, path: str) -> _Node | None:
        *above, name = _split(path) or [b""]
        folder = self._descend(above, making=False)
        return (folder.children or {}).get(name) if folder else None

    def has(self, path: str) -> bool:
        return bool(self._find(path))

    def hard_link(self, path: str, target: str) -> None:
        node = self._find(target)
        if not node or node.children is not None:
            raise UnfitError(f"{path[:200]!r} is a hard link to {target[:200]!r}, which it lacks")
        self._add(path, node.inode)

    def next_layer(self) -> None:
        self._layer += 1

    def white_out(self, folder: str, name: str | None) -> None:
        """Removes what earlier layers put at NAME in FOLDER, or with no name anywhere in it."""
        found = self._descend(_split(folder), making=False)
        pending = [(found, None if name is None else os.fsencode(name))] if found else []
        while pending:
            parent, only = pending.pop()
            children = parent.children or {}
            for each in [*children] if only is None else {only} & children.keys():
                if children[each].layer < self._layer:
                    del children[each]
                else:
                    pending.append((children[each], None))

    def read(self, path: str, most: int) -> bytes | None:
        """The first bytes of a regular file that has been added."""
        node = self._find(path)
        if not node or not stat.S_ISREG(node.inode.mode):
            return None
        self._out.flush()
        return os.pread(self._out.fileno(), min(node.inode.size, most), node.inode.data_at)

    def names(self, folder: str) -> list[str]:
        found = self._descend(_split(folder), making=False)
        return sorted(map(os.fsdecode, (found and found.children) or ()))

    def _sorted(self) -> Iterator[tuple[bytes, _Node]]:
        folders = [(b"", self._top)]
        for path, folder in folders:  # grows as folders are met
            children = (folder.children or {}).items()
            folders += [(path + b"/" + name, node) for name, node in children if node.children]
        yield b"", self._top
        for path, folder in sorted(folders, key=lambda pair: pair[0]):
            for name, node in sorted((folder.children or {}).items()):
                if len(path) + len(name) >= _LONGEST_PATH:
                    raise UnfitError(f"it has a path of more than {_LONGEST_PATH} bytes")
                yield path + b"\0" + name, node

    def finish(self, record: Record) -> None:
        self._require_native()
        out, count = self._out, 0
        for _, node in self._sorted():
            count += 1
            node.inode.number = node.inode.number or count
            node.inode.links += 1
        out.write(bytes(-out.tell() % 8))
        table_at = out.tell()
        key_at = table_at + count * root_file.ENTRY.size
        for key, node in self._sorted():
            inode = node.inode
            place = (key_at, inode.data_at, inode.size, inode.modified, len(key))
            out.write(root_file.ENTRY.pack(*place, inode.mode, inode.number, inode.links))
            key_at += len(key)
        out.writelines(key for key, _ in self._sorted())
        out.write(json.dumps(record._asdict()).encode())
        places = (table_at, key_at, out.tell(), int(record.digest[:8], 16) >> 2)
        out.seek(0)
        out.write(root_file.HEADER.pack(root_file.MAGIC, root_file.FORMAT, count, *places))
        out.flush()

"""Checks and unpacks a .mpm from anywhere. Nothing is written until all of it has passed."""

from __future__ import annotations

import contextlib
import os
import posixpath
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import file_tree, package_yaml, run_yaml, tar_reader
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import MANIFEST, RUN, Manifest, Notify
from osvhpc.packages.mpm.run_yaml import RunFile
from osvhpc.packages.mpm.tar_reader import BadTarError, TarStream
from osvhpc.packages.mpm.yaml_keys import Keys

MAX_BYTES = 8 << 30
MAX_ENTRIES = 100_000
MAX_RATIO = 200  # of unpacked to packed bytes, beyond ALWAYS_ALLOWED
ALWAYS_ALLOWED = 256 << 20
MAX_PATH = 1024
MAX_LEVELS = 64
_LONGEST_NAME = 255
_METADATA = (f"/{MANIFEST}", f"/{RUN}")


class BadArchiveError(OsvhpcError):
    def __init__(self, name: object, reason: object) -> None:
        super().__init__(
            f"{name} is not a usable package: {reason}", "get it again, or have it built again"
        )


@dataclass(frozen=True)
class Contents:
    manifest: Manifest
    run: RunFile | None
    tree: dict[str, Item]
    """Each folder comes before what it holds."""
    files: dict[str, tuple[int, int]]
    """For each file, the number of the member that holds its bytes, and its size."""


@dataclass
class _Survey:
    package: str
    tree: dict[str, Item] = field(default_factory=dict)
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    metadata: dict[str, bytes] = field(default_factory=dict)

    def place(self, name: str) -> str:
        """Where a member goes. It may pass through relative links that stay inside."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise BadTarError(f"{name!r} leads out of the package")
        _check_text(name)
        folder = ""
        for part in parts[:-1]:
            folder = f"{folder}/{part}"
            if (item := self.tree.get(folder)) and item.target is not None:
                if item.target.startswith("/"):
                    raise BadTarError(f"{name!r} leads out of the package by the link {folder!r}")
                folder = file_tree.follow(self.tree, folder, confined=True).rstrip("/")
        path = f"{folder}/{parts[-1]}" if parts else "/"
        _check_text(path)
        return path

    def put(self, path: str, item: Item) -> None:
        missing = []
        parent = posixpath.dirname(path)
        while parent != "/" and parent not in self.tree:
            missing.append(parent)
            parent = posixpath.dirname(parent)
        if parent != "/" and self.tree[parent].kind != "folder":
            raise BadTarError(f"{parent!r} is both a folder and a file")
        earlier = self.tree.get(path)
        if earlier and earlier.kind != item.kind:
            raise BadTarError(f"{path!r} is both a {earlier.kind} and a {item.kind}")
        for folder in reversed(missing):
            self.tree[folder] = Item("folder", None, None, False, self.package)
        self.tree[path] = item

    def add(self, number: int, member: tarfile.TarInfo, stream: TarStream) -> None:
        path = self.place(member.name)
        if max(number + 1, len(self.tree)) > MAX_ENTRIES:
            raise BadTarError(f"it has more than {MAX_ENTRIES} entries")
        if member.isdir():
            if path != "/":
                self.put(path, Item("folder", None, None, False, self.package))
        elif path == "/" or (path in ("/meta", *_METADATA) and not member.isreg()):
            raise BadTarError(f"{path} is of the wrong kind")
        elif member.issym() and member.linkname:
            _check_text(member.linkname)
            self.put(path, Item("link", None, member.linkname, False, self.package))
        elif member.islnk():
            original = self.place(member.linkname)
            if original not in self.files:
                raise BadTarError(f"the hard link {path!r} leads out of the package")
            self.put(path, self.tree[original])
            self.files[path] = self.files[original]
            stream.charge(self.files[path][1])
        elif member.isreg() and member.type != tarfile.GNUTYPE_SPARSE:
            self.put(path, Item("file", None, None, bool(member.mode & 0o111), self.package))
            self.files[path] = number, member.size
            if path in _METADATA:
                if member.size > yamlfile.MAX_BYTES:
                    raise BadTarError(f"{path} is larger than {yamlfile.MAX_BYTES >> 20} MiB")
                self.metadata[path] = b"".join(stream.data())
        else:
            raise BadTarError(f"{path!r} is not a plain file, a link or a folder")

    def check_links(self) -> None:
        for path, item in self.tree.items():
            if item.target is not None and not item.target.startswith("/"):
                with contextlib.suppress(file_tree.LinkLoopError):  # it dangles, as many links do
                    file_tree.follow(self.tree, path, confined=True)


def _check_text(path: str) -> None:
    data = os.fsencode(path)
    if len(data) > MAX_PATH or max(map(len, data.split(b"/"))) > _LONGEST_NAME or 0 in data:
        raise BadTarError(f"the path {path[:60]!r} is too long, or holds a NUL")
    if path.strip("/").count("/") >= MAX_LEVELS:
        raise BadTarError(f"the path {path[:60]!r} has more than {MAX_LEVELS} levels")


def examine(path: Path, name: object, notify: Notify, *, made_here: bool = False) -> Contents:
    """Reads all of PATH, which messages call NAME. MADE_HERE lifts the limit on compression."""
    limit = MAX_BYTES
    if not made_here:
        limit = min(limit, ALWAYS_ALLOWED + MAX_RATIO * path.stat().st_size)
    survey = _Survey(str(name))
    try:
        with tar_reader.opened(path, limit) as stream:
            for number, member in enumerate(stream):
                survey.add(number, member, stream)
        survey.check_links()
    except (BadTarError, file_tree.OutsideError, file_tree.LinkLoopError) as error:
        raise BadArchiveError(name, error) from None
    if f"/{MANIFEST}" not in survey.metadata:
        raise BadArchiveError(name, f"it has no {MANIFEST}")
    manifest, run = (
        yamlfile.parse(survey.metadata.get(each, b""), f"{name}:{each[1:]}", notify)
        for each in _METADATA
    )
    reader = Keys(notify, own=False)
    return Contents(
        package_yaml.read(manifest, reader), run_yaml.read(run, reader), survey.tree, survey.files
    )


def unpack(path: Path, contents: Contents, root: Path) -> None:
    """Makes ROOT from PATH, which nobody else may write. Links come last, so none is followed."""
    root.mkdir()
    for name, item in contents.tree.items():
        if item.kind == "folder":
            os.mkdir(f"{root}{name}")
    names: dict[int, list[str]] = {}
    for name, (number, _) in contents.files.items():
        names.setdefault(number, []).append(name)
    with tar_reader.opened(path, MAX_BYTES) as stream:
        for number, _ in enumerate(stream):
            if number in names:
                first, *others = names[number]
                mode = 0o555 if contents.tree[first].executable else 0o444
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(f"{root}{first}", flags, mode), "wb") as file:
                    file.writelines(stream.data())
                for other in others:
                    os.link(f"{root}{first}", f"{root}{other}")
    for name, item in contents.tree.items():
        if item.target is not None:
            os.symlink(item.target, f"{root}{name}")

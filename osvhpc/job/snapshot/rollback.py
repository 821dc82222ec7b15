"""Puts the files that a job changed after its save back as they were.

The proxies keep a save's journal: runtime/proxy/journal.c describes it. It says what each path
was, and not what was done to it, so a rollback that was cut short can simply be made again.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.state.saves import INTACT, JOURNAL

BLOCK = 4 << 20
_KINDS = (0, stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)  # devices and sockets stay
Stamp = tuple[int, int]
"""A file's size, and when it was last changed."""


class Original(NamedTuple):
    path: Path
    mode: int
    """0 if there was nothing."""
    size: int
    modified: int
    inode: int
    links: int
    link_target: bytes
    blocks: dict[int, Path]
    """By offset, the old contents of those that the job went on to change."""

    @property
    def least_size(self) -> int:
        """How much of the present file is needed."""
        missing = [at for at in range(0, self.size, BLOCK) if at not in self.blocks]
        return min(missing[-1] + BLOCK, self.size) if missing else 0


def begin(save: Path) -> None:
    (save / JOURNAL).mkdir(0o700)
    (save / JOURNAL / INTACT).touch()


def read(save: Path) -> dict[Path, Original]:
    """Folders come before what is in them."""
    folder, found = save / JOURNAL, {}
    if not (folder / INTACT).exists():
        raise OsvhpcError(
            "the job went on to change files whose old contents could not be kept",
            f"{save.parent} needs room for those; this save cannot be used",
        )
    blocks: dict[str, dict[int, Path]] = {}
    for file in folder.glob("*.block"):
        key, number, _ = file.name.split(".")
        blocks.setdefault(key, {})[int(number) * BLOCK] = file
    for file in folder.glob("*.entry"):
        try:
            numbers, name, target = file.read_bytes().split(b"\0")
            mode, size, modified, inode, links = map(int, numbers.split())
        except ValueError:
            raise OsvhpcError(f"the save is damaged: {file}", "put it back from a backup") from None
        path = Path(os.fsdecode(name))
        own = blocks.get(file.stem, {})
        found[path] = Original(path, mode, size, modified, inode, links, target, own)
        if any(p.stat().st_size != min(BLOCK, size - at) for at, p in found[path].blocks.items()):
            raise OsvhpcError(f"the save is damaged: it lacks part of {path}", "use a backup")
    no_folders = {path for path, original in found.items() if not stat.S_ISDIR(original.mode)}
    paths = (path for path in sorted(found) if no_folders.isdisjoint(path.parents))
    return {path: found[path] for path in paths if stat.S_IFMT(found[path].mode) in _KINDS}


def stamp(path: str | Path) -> Stamp | None:
    """None unless it is a plain file. Opening it makes NFS ask the server."""
    try:
        if not stat.S_ISREG((status := os.stat(path)).st_mode):
            return None
    except OSError:
        return None
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def changed_inputs(
    originals: Mapping[Path, Original], inputs: Mapping[str, Stamp]
) -> Iterator[str]:
    """Those that someone else has changed, so that a rollback would not bring them back."""
    for name, saved in inputs.items():
        original = originals.get(Path(name))
        then = (original.size, original.modified) if original and original.mode else None
        if (found := then if original else stamp(name)) != saved:
            yield f"{name} {'has changed' if found else 'is missing'}"


def lacking(originals: Mapping[Path, Original]) -> Iterator[str]:
    """The files that have lost parts which the job never changed, and the journal does not have."""
    files = [each for each in originals.values() if stat.S_ISREG(each.mode)]
    linked = {each.inode: each for each in files if each.links > 1}
    for original in files:
        path, other = original.path, linked.get(original.inode, original)
        if (other.mode, other.modified) != (original.mode, original.modified):
            yield f"{path} has been changed through another hard link"
        elif original.least_size:
            if not (found := stamp(path)):
                yield f"{path} is missing"
            elif found[0] < original.least_size:
                yield f"{path} has been cut short"


class Rollback:
    """What it replaces goes under ASIDE, at its whole path."""

    def __init__(self, aside: Path) -> None:
        self.aside, self.count = aside, 0

    def _place(self, path: Path, suffix: str = "") -> Path:
        self.aside.parent.mkdir(0o700, parents=True, exist_ok=True)
        (place := Path(f"{self.aside}{path}{suffix}")).parent.mkdir(parents=True, exist_ok=True)
        self.count += 1
        return place

    def _keep_copy(self, path: Path, start: int = 0) -> None:
        place = self._place(path, f".from-byte-{start}" if start else "")
        with path.open("rb") as source, place.open("wb") as copy:
            source.seek(start)
            shutil.copyfileobj(source, copy)
            copy.flush()
            os.fsync(copy.fileno())

    def _move_aside(self, path: Path) -> None:
        def copy(source: str, target: str) -> None:
            if stat.S_ISREG(os.lstat(source).st_mode):  # a FIFO or a socket holds nothing
                shutil.copy2(source, target)

        shutil.move(path, self._place(path), copy)

    def cut_back(self, path: Path, size: int) -> None:
        if (found := stamp(path)) and found[0] > size:
            self._keep_copy(path, size)
            os.truncate(path, size)

    def _file(self, original: Original, *, is_there: bool) -> None:
        path = original.path
        if not is_there:
            path.touch(0o600)
        elif not os.access(path, os.R_OK | os.W_OK):
            path.chmod(0o600)
        with path.open("r+b", buffering=0) as file:
            differing = {
                at: block
                for at, block in original.blocks.items()
                if os.pread(file.fileno(), block.stat().st_size, at) != block.read_bytes()
            }
            if differing and is_there:
                self._keep_copy(path)
            elif is_there:
                self.cut_back(path, original.size)
            for at, block in differing.items():
                file.seek(at)
                with block.open("rb") as old, open(file.fileno(), "wb", closefd=False) as writer:
                    shutil.copyfileobj(old, writer)
            file.truncate(original.size)
            os.fsync(file.fileno())
        with contextlib.suppress(PermissionError):  # it is another user's
            os.utime(path, ns=(path.stat().st_atime_ns, original.modified))

    def _put_back(self, original: Original) -> None:
        path, kind = original.path, stat.S_IFMT(original.mode)
        now = stat.S_IFMT(path.lstat().st_mode) if os.path.lexists(path) else 0
        is_there = now == kind
        if is_there and kind == stat.S_IFLNK:
            is_there = os.readlink(bytes(path)) == original.link_target
        elif is_there and kind == stat.S_IFREG and not original.least_size:
            # Another file has taken the name, and may have others that must not change with it.
            is_there = (status := path.stat()).st_ino == original.inode or status.st_nlink == 1
        if now and not is_there:
            self._move_aside(path)
        if kind == stat.S_IFREG:
            if original.blocks or stamp(path) != (original.size, original.modified):
                self._file(original, is_there=is_there)
        elif kind == stat.S_IFDIR:
            path.mkdir(0o700, exist_ok=True)
            if not os.access(path, os.W_OK):
                with contextlib.suppress(PermissionError):
                    path.chmod(0o700)
        elif kind == stat.S_IFLNK and not is_there:
            os.symlink(original.link_target, path)
        elif kind == stat.S_IFIFO and not is_there:
            os.mkfifo(path)

    def run(self, originals: Mapping[Path, Original]) -> None:
        for original in originals.values():
            self._put_back(original)
        for path, original in reversed(list(originals.items())):
            has_rights = os.path.lexists(path) and not stat.S_ISLNK(original.mode)
            if has_rights and path.lstat().st_mode != original.mode:
                path.chmod(stat.S_IMODE(original.mode))

"""A block of a guest's memory in a save: an index, and packs of the pages that are not zeros.

Each save adds one pack, with the pages that have changed. It shares the earlier packs with the save
before it by hard links, so every save's folder is whole, and pruning is removing a folder.
"""

from __future__ import annotations

import contextlib
import os
import threading
from array import array
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from osvhpc.vm.memory import EXTENT, PAGE, Block

_PAGES = EXTENT // PAGE
_SLICES = [slice(start, start + PAGE) for start in range(0, EXTENT, PAGE)]
_SLOT_BITS = 40
"""A page's place is its pack's number, and then its slot there. Zeros have place 0."""
_SLOT_MASK = (1 << _SLOT_BITS) - 1
_MOST_PACKS = 16
_OUTDATED = 0  # in place of a digest


class Index(msgspec.Struct):
    packs: dict[int, tuple[int, int]]
    """By number: the pages that each holds, and how many of them are still in use."""
    extents: dict[int, tuple[bytes, bytes]]
    """By offset: the XXH3 digest and the place of each page, as 64-bit numbers."""


class DamagedPackError(Exception):
    def __init__(self, path: Path, problem: str) -> None:
        self.path, self.problem = path, problem


def pack_path(index: Path, number: int) -> Path:
    return index.with_suffix(f".{number}.pages")


def _digests(extent: bytes | bytearray) -> array[int]:
    from xxhash import xxh3_64_intdigest

    return array("Q", map(xxh3_64_intdigest, map(memoryview(extent).__getitem__, _SLICES)))


def _write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], offset + done)


class Writer:
    """Saves BLOCK under the index at PATH. EARLIER is its index in the job's last save."""

    def __init__(self, block: Block, path: Path, earlier: Path | None) -> None:
        self._block, self._path, self._earlier = block, path, earlier
        self._extents: dict[int, tuple[array[int], array[int]]] = {}
        self._sizes: dict[int, int] = {}
        self._number = 1
        self.abandoned = threading.Event()
        """Set it to end a `scan` that another thread is making."""

    def _share(self, earlier: Path) -> None:
        """A pack that is more than half outdated is not shared, which bounds a save's size."""
        index = msgspec.msgpack.decode(earlier.read_bytes(), type=Index)
        self._number = max(index.packs, default=0) + 1
        for number in sorted(index.packs, key=lambda n: -index.packs[n][1])[: _MOST_PACKS - 1]:
            (size, in_use), pack = index.packs[number], pack_path(earlier, number)
            with contextlib.suppress(OSError):
                if 2 * in_use >= size and pack.stat().st_size == size * PAGE:
                    os.link(pack, pack_path(self._path, number))
                    self._sizes[number] = size
        for offset, raw in index.extents.items():
            digests, places = self._extents[offset] = array("Q", raw[0]), array("Q", raw[1])
            for page, place in enumerate(places) if len(self._sizes) < len(index.packs) else ():
                if place and place >> _SLOT_BITS not in self._sizes:
                    digests[page], places[page] = _OUTDATED, 0

    def _update(self, pack: int, offset: int, data: bytes, zeros: array[int]) -> None:
        digests = _digests(data)
        before, places = self._extents.get(offset) or (zeros, array("Q", bytes(8 * _PAGES)))
        if digests == before:
            return
        view, added, end = memoryview(data), list[memoryview](), self._sizes[self._number]
        for page, digest in enumerate(digests):
            if digest == before[page]:
                continue
            if digest == zeros[0]:
                places[page] = 0
            elif places[page] >> _SLOT_BITS == self._number:  # an earlier scan wrote it
                _write_all(pack, view[_SLICES[page]], (places[page] & _SLOT_MASK) * PAGE)
            else:
                places[page] = self._number << _SLOT_BITS | end + len(added)
                added.append(view[_SLICES[page]])
        _write_all(pack, b"".join(added), end * PAGE)
        self._sizes[self._number] += len(added)
        self._extents[offset] = digests, places

    def scan(self) -> None:
        """Writes what has changed. It may run with the guest, if a scan of the stopped guest
        follows: that one then has little left to write."""
        if earlier := self._earlier:
            self._earlier = None
            with contextlib.suppress(OSError, msgspec.MsgspecError):
                self._share(earlier)
        self._sizes.setdefault(self._number, 0)
        zeros, block, unseen = _digests(bytes(EXTENT)), self._block, set(self._extents)
        pack = os.open(pack_path(self._path, self._number), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(pack, "wb"), open(block.path, "rb", buffering=0) as memory:
            for offset in block.used():
                if self.abandoned.is_set():
                    return
                data = os.pread(memory.fileno(), EXTENT, block.start + offset)
                self._update(pack, offset, data.ljust(EXTENT, b"\0"), zeros)
                unseen.discard(offset)
            os.fsync(pack)
        for offset in unseen:
            del self._extents[offset]

    def finish(self) -> tuple[bytes, list[Path]]:
        """The index's bytes, for the caller to store, and the packs that it refers to."""
        in_use = Counter(
            place >> _SLOT_BITS for _, places in self._extents.values() for place in places
        )
        for number in self._sizes.keys() - in_use.keys():
            pack_path(self._path, number).unlink()
        index = Index(
            {n: (size, in_use[n]) for n, size in self._sizes.items() if in_use[n]},
            {at: (d.tobytes(), p.tobytes()) for at, (d, p) in self._extents.items() if any(p)},
        )
        return msgspec.msgpack.encode(index), [pack_path(self._path, n) for n in index.packs]


def _runs(places: array[int]) -> Iterator[tuple[int, int]]:
    """The first and past-the-last page of each run that lies together in a pack."""
    first = 0
    for page in range(1, _PAGES + 1):
        if page == _PAGES or places[page] != places[page - 1] + 1:
            if places[first]:
                yield first, page
            first = page


def load(block: Block, path: Path) -> None:
    """Makes BLOCK as the index at PATH describes it, and checks every page on the way."""
    index = msgspec.msgpack.decode(path.read_bytes(), type=Index)
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(open(block.path, "r+b", buffering=0)).fileno()
        packs = {}
        for number, (size, _) in index.packs.items():
            try:
                packs[number] = stack.enter_context(pack_path(path, number).open("rb")).fileno()
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
                raise DamagedPackError(pack_path(path, number), problem) from None
            if os.fstat(packs[number]).st_size < size * PAGE:
                raise DamagedPackError(pack_path(path, number), "is cut off")
        touched = set(block.used())
        for offset in touched - index.extents.keys():
            _write_all(memory, bytes(EXTENT), block.start + offset)
        for offset, raw in index.extents.items():
            expected, places, data = array("Q", raw[0]), array("Q", raw[1]), bytearray(EXTENT)
            for first, end in _runs(places):
                part, place = memoryview(data)[first * PAGE : end * PAGE], places[first]
                os.preadv(packs[place >> _SLOT_BITS], [part], (place & _SLOT_MASK) * PAGE)
            if (found := _digests(data)) != expected:
                page = next(page for page in range(_PAGES) if found[page] != expected[page])
                raise DamagedPackError(pack_path(path, places[page] >> _SLOT_BITS), "has changed")
            _write_all(memory, memoryview(data), block.start + offset)

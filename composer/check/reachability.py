"""Which of a library's entry points lead to one of its imports.

A library that imports fork may never call it for this program. The unwind table gives the
bounds of every function, even in a stripped file, and the bytes of calls and jumps give the
edges. Whoever takes the address of a function, or of a table that holds it, counts as its caller.
What this misses, such as dlsym, the runtime stops when it happens.
"""

from __future__ import annotations

import bisect
import contextlib
import json
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from osvhpc.composer.check import rules
from osvhpc.composer.elf import elf_file as elf_files
from osvhpc.core import cache
from osvhpc.core.filesystem import HOST, FileSystem

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

AT_LOAD = ""
"""Stands for constructors and destructors, and for a program's start."""
UNTRACED = "?"
"""Stands for code whose callers cannot be told, since it has no unwind table."""

_FORMAT = 2
_R_RELATIVE = 8
_R_IRELATIVE = 37
_R_GOT = (6, 7, _R_IRELATIVE)  # slots that hold one address each, and belong to no table
_WORD = 8
_EXECUTABLE = 4
_WRITABLE = 2
_SORTED_TABLE = b"\x01\x1b\x03\x3b"  # the one encoding of .eh_frame_hdr that linkers write
# A 32-bit displacement follows: call, jmp, jcc, call or jmp through the GOT, lea, mov.
_REFERENCE = re.compile(
    rb"(?=(\xe8|\xe9|\x0f[\x80-\x8f]|\xff[\x15\x25]|[\x8b\x8d][\x05\x0d\x15\x1d\x25\x2d\x35\x3d])(.{4}))",
    re.DOTALL,
)
_SHORT_JUMP = re.compile(rb"\xeb(?=(.))", re.DOTALL)


_Node = int | str


def _references(code: bytes, base: int) -> Iterator[tuple[int, int, bool]]:
    """Place and target of all that looks like a reference, and whether it is a long jump.
    Most wrong ones hit nothing."""
    for pattern, group in ((_REFERENCE, 2), (_SHORT_JUMP, 1)):
        for match in pattern.finditer(code):
            distance = int.from_bytes(match[group], "little", signed=True)
            jumps = code[match.start()] in b"\xe9\x0f"
            yield base + match.start(), base + match.end(group) + distance, jumps


def _functions(loaded: elf_files.Loaded) -> dict[int, int]:
    """The start and end of each function in the unwind table."""
    bounds = {}
    for segment in loaded.segments("PT_GNU_EH_FRAME"):
        base = segment.p_vaddr
        data = loaded.read(base, segment.p_filesz)
        if data.startswith(_SORTED_TABLE):
            (count,) = struct.unpack_from("<I", data, 8)
            for start, record in struct.iter_unpack("<ii", data[12 : 12 + 8 * count]):
                bounds[base + start] = base + start + loaded.word(base + record + 12)
    return bounds


def _packed_slots(table: bytes) -> Iterator[int]:
    """DT_RELR: an even word is an address, and an odd one a bitmap of the 63 slots after it."""
    following = 0
    for (word,) in struct.iter_unpack("<Q", table):
        if word & 1:
            yield from (following + _WORD * bit for bit in range(63) if word >> bit + 1 & 1)
            following += 63 * _WORD
        else:
            yield word
            following = word + _WORD


def _at_or_before(addresses: list[int], place: int) -> int:
    index = bisect.bisect(addresses, place)
    return addresses[index - 1] if index else -1


class _Graph:
    """Nodes are addresses of functions, stubs, GOT slots and data, and the names of symbols."""

    def __init__(self, elf: ELFFile) -> None:
        self.callers: dict[_Node, set[_Node]] = defaultdict(set)
        self.holders: dict[_Node, set[_Node]] = defaultdict(set)
        """The slots of data that point to a node."""
        self.loaded = elf_files.Loaded(elf)
        self.symbols = self.loaded.symbols()
        self.exported = [symbol for symbol in self.symbols if symbol.defined and symbol.name]
        for symbol in self.exported:
            self.callers[symbol.address].add(symbol.name)
        start = elf["e_entry"] if self.loaded.segments("PT_INTERP") else 0
        for root in filter(None, (start, self.loaded.tag("DT_INIT"), self.loaded.tag("DT_FINI"))):
            self.callers[root].add(AT_LOAD)
        self.data = [
            range(load.p_vaddr, load.p_vaddr + load.p_filesz)
            for load in self.loaded.loads
            if load.p_flags & _WRITABLE
        ]
        self._read_relocations()
        self._read_code(elf)
        self._join_tables()

    def _is_data(self, address: int) -> bool:
        return not address % _WORD and any(address in part for part in self.data)

    def _read_relocations(self) -> None:
        loaded = self.loaded
        constructors = [
            range(loaded.tag(tag), loaded.tag(tag) + loaded.tag(f"{tag}SZ"))
            for tag in ("DT_PREINIT_ARRAY", "DT_INIT_ARRAY", "DT_FINI_ARRAY")
        ]
        relocations = [
            *elf_files.RELOCATION.iter_unpack(loaded.relocations()),
            *(
                (slot, _R_RELATIVE, 0, loaded.word(slot, _WORD))
                for slot in _packed_slots(loaded.table("DT_RELR", "DT_RELRSZ"))
            ),
        ]
        for slot, kind, symbol, addend in relocations:
            if not symbol and kind not in (_R_RELATIVE, _R_IRELATIVE):
                continue
            target = self.symbols[symbol].name if symbol else addend
            if any(slot in table for table in constructors):
                self.callers[target].add(AT_LOAD)
            else:
                (self.callers if kind in _R_GOT else self.holders)[target].add(slot)

    def _read_code(self, elf: ELFFile) -> None:
        code: list[Any] = [each for each in elf.iter_sections() if each["sh_flags"] & _EXECUTABLE]
        if not code:
            raise ValueError("no section holds code")
        ends = _functions(self.loaded)
        texts = [self.loaded.read(section["sh_addr"], section["sh_size"]) for section in code]
        for section, text in zip(code, texts, strict=True):
            if section.name.startswith((".plt", ".iplt")):
                step = 8 if section.name == ".plt.got" and section["sh_entsize"] != 16 else 16
                stubs = range(section["sh_addr"], section["sh_addr"] + len(text), step)
                ends |= {stub: stub + step for stub in stubs}
        starts = sorted(ends)

        def function_at(place: int) -> _Node:
            start = _at_or_before(starts, place)
            return start if place < ends.get(start, 0) else UNTRACED

        entered_midway: dict[_Node, set[_Node]] = defaultdict(set)
        for section, text in zip(code, texts, strict=True):
            for place, target, jumps in _references(text, section["sh_addr"]):
                if target in ends or self._is_data(target):
                    self.callers[target].add(function_at(place))
                elif jumps:
                    entered_midway[function_at(target)].add(function_at(place))
        # A compiler moves a function's rare paths into another, which nothing calls.
        for function, sources in entered_midway.items():
            if function in ends and not (self.callers[function] or function in self.holders):
                self.callers[function] = sources

    def _join_tables(self) -> None:
        """A slot belongs to the exported object around it, and to the nearest address before it
        that anything refers to."""
        sizes = {symbol.address: symbol.size for symbol in self.exported}
        objects = sorted(sizes)
        nodes = {*self.callers, *self.holders}
        named = sorted(node for node in nodes if isinstance(node, int) and self._is_data(node))
        for slot in set().union(*self.holders.values()):
            assert isinstance(slot, int)
            self.callers[slot].add(_at_or_before(named, slot))
            start = _at_or_before(objects, slot)
            if slot < start + sizes.get(start, 0):
                self.callers[slot].add(start)

    def entry_points(self, name: str) -> list[str]:
        holders = {} if name in rules.IN_MPI_HEADER else self.holders
        seen: set[_Node] = set()
        pending: list[_Node] = [name]
        while pending:
            node = pending.pop()
            fresh = self.callers[node].union(holders.get(node, ())) - seen
            seen |= fresh
            pending += fresh
        return sorted(node for node in seen if isinstance(node, str) and node != name)


def _remembered(
    library: str, files: FileSystem, question: object, answer: Callable[[], Any]
) -> Any:
    identity = files.identity(library)
    key = (_FORMAT, library, identity, question)

    def make(path: Path) -> None:
        identity.settle()
        path.write_text(json.dumps(answer()))

    with contextlib.suppress(OSError, ValueError):  # a full or damaged cache only costs time
        return json.loads(cache.cached("reach", key, make, limit=16 << 20).read_bytes())
    return answer()


def entry_points(
    library: str, imports: Iterable[str], files: FileSystem = HOST
) -> dict[str, list[str]]:
    """For each of IMPORTS, the library's exported names that lead to it."""
    wanted = sorted(imports)

    def answer() -> dict[str, list[str]]:
        try:
            with elf_files.opened(library, files) as elf:
                graph = _Graph(elf)
        except elf_files.BadElfError:  # the loader needs none of what was unreadable
            return {name: [UNTRACED] for name in wanted}
        return {name: graph.entry_points(name) for name in wanted}

    return dict(_remembered(library, files, ("entry points", wanted), answer))


def exports(library: str, names: Iterable[str], files: FileSystem = HOST) -> set[str]:
    """Those of NAMES that the library defines."""
    wanted = set(names)

    def answer() -> list[str]:
        with elf_files.opened(library, files) as elf:
            symbols = elf_files.Loaded(elf).symbols()
        return [symbol.name for symbol in symbols if symbol.defined and symbol.name in wanted]

    return set(_remembered(library, files, ("exports", sorted(wanted)), answer))

"""What an ELF file says of itself. Read once for each version, and never by running it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from osvhpc.core import cache, places
from osvhpc.core.errors import NotExecutableError, OsvhpcError
from osvhpc.core.files import Identity, write_text
from osvhpc.core.filesystem import HOST, FileSystem

if TYPE_CHECKING:
    from elftools.elf.elffile import ELFFile

MAGIC = b"\x7fELF"
_FACTS_FORMAT = 2
_FACTS_KEPT = 64 << 20
_NATIVE_CLASS = b"\x02"
_DF_1_NODEFLIB = 0x800
_SYMBOL = struct.Struct("<IBxHQQ")


class BadElfError(NotExecutableError):
    """The file is not ELF, or is damaged."""


class ElfFacts(msgspec.Struct, frozen=True):
    native: bool
    """64-bit x86. Nothing else is read from a file that is not."""
    position_independent: bool = False
    interpreter: str | None = None
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: str | None = None
    runpath: str | None = None
    default_folders: bool = True
    imports: tuple[str, ...] = ()


class Symbol(NamedTuple):
    name: str
    defined: bool
    weak: bool
    address: int
    size: int = 0


@contextlib.contextmanager
def opened(path: str, files: FileSystem = HOST) -> Iterator[ELFFile]:
    """Any failure to understand the file inside the block becomes BadElfError."""
    from elftools.elf.elffile import ELFFile  # slow to import, and a warm job never needs it

    with files.open(path) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise BadElfError(f"{path} is not an ELF file", "name a compiled program or library")
        try:
            yield ELFFile(file)
        except OsvhpcError:
            raise
        except Exception as error:  # pyelftools lets many kinds out of a damaged file
            raise BadElfError(f"{path} is damaged ({error})", "build or install it again") from None


def read_at(elf: ELFFile, offset: int, size: int) -> bytes:
    """A size from a damaged file must not be believed before it is allocated."""
    if offset + size > elf.stream_len:
        raise ValueError("it is cut off")
    elf.stream.seek(offset)
    return bytes(elf.stream.read(size))


def _text(strings: bytes, at: int) -> str:
    return os.fsdecode(strings[at : strings.index(0, at)])


class Loaded:
    """The file as the loader sees it: by its program headers, whatever its sections say.

    pyelftools' own segments read the sections too, and damage names that are not UTF-8.
    """

    def __init__(self, elf: ELFFile) -> None:
        self.elf = elf
        header = elf.structs.Elf_Phdr
        size = header.sizeof()
        table = read_at(elf, elf["e_phoff"], elf["e_phnum"] * size)
        self.headers: list[Any] = [
            header.parse(table[at : at + size]) for at in range(0, len(table), size)
        ]
        self.loads = self.segments("PT_LOAD")
        if not self.loads:
            raise ValueError("it has nothing to load; is it an object file?")
        if max(each.p_offset + each.p_filesz for each in self.loads) > elf.stream_len:
            raise ValueError("it is cut off")
        self.tags: dict[str, list[int]] = {}
        for segment in self.segments("PT_DYNAMIC"):
            for at in range(segment.p_vaddr, segment.p_vaddr + segment.p_filesz, 16):
                tag = elf.structs.Elf_Dyn.parse(self.read(at, 16))
                if tag["d_tag"] == "DT_NULL":
                    break
                self.tags.setdefault(tag["d_tag"], []).append(tag["d_val"])
        self.strings = self.table("DT_STRTAB", "DT_STRSZ")

    def segments(self, kind: str) -> list[Any]:
        return [header for header in self.headers if header.p_type == kind]

    def read(self, address: int, size: int) -> bytes:
        for load in self.loads:
            if load.p_vaddr <= address <= load.p_vaddr + load.p_filesz - size:
                return read_at(self.elf, load.p_offset + address - load.p_vaddr, size)
        for load in self.loads:  # patchelf leaves tables that run on into the next segment
            if 0 < (part := load.p_vaddr + load.p_filesz - address) <= min(load.p_filesz, size - 1):
                return self.read(address, part) + self.read(address + part, size - part)
        raise ValueError(f"nothing is loaded at {address:#x}")

    def word(self, address: int, size: int = 4) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def tag(self, name: str) -> int:
        return self.tags.get(name, [0])[-1]

    def table(self, address_tag: str, size_tag: str) -> bytes:
        size = self.tag(size_tag)
        return self.read(self.tag(address_tag), size) if size else b""

    def texts(self, tag: str) -> list[str]:
        return [_text(self.strings, at) for at in self.tags.get(tag, ())]

    def relocations(self) -> bytes:
        return self.table("DT_RELA", "DT_RELASZ") + self.table("DT_JMPREL", "DT_PLTRELSZ")

    def _hashed_symbols(self) -> int:
        if "DT_GNU_HASH" not in self.tags:
            return self.word(self.tag("DT_HASH") + 4) if "DT_HASH" in self.tags else 0
        table = self.tag("DT_GNU_HASH")
        buckets, first, filter_words = struct.unpack("<3I", self.read(table, 12))
        start = table + 16 + 8 * filter_words
        last = max(memoryview(self.read(start, 4 * buckets)).cast("I"), default=0)
        if last < first:
            return int(first)
        while not self.word(start + 4 * (buckets + last - first)) & 1:
            last += 1
        return last + 1

    def symbols(self, *, defined: bool = True) -> list[Symbol]:
        # No tag holds the count, and the hash table may leave out the imports.
        used = max(memoryview(self.relocations()).cast("I")[3::6], default=-1) + 1
        count = max(used, self._hashed_symbols())
        table = self.read(self.tag("DT_SYMTAB"), count * _SYMBOL.size) if count else b""
        return _symbols(table, self.strings, defined)


def _symbols(table: bytes, names: bytes, defined: bool) -> list[Symbol]:
    # pyelftools takes seconds over the symbols of a large C++ library.
    return [
        Symbol(_text(names, at), section != 0, info >> 4 == 2, address, size)
        for at, info, section, address, size in _SYMBOL.iter_unpack(table)
        if defined or not section
    ]


def dynamic_symbols(elf: ELFFile, *, defined: bool = True) -> list[Symbol]:
    """In table order; without DEFINED, only the undefined ones."""
    table: Any = elf.get_section_by_name(".dynsym")
    if table is None:
        return Loaded(elf).symbols(defined=defined)
    return _symbols(table.data(), elf.get_section(table["sh_link"]).data(), defined)


def _read(path: str, files: FileSystem) -> ElfFacts:
    with files.open(path) as file:
        start = file.read(64)
    if len(start) == 64 and start.startswith(MAGIC) and start[4:5] != _NATIVE_CLASS:
        return ElfFacts(native=False)  # the loader reads no further either
    with opened(path, files) as elf:
        if elf["e_machine"] != "EM_X86_64":
            return ElfFacts(native=False)
        loaded = Loaded(elf)
        interpreters = [
            _text(read_at(elf, each.p_offset, each.p_filesz), 0)
            for each in loaded.segments("PT_INTERP")
        ]
        return ElfFacts(
            native=True,
            position_independent=elf["e_type"] == "ET_DYN",
            interpreter=next(iter(interpreters), None),
            soname=next(iter(loaded.texts("DT_SONAME")), None),
            needed=tuple(loaded.texts("DT_NEEDED")),
            rpath=next(iter(loaded.texts("DT_RPATH")), None),
            runpath=next(iter(loaded.texts("DT_RUNPATH")), None),
            default_folders=not loaded.tag("DT_FLAGS_1") & _DF_1_NODEFLIB,
            imports=tuple(each.name for each in loaded.symbols(defined=False) if each.name),
        )


def facts(path: str, files: FileSystem = HOST) -> ElfFacts:
    if on_host := files.host_path(path):
        path, files = on_host, HOST
    return _facts(path, files, files.identity(path), places.cache())


@functools.lru_cache(4096)  # a job's agent asks again at each mpirun
def _facts(path: str, files: FileSystem, identity: Identity, _cache: str) -> ElfFacts:
    entry = cache.entry("elf", (_FACTS_FORMAT, files.name + path))
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        known_identity, known = json.loads(entry.read_bytes())
        if known_identity == list(identity):
            return ElfFacts(**known | {key: tuple(known[key]) for key in ("needed", "imports")})
    identity.settle()
    result = _read(path, files)
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        write_text(entry, json.dumps([identity, msgspec.structs.asdict(result)]))
        if entry.name.startswith("00"):  # now and then: a job writes hundreds
            cache.prune(entry.parent, _FACTS_KEPT)
    return result

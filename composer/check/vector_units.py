"""Which files cannot run without AVX-512 or AMX, as their machine code shows.

A file that asks the CPU what it has is taken to do without. One that was built with -march=native
never asks. Reading code is slow, so this is for the rare CPU on which such a unit is unusable."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from iced_x86 import Decoder, EncodingKind, Mnemonic

from osvhpc.composer.check import rules
from osvhpc.composer.elf import elf_file
from osvhpc.composer.elf.closure import Closure, Member
from osvhpc.core import cache
from osvhpc.core.filesystem import FileSystem

_FORMAT = 1
_KEPT = 1 << 20
_EXECUTABLE = 4  # SHF_EXECINSTR
_ASKING = {"__cpu_model", "__cpu_indicator_init", "__x86_get_cpu_features", "_rtld_global_ro"}


def _units_in(path: str, files: FileSystem) -> set[str]:
    units = set()
    with elf_file.opened(path, files) as file:
        code = [s.data() for s in file.iter_sections() if s["sh_flags"] & _EXECUTABLE]
    for instruction in (each for section in code for each in Decoder(64, section)):
        if instruction.mnemonic == Mnemonic.CPUID:
            return set()
        if instruction.encoding == EncodingKind.EVEX:
            units.add("avx512")
        elif instruction.mnemonic == Mnemonic.LDTILECFG:  # no tile is used without it
            units.add("amx")
    return units


def _needs(member: Member, files: FileSystem) -> list[str]:
    def scan(path: Path) -> None:
        path.write_text(" ".join(sorted(_units_in(member.real_path, files))))

    if not _ASKING.isdisjoint(member.facts.imports):
        return []
    key = (_FORMAT, member.real_path, files.identity(member.real_path))
    return cache.cached("vector-units", key, scan, _KEPT).read_text().split()


def first_user(closure: Closure, units: Collection[str]) -> tuple[str, str] | None:
    """The name of a file that needs one of UNITS, and that unit. A distribution's own libraries
    run on any CPU, and a plug-in is loaded only if it suits."""
    for member in closure.members:
        is_ours = not (member.late or member.real_path.startswith(rules.SYSTEM_FOLDERS))
        for unit in _needs(member, closure.files) if is_ours else ():
            if unit in units:
                return os.path.basename(member.path), unit
    return None

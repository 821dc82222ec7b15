"""The CPU's vector units that do not work in an OSv guest although CPUID offers them.

The runtime tries each unit as it boots. Those that fail are remembered until the host boots again,
and hidden from later guests' CPUID, so that libraries choose other code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from osvhpc.composer.elf.closure import Closure
from osvhpc.core import cache, places
from osvhpc.core.files import Identity, write_text
from osvhpc.vm import capabilities
from osvhpc.vm.spec import MachineSpec

# The runtime's name for each unit, and how QEMU's names for its CPUID flags begin.
_FLAGS = {"mpx": ("mpx",), "pkru": ("pku",), "avx512": ("avx512", "avx10"), "amx": ("amx",)}
TITLES = {"mpx": "MPX", "pkru": "PKRU", "avx512": "AVX-512", "amx": "AMX"}


def _note(machine: MachineSpec) -> Path:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    name = cache.entry("cpu", (boot, machine.accel, Identity.of(machine.qemu))).name
    return Path(places.running(), f"unusable-{name}")


def unusable(machine: MachineSpec) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return [unit for unit in _note(machine).read_text().split() if unit in _FLAGS]
    return []


def remember(machine: MachineSpec, units: Iterable[str]) -> None:
    write_text(_note(machine), " ".join(sorted({*unusable(machine), *units})))


def flags_of(machine: MachineSpec, units: Iterable[str]) -> tuple[str, ...]:
    if not (beginnings := tuple(each for unit in units for each in _FLAGS[unit])):
        return ()
    return tuple(f for f in capabilities.of(machine.qemu).cpu_flags if f.startswith(beginnings))


def obstacle(machine: MachineSpec, closures: Sequence[Closure]) -> str | None:
    """Why these programs cannot do without the units that are hidden, if so."""
    if not (units := unusable(machine)):
        return None
    from osvhpc.composer.check import vector_units

    for closure in closures:
        if found := vector_units.first_user(closure, units):
            name, unit = found
            return f"{name} needs {TITLES[unit]}, which does not work in an OSv guest on this CPU"
    return None

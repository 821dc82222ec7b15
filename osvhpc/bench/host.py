"""What a bug report needs to know of the host. It names no user, host or address."""

from __future__ import annotations

import os
import platform
from pathlib import Path

_VECTOR_FLAGS = ("sse4", "avx", "fma", "amx", "xsave", "pku")


def system() -> str:
    try:
        distribution = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        distribution = "an unknown distribution"
    return f"{distribution}, Linux {platform.release()}, {' '.join(platform.libc_ver())}"


def _first_cpu() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return {name.strip(): value.strip() for name, _, value in (s.partition(":") for s in lines)}


def cpu() -> str:
    facts = _first_cpu()
    numbers = ", ".join(f"{name} {facts.get(name, '?')}" for name in ("cpu family", "model"))
    nested = ", itself virtual" if "hypervisor" in facts.get("flags", "").split() else ""
    return f"{facts.get('model name', platform.machine())} ({numbers}){nested}"


def size() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    cores = len({path.read_text() for path in siblings}) or os.cpu_count()
    nodes = len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) or 1
    return (
        f"cores {cores}, threads {os.cpu_count()} ({len(os.sched_getaffinity(0))} for you), "
        f"NUMA nodes {nodes}, memory {memory / 2**30:.0f} GiB"
    )


def address_bits() -> str:
    return _first_cpu().get("address sizes", "unknown")


def vector_extensions() -> str:
    flags = _first_cpu().get("flags", "").split()
    return " ".join(sorted(flag for flag in flags if flag.startswith(_VECTOR_FLAGS))) or "none"

"""The files behind the memory that a guest shares with its proxies."""

from __future__ import annotations

import contextlib
import os
import resource
from pathlib import Path

from osvhpc.core.descriptors import memory_file, punch_hole
from osvhpc.vm.spec import MachineSpec

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_WITHOUT_HUGE_PAGES = ("[never]", "[deny]")


def _has_huge_pages(setting: str) -> bool:
    with contextlib.suppress(OSError):
        return not any(word in (_HUGE_PAGES / setting).read_text() for word in _WITHOUT_HUGE_PAGES)
    return False


def may_share_ram(spec: MachineSpec) -> bool:
    """Whether the guest loses nothing if its RAM is a file that its proxies map. Under KVM it must
    not lose huge pages, which most hosts give only to private memory."""
    if spec.huge_pages or 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < spec.ram:
        return False
    return spec.accel != "kvm" or _has_huge_pages("shmem_enabled") or not _has_huge_pages("enabled")


class ProxyMemory:
    """It can pass from one QEMU to the next, so that the proxies' mappings stay right."""

    def __init__(self, spec: MachineSpec) -> None:
        self._sizes: dict[int, int] = {}
        self.bounce_buffer = self._add("bounce-buffer", spec.bounce_buffer)
        self.ram = self._add("ram", spec.ram if spec.shares_ram else 0)
        """Each is a descriptor, or -1."""

    def _add(self, name: str, size: int) -> int:
        if not size:
            return -1
        self._sizes[fd := memory_file(name)] = size
        os.ftruncate(fd, size)
        return fd

    @property
    def descriptors(self) -> list[int]:
        """In the order in which a proxy takes them."""
        return list(self._sizes)

    def empty(self) -> None:
        """Frees all pages, although proxies may still have them mapped.

        Truncation would not do: a proxy that looked at its ring meanwhile would get SIGBUS."""
        for fd, size in self._sizes.items():
            punch_hole(fd, size)

    def __del__(self) -> None:
        for fd in self._sizes:
            os.close(fd)

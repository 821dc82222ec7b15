"""The cores, caches and NUMA nodes of the host CPUs that a guest's vCPUs run on, as Linux's files
under /sys/devices/system would describe them if those CPUs were the whole machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from osvhpc.core.cpus import cpu_list

HOST = Path("/sys/devices/system")
_OF_A_CACHE = ("level", "type", "size", "coherency_line_size", "ways_of_associativity")
_Files = Iterator[tuple[str, str]]


def _mask(vcpus: Iterable[int]) -> str:
    text = f"{sum(1 << vcpu for vcpu in vcpus):08x}"
    return f"{text[:-8]},{text[-8:]}" if len(text) > 8 else text


def _list(vcpus: Iterable[int]) -> str:
    return ",".join(map(str, vcpus))


def _span(count: int) -> str:
    return f"0-{count - 1}" if count > 1 else "0"


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


class Topology:
    """vCPU N keeps to host CPU N of PINNED. Without PINNED a vCPU may run anywhere, so the guest is
    one package with a thread to a core, and no cache is described."""

    def __init__(self, vcpus: int, pinned: Sequence[int] = (), host: Path = HOST) -> None:
        self._vcpus, self._pinned, self._host = range(vcpus), pinned, host
        self.cores = [self._siblings(n, "thread_siblings_list") or (n,) for n in self._vcpus]
        everyone = tuple(self._vcpus)
        self.packages = [self._siblings(n, "core_siblings_list") or everyone for n in self._vcpus]
        """For each vCPU, those in the same core, and those in the same package."""

    def _vcpus_among(self, path: Path) -> tuple[int, ...]:
        """Those whose host CPUs are in the list at PATH."""
        listed = set(cpu_list(text)) if (text := _read(path)) else set()
        return tuple(vcpu for vcpu, cpu in enumerate(self._pinned) if cpu in listed)

    def _of_cpu(self, vcpu: int) -> Path:
        return self._host / f"cpu/cpu{self._pinned[vcpu]}"

    def _siblings(self, vcpu: int, name: str) -> tuple[int, ...]:
        return self._vcpus_among(self._of_cpu(vcpu) / "topology" / name) if self._pinned else ()

    def package_id(self, vcpu: int) -> int:
        return sorted(set(self.packages)).index(self.packages[vcpu])

    def _cpu(self, vcpu: int) -> _Files:
        core, package = self.cores[vcpu], self.packages[vcpu]
        yield "topology/physical_package_id", str(self.package_id(vcpu))
        yield "topology/core_id", str(core[0])
        yield "topology/thread_siblings_list", _list(core)
        for name in ("core_cpus", "thread_siblings"):
            yield f"topology/{name}", _mask(core)
        for name in ("package_cpus", "core_siblings"):
            yield f"topology/{name}", _mask(package)
        for cache in self._of_cpu(vcpu).glob("cache/index*") if self._pinned else ():
            sharers = self._vcpus_among(cache / "shared_cpu_list") or (vcpu,)
            yield f"cache/{cache.name}/shared_cpu_map", _mask(sharers)
            yield f"cache/{cache.name}/shared_cpu_list", _list(sharers)
            for name in _OF_A_CACHE:
                if text := _read(cache / name):
                    yield f"cache/{cache.name}/{name}", text

    def _nodes(self, ram: int) -> _Files:
        """The host places a page on the node that first touches it, so each is shown its share."""
        every = sorted(self._host.glob("node/node[0-9]*"), key=lambda path: int(path.name[4:]))
        found = [(index, self._vcpus_among(path / "cpulist")) for index, path in enumerate(every)]
        used = [(index, vcpus) for index, vcpus in found if vcpus]
        if len(used) < 2:
            return
        yield from ((name, _span(len(used))) for name in ("online", "possible", "has_cpu"))
        for node, (index, vcpus) in enumerate(used):
            kib = ram // 1024 * len(vcpus) // len(self._vcpus)
            yield f"node{node}/cpumap", _mask(vcpus)
            yield f"node{node}/cpulist", _list(vcpus)
            yield f"node{node}/meminfo", f"Node {node} MemTotal: {kib} kB"
            if len(distances := _read(every[index] / "distance").split()) == len(every):
                yield f"node{node}/distance", " ".join(distances[other] for other, _ in used)

    def files(self, ram: int) -> dict[str, str]:
        """By their paths under /sys/devices/system."""
        files = {
            f"cpu/{name}": _span(len(self._vcpus)) for name in ("online", "possible", "present")
        }
        files["cpu/kernel_max"] = "63"
        for vcpu in self._vcpus:
            files |= {f"cpu/cpu{vcpu}/{name}": text for name, text in self._cpu(vcpu)}
        return files | {f"node/{name}": text for name, text in self._nodes(ram)}

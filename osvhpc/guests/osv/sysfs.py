"""OSv describes no CPUs in /sys, so ranks are shown this description of their guest."""

from __future__ import annotations

import os
from pathlib import Path

from osvhpc.guests.layout import Layout
from osvhpc.guests.osv.topology import Topology

# The host's own would lead a program to hardware that the guest cannot reach.
_HIDDEN = ("/dev/infiniband", "/dev/hfi1", "/dev/ipath", "/dev/knem", "/dev/xpmem", "/dev/dri")
# UCX takes its candidates from /sys, and then asks which of them exist.
_INTERFACES = ("lo", "eth0", "eth1")


def _cpuinfo(topology: Topology) -> str:
    """The host's model, as many times as the guest has vCPUs."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    kept = ("vendor_id", "cpu family", "model", "stepping", "cpu MHz", "cache size", "flags")
    model = "".join(f"{line}\n" for line in first.splitlines() if line.startswith(kept))
    return "".join(
        f"processor\t: {cpu}\n{model}physical id\t: {topology.package_id(cpu)}\n"
        f"core id\t\t: {topology.cores[cpu][0]}\n"
        f"cpu cores\t: {len({topology.cores[other] for other in package})}\n\n"
        for cpu, package in enumerate(topology.packages)
    )


def _write_files(folder: Path, files: dict[str, str]) -> None:
    """There are some 35 for each vCPU, and few differ. A link is quicker to make and to remove."""
    for name in sorted({os.path.dirname(name) for name in files}):
        os.makedirs(f"{folder}/{name}", exist_ok=True)
    first_with: dict[str, str] = {}
    for name, text in files.items():
        if (first := first_with.setdefault(text, name)) == name:
            (folder / name).write_text(text)
        else:
            os.link(f"{folder}/{first}", f"{folder}/{name}")


def write(folder: Path, layout: Layout, ram: int) -> dict[str, str]:
    """Writes the description in FOLDER; returns paths in the guest and what stands for each."""
    if not (folder / "cpuinfo").exists():  # earlier ranks may be reading
        topology = Topology(layout.vcpus, layout.pinned)
        files = {f"sys/devices/system/{n}": f"{text}\n" for n, text in topology.files(ram).items()}
        (folder / "sys/class/net").mkdir(parents=True, exist_ok=True)
        for name in _INTERFACES:
            (folder / "sys/devices/virtual/net" / name).mkdir(parents=True)
            (folder / "sys/class/net" / name).symlink_to(f"../../devices/virtual/net/{name}")
        _write_files(folder, files | {"cpuinfo": _cpuinfo(topology)})
    shown = {"/sys": "sys", "/proc/cpuinfo": "cpuinfo"} | dict.fromkeys(_HIDDEN, "absent")
    return {path: str(folder / name) for path, name in shown.items()}

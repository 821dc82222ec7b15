"""OSv describes no CPUs in /sys, so ranks are shown this description of their guest."""

from __future__ import annotations

from pathlib import Path

# The host's own would lead a program to hardware that the guest cannot reach.
_HIDDEN = ("/dev/infiniband", "/dev/hfi1", "/dev/ipath", "/dev/knem", "/dev/xpmem", "/dev/dri")
# UCX takes its candidates from /sys, and then asks which of them exist.
_INTERFACES = ("lo", "eth0", "eth1")


def _mask(bits: int) -> str:
    text = f"{bits:08x}"
    return f"{text[:-8]},{text[-8:]}" if len(text) > 8 else text


def describe(vcpus: int) -> dict[str, str]:
    """The files under /sys/devices/system/cpu: one package, and one thread to a core."""
    span, everyone = f"0-{vcpus - 1}" if vcpus > 1 else "0", _mask((1 << vcpus) - 1)
    files = dict.fromkeys(("online", "possible", "present"), span) | {"kernel_max": "63"}
    for cpu in range(vcpus):
        topology = {
            "physical_package_id": "0",
            "core_id": str(cpu),
            "core_cpus": _mask(1 << cpu),
            "thread_siblings": _mask(1 << cpu),
            "thread_siblings_list": str(cpu),
            "package_cpus": everyone,
            "core_siblings": everyone,
        }
        files |= {f"cpu{cpu}/topology/{name}": text for name, text in topology.items()}
    return files


def _cpuinfo(vcpus: int) -> str:
    """The host's model, as many times as the guest has vCPUs."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    kept = ("vendor_id", "cpu family", "model", "stepping", "cpu MHz", "cache size", "flags")
    model = "".join(f"{line}\n" for line in first.splitlines() if line.startswith(kept))
    return "".join(
        f"processor\t: {cpu}\n{model}physical id\t: 0\ncore id\t\t: {cpu}\ncpu cores\t: {vcpus}\n\n"
        for cpu in range(vcpus)
    )


def write(folder: Path, vcpus: int) -> dict[str, str]:
    """Writes the description in FOLDER; returns paths in the guest and what stands for each."""
    files = {
        f"sys/devices/system/cpu/{name}": f"{text}\n" for name, text in describe(vcpus).items()
    }
    if not (folder / "cpuinfo").exists():  # earlier ranks may be reading
        (folder / "sys/class/net").mkdir(parents=True, exist_ok=True)
        for name in _INTERFACES:
            (folder / "sys/devices/virtual/net" / name).mkdir(parents=True)
            (folder / "sys/class/net" / name).symlink_to(f"../../devices/virtual/net/{name}")
        for name, text in {**files, "cpuinfo": _cpuinfo(vcpus)}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    shown = {"/sys": "sys", "/proc/cpuinfo": "cpuinfo"} | dict.fromkeys(_HIDDEN, "absent")
    return {path: str(folder / name) for path, name in shown.items()}

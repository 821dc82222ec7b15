"""Runs a small job in a guest, and checks its results and where it ran."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from osvhpc.bench.bed import OSVHPC
from osvhpc.core import places, tools
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import toolchain

SOURCE = Path(__file__).parent / "programs" / "selftest.c"
_COUNT = 4096  # as in the program
_SECONDS = 600
_HYPERVISORS = {"KVMKVMKVM": "kvm", "TCGTCGTCGTCG": "tcg"}
_OSV_SEGMENT = "73"  # USER_CS in the runtime
_LINE = re.compile(r"rank=(\d+) hypervisor=(.*) segment=(\w+) boot=(\S+)")
# The two ranks may share a core, and root may ask what a host lacks.
_PERMISSIONS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
_REPORT = "this is a fault in osvhpc: please report it, with all of this output"


class Place(NamedTuple):
    """Where a rank found itself."""

    system: str
    """"osv", "linux" or "host"."""
    accel: str


def places_of_ranks(output: str, host_boot_id: str) -> list[Place]:
    found = []
    for _, hypervisor, segment, boot_id in sorted(_LINE.findall(output)):
        linux = "host" if boot_id == host_boot_id else "linux"
        system = "osv" if segment == _OSV_SEGMENT else linux
        found.append(Place(system, _HYPERVISORS.get(hypervisor, hypervisor)))
    return found


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def compile_arguments(output: Path, *, mpi: bool) -> list[str | Path]:
    """They follow the compiler's name. RHEL's compilers make no PIE unless asked."""
    options = ("-O2", "-fPIE", "-pie", "-pthread", *(["-DWITH_MPI"] if mpi else []))
    return [*options, SOURCE, "-o", output, "-lm"]


def _run(command: list[str], folder: Path, accel: str) -> str:
    with subprocess.Popen(
        command,
        cwd=folder,
        env=_PERMISSIONS | os.environ | {"OSVHPC_ACCEL": accel},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as job:
        try:
            output, errors = job.communicate(timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()
            raise OsvhpcError(f"the self-test did not end in {_SECONDS} s", _REPORT) from None
    if job.returncode:
        said = [line for line in errors.splitlines() if line.strip("- ")]
        ours = [line.removeprefix("osvhpc: ") for line in said if line.startswith("osvhpc: ")]
        if ours:
            raise OsvhpcError(ours[0], ours[-1] if ours[1:] else "")
        reason = " ".join(" ".join(said).split())[:500]
        raise OsvhpcError(f"the self-test ended with status {job.returncode}: {reason}", _REPORT)
    return output


def _compile(program: Path, mpirun: str | None) -> bool:
    """Whether it became an MPI program. A node may have mpirun, and no mpicc or no mpi.h."""
    if mpirun and (mpicc := shutil.which("mpicc", path=os.path.dirname(mpirun))):
        with contextlib.suppress(tools.ToolError):
            tools.run([mpicc, *compile_arguments(program, mpi=True)], "libopenmpi-dev")
            return True
    tools.run([toolchain.find_compiler(), *compile_arguments(program, mpi=False)], "gcc")
    return False


def run(guest: str, accel: str, mpirun: str | None) -> str:
    """Says what was run. It is an MPI job if one can be built for MPIRUN."""
    # In the cache, since mpirun may put a rank on another node of an allocation.
    with tempfile.TemporaryDirectory(prefix=".selftest-", dir=places.cache()) as name:
        folder = Path(name)
        mpi = _compile(folder / "selftest", mpirun)
        ranks, verb = (2, "mpirun") if mpi else (1, "exec")
        options = ("--guest", guest, "--vm", "ram=512M", *(["-np", "2"] if mpi else []))
        began = time.monotonic()
        output = _run([*OSVHPC, verb, *options, str(folder / "selftest")], folder, accel)
        seconds = time.monotonic() - began
        written = [path.read_text() for path in folder.glob("rank-*")]
    if (found := places_of_ranks(output, boot_id())) != [Place(guest, accel)] * ranks:
        where = ", ".join(f"{place.system} with {place.accel}" for place in found) or "nothing"
        raise OsvhpcError(f"the self-test's ranks ran on {where}", _REPORT)
    if written != [f"{ranks * _COUNT}\n"] * ranks:
        raise OsvhpcError("the self-test's files did not reach the host", _REPORT)
    what = "a two-rank MPI job" if mpi else "a program without MPI"
    return f"ran {what} under {'KVM' if accel == 'kvm' else 'emulation'} in {seconds:.1f} s"

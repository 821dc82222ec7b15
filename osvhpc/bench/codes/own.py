"""Our own small programs, built with whichever MPI installation is to be tried."""

from __future__ import annotations

import hashlib
import os
import shutil
from functools import partial
from pathlib import Path

from mpirun_shim import kinds
from osvhpc.bench.codes.case import Case, Command, Output, Results, installed
from osvhpc.core import tools
from osvhpc.core.errors import UsageError

SOURCES = Path(__file__).parent / "programs"
LABELS = {
    kinds.ORTE: "openmpi4",
    kinds.PRRTE: "openmpi5",
    kinds.HYDRA: "mpich",
    kinds.INTEL: "intel",
}
_PROGRAMS = ("messages.c", "openmp.c", "onesided.c", "mpiio.c", "cxx.cpp")
_VM = {"mpiio": "vms_per_node=2"}
_COMPILERS = {".c": ("mpicc", "cc", "CC"), ".cpp": ("mpicxx", "c++", "CXX")}


def build(source: Path, program: Path, prefix: Path | None) -> None:
    wrapper, plain, variable = _COMPILERS[source.suffix]
    wrapper = installed(str(prefix / "bin" / wrapper) if prefix else wrapper, "libopenmpi-dev")
    # conda's wrappers name a compiler of conda's, which need not be installed.
    # Intel's find their installation by a variable.
    command: list[str | Path] = ["env", *([f"I_MPI_ROOT={prefix}"] if prefix else [])]
    named = os.fsdecode(tools.run([*command, wrapper, "-show"], "libopenmpi-dev")).split()[:1]
    if not (named and shutil.which(named[0])):
        plain = installed(plain, "build-essential")
        command += [f"{mpi}_{variable}={plain}" for mpi in ("OMPI", "MPICH")]
    command += [wrapper, source, "-o", program, "-O2", "-fPIE", "-pie", "-pthread"]
    command += ["-fopenmp"] if source.stem == "openmp" else []
    command += [f"-Wl,-rpath,{prefix}/lib"] if prefix else []
    tools.run(command, "build-essential")


def _prepare(source: Path, prefix: Path | None, folder: Path) -> Command:
    build(source, folder / source.stem, prefix)
    return Command((f"./{source.stem}",))


def read(output: Output) -> Results:
    results = {f"line {n}": line for n, line in enumerate(output.stdout.splitlines(), 1)}
    if (output.folder / "data").exists():
        results["data"] = hashlib.sha256(output.file("data")).hexdigest()[:16]
    return results


def launcher_of(prefix: Path) -> str:
    for name in ("mpirun", "mpiexec"):
        found = shutil.which(prefix / "bin" / name)
        # Intel's mpirun is a script, which works only if its folder is on PATH.
        if found and (name == "mpiexec" or kinds.identify(str(found)) != kinds.INTEL):
            return str(found)
    raise UsageError(f"{prefix} has no bin/mpirun", "name the folder that holds an MPI's bin/")


def cases(prefix: Path | None = None) -> list[Case]:
    """With a PREFIX, their names begin with the kind of MPI that is there."""
    mpirun = launcher_of(prefix) if prefix else None
    label = f"{LABELS[kinds.identify(mpirun)]}/" if mpirun else ""
    return [
        Case(
            label + path.stem, partial(_prepare, path, prefix), read, mpirun, _VM.get(path.stem, "")
        )
        for path in (SOURCES / name for name in _PROGRAMS)
    ]

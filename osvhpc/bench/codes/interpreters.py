"""Scripts of our own for the host's interpreters. Each computes, uses a file and starts a child."""

from __future__ import annotations

import shutil
import subprocess
from functools import partial
from pathlib import Path

from osvhpc.bench.codes.case import Case, Command, NotInstalledError, Output, Results, installed
from osvhpc.bench.codes.others import ONE_THREAD
from osvhpc.bench.codes.own import SOURCES
from osvhpc.core import tools

_MODULES = "import importlib.util as u; assert all(map(u.find_spec, ['mpi4py', 'numpy', 'h5py']))"


def _script(name: str, program: str, package: str, folder: Path) -> Command:
    shutil.copyfile(SOURCES / name, folder / name)
    return Command((installed(program, package), name), ONE_THREAD)


def _python(folder: Path) -> Command:
    """The first Python on PATH may be the one that osvhpc was installed in."""
    for python in filter(None, (shutil.which("python3"), shutil.which("/usr/bin/python3"))):
        if not subprocess.run([python, "-c", _MODULES], capture_output=True).returncode:
            return _script("arrays.py3", python, "python3", folder)
    raise NotInstalledError(
        "no python3 has mpi4py, numpy and h5py (Debian: python3-mpi4py, python3-h5py)"
    )


def _java(folder: Path) -> Command:
    package = "default-jdk-headless"
    tools.run([installed("javac", package), "-d", folder, SOURCES / "Threads.java"], package)
    return Command((installed("java", package), "-cp", ".", "Threads"))


def read(output: Output) -> Results:
    """Ranks print in any order."""
    return {f"line {n}": line for n, line in enumerate(sorted(output.stdout.splitlines()), 1)}


CASES = (
    Case("bash", partial(_script, "pipeline.sh", "bash", "bash"), read),
    Case("python", _python, read),
    Case("R", partial(_script, "fit.R", "Rscript", "r-base-core"), read),
    Case("java", _java, read),
    Case("node", partial(_script, "events.js", "node", "nodejs"), read),
)

"""Runs each case on bare metal and under `--guest auto`, and gives a verdict."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpirun_shim import kinds, launch
from osvhpc.bench.codes import interpreters, others, own
from osvhpc.bench.codes.case import (
    RANKS,
    Case,
    Command,
    NotInstalledError,
    Output,
    Results,
    WrongError,
    difference,
)
from osvhpc.core import places
from osvhpc.core.config import settings
from osvhpc.core.errors import NotFoundError, OsvhpcError, UsageError, suggestion
from osvhpc.packages.kernels import osv_kernels

SAME, DIFFERS, FAILED, ABSENT = "same", "differs", "failed", "not installed"
_FALLBACK = re.compile(r"^osvhpc: using a Linux guest: (.*)$", re.MULTILINE)
_GRACE_SECONDS = 10
_OVERSUBSCRIBE = {  # for a host with one core
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@dataclass(frozen=True)
class Row:
    program: str
    verdict: str
    guest: str = ""
    fallback: str = ""
    """Why it was not OSv."""
    compared: int = 0
    """How many results."""
    detail: str = ""


def _absent(label: str) -> Case:
    def prepare(_: Path) -> Command:
        raise NotInstalledError("name its folder with --mpi")

    return Case(label, prepare, own.read)


def choose(names: Sequence[str], prefixes: Sequence[Path]) -> list[Case]:
    """A name is a case's, or the kind of MPI with which several begin."""
    cases = [*others.CASES, *interpreters.CASES, *own.cases()]
    cases += [case for prefix in prefixes for case in own.cases(prefix.absolute())]
    present = {case.name.partition("/")[0] for case in cases}
    cases += [
        _absent(own.LABELS[k]) for k in (kinds.PRRTE, kinds.HYDRA) if own.LABELS[k] not in present
    ]

    def names_of(case: Case) -> tuple[str, str]:
        return case.name, case.name.partition("/")[0]

    known = list(dict.fromkeys(name for case in cases for name in names_of(case)))
    for name in names:
        if name not in known:
            raise UsageError(f"the suite has no {name}", suggestion(name, known))
    return [case for case in cases if not names or {*names} & {*names_of(case)}]


def _launch(
    words: list[str], folder: Path, env: dict[str, str], seconds: float
) -> tuple[str, Output]:
    """How it failed, if it did, and its output."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            words,
            cwd=folder,
            env={**_OVERSUBSCRIBE, **os.environ, **env, "PWD": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
        try:
            failure = f"status {status}" if (status := process.wait(seconds)) else ""
        except subprocess.TimeoutExpired:
            failure = f"no end after {seconds:g} s"
        finally:
            process.terminate()  # so that mpirun ends its ranks
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        texts = []
        for stream in (stdout, stderr):
            stream.seek(0)
            texts.append(stream.read().decode(errors="replace"))
    return failure, Output(folder, *texts)


def _results(case: Case, failure: str, output: Output) -> Results:
    if failure:
        lines = [line.strip() for line in _FALLBACK.sub("", output.stderr).splitlines()]
        lines = [line for line in lines if line.strip("-=")]
        ours = [line for line in lines if line.startswith("osvhpc:")]
        raise WrongError(": ".join((failure, *(ours or lines)[:1])))
    if results := case.read(output):
        return results
    raise WrongError("it gave no results")


def _try(case: Case, root: Path, seconds: float) -> Row:
    chosen = settings.load("auto", [case.vm] if case.vm else [])
    if chosen.vm.img or chosen.vm.distro:
        raise UsageError("the suite runs the host's own programs", "leave out img= and distro=")
    (root / "case").mkdir()
    try:
        mpirun = case.mpirun or launch.find_real("mpirun", chosen.mpirun)
        command = case.prepare(root / "case")
    except (NotInstalledError, NotFoundError) as error:
        return Row(case.name, ABSENT, detail=error.message)
    except OsvhpcError as error:
        return Row(case.name, FAILED, detail=f"in setting it up: {error.message}")

    def run(name: str, *launcher: str) -> tuple[str, Output]:
        folder = shutil.copytree(root / "case", root / name)
        words = [*launcher, "-np", str(RANKS), *command.words]
        return _launch(words, folder, {**command.env, "OSVHPC_MPIRUN": mpirun}, seconds)

    try:
        bare = _results(case, *run("bare", mpirun))
    except WrongError as error:
        return Row(case.name, FAILED, detail=f"on bare metal: {error.message}")
    flags = ("--guest", "auto", *(("--vm", case.vm) if case.vm else ()))
    failure, output = run("guest", sys.executable, "-m", "osvhpc", "mpirun", *flags)
    fallback, kernel = _FALLBACK.search(output.stderr), osv_kernels.choose(chosen.kernel)
    guest = f"OSv {kernel.name}" if kernel and not fallback else "Linux"
    reason = fallback[1] if fallback else ""
    try:
        wrong = difference(bare, _results(case, failure, output), case.tolerance)
    except WrongError as error:
        return Row(case.name, FAILED, guest, reason, detail=error.message)
    return Row(case.name, DIFFERS if wrong else SAME, guest, reason, len(bare), wrong or "")


def run(case: Case, seconds: float) -> Row:
    """SECONDS limits each of its two runs."""
    Path(places.cache()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".codes-", dir=places.cache()) as name:
        return _try(case, Path(name), seconds)

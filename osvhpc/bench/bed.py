"""Where benchmarks run: a scratch folder, compiled programs, and the subjects to compare."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.bench import peers
from osvhpc.core import places, tools
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import Ledger
from osvhpc.packages.kernels import osv_kernels
from osvhpc.telemetry import status
from osvhpc.vm import accel, qemu

OSVHPC = (sys.executable, "-m", "osvhpc")
MARK = "OSVHPC_BENCH"
"""Set for every process of a measured job."""


class Subject(NamedTuple):
    name: str
    flags: tuple[str, ...]
    """None at all for bare metal and for a peer."""
    is_image: bool = False
    peer: peers.Peer | None = None

    def command(self, verb: Sequence[str], vm: str) -> list[str]:
        """VERB is that of `osvhpc`. An image's own system needs the memory that it needs."""
        ram = ["--vm", "ram=1G"] if self.is_image else []
        return [*OSVHPC, *verb, *self.flags, "--vm", vm, *ram]

    def mpirun(self, ranks: int, words: Sequence[str | Path], vm: str) -> list[str]:
        start = self.command(["mpirun"], vm) if self.flags else [real_mpirun()]
        inside = self.peer.words if self.peer else ()
        return [*start, "-np", str(ranks), *inside, *map(str, words)]

    def job(self, words: Sequence[str | Path], vm: str) -> list[str]:
        return [*(self.command(["job", "run"], vm) if self.flags else ()), *map(str, words)]


BARE = Subject("bare metal", ())
OSV = Subject("OSv", ("--guest", "osv"))
LINUX = Subject("built-in Linux", ("--guest", "linux"))


def real_mpirun() -> str:
    for folder in os.get_exec_path():
        if (found := shutil.which("mpirun", path=folder)) and not places.is_shim(found):
            return found
    raise OsvhpcError("mpirun was not found", "install Open MPI (Debian: openmpi-bin)")


class Bed:
    def __init__(
        self, folder: Path, runs: int, image: str | None, notify: Callable[[str], None]
    ) -> None:
        self.folder, self.runs, self.notify = folder, runs, notify
        chosen = settings.load()
        self.accel = accel.choose(qemu.find_qemu(chosen.qemu), chosen.accel)[0]
        self.kernel = osv_kernels.choose(chosen.kernel)
        self.subjects = [BARE, *([OSV] if self.kernel else []), LINUX]
        if not self.kernel:
            notify(f"OSv is left out, since there is no kernel; {osv_kernels.GET_ONE}")
        if image:
            named = "img=" + image.replace(",", "\\,")
            self.subjects.append(Subject("cloud image", ("--vm", named), is_image=True))
        self.env = os.environ | {"OSVHPC_ACCEL": self.accel, MARK: str(folder)}
        self.env.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")

    @functools.cached_property
    def with_peers(self) -> list[Subject]:
        """The subjects, and then each peer that can run a program here."""
        found = []
        for peer in peers.installed(self.folder):
            subject = Subject(peer.name, (), peer=peer)
            try:
                self.timed_lines(subject.mpirun(1, ["true"], ""))
                found.append(subject)
            except OsvhpcError as error:
                self.notify(f"{peer.name} is left out: {error.message.strip()}")
        return [*self.subjects, *found]

    @property
    def quickest(self) -> Subject:
        return self.subjects[1]

    def program(self, name: str) -> Path:
        if not (path := self.folder / name).exists():
            source = Path(__file__).parent / "programs" / f"{name}.c"
            compiler = "mpicc" if "<mpi.h>" in source.read_text() else "cc"
            tools.run([compiler, "-O2", source, "-o", path], "libopenmpi-dev")
        return path

    @contextlib.contextmanager
    def running(
        self, command: Sequence[str], cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> Iterator[subprocess.Popen[str]]:
        """The job must succeed."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            with subprocess.Popen(
                command,
                cwd=cwd or self.folder,
                env=self.env | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            ) as job:
                try:
                    yield job
                except BaseException:
                    job.terminate()
                    raise
                job.communicate()
            if job.returncode:
                errors.seek(0)
                raise OsvhpcError(
                    f"a measured job ended with status {job.returncode}:\n{errors.read()[-1500:]}",
                    "`osvhpc doctor` may show why",
                )

    def timed_lines(
        self, command: Sequence[str], cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> list[tuple[float, str]]:
        """Each line of output with the seconds until it came, and last an empty one for the end."""
        began = time.perf_counter()
        with self.running(command, cwd, env) as job:
            assert job.stdout
            found = [(time.perf_counter() - began, line.strip()) for line in job.stdout]
        return [*found, (time.perf_counter() - began, "")]

    def ledgers(self) -> list[Ledger]:
        """Those of the measured jobs, the latest last."""
        jobs = sorted(status.readable(ledger.every()), key=lambda pair: pair[1].started)
        return [book for book, job in jobs if Path(job.cwd).is_relative_to(self.folder)]

    def processes(self) -> list[int]:
        found, mark = [], os.fsencode(f"{MARK}={self.folder}")
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                found += [int(path.parent.name)] if mark in path.read_bytes().split(b"\0") else []
        return found

    def memory(self, only: Sequence[int] = ()) -> int:
        """What the job's processes, or ONLY those, hold now. A shared page counts once."""
        total = 0
        for pid in only or self.processes():
            with contextlib.suppress(OSError, IndexError):
                rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
                total += int(rollup.partition("\nPss:")[2].split()[0]) * 1024
        return total


@contextlib.contextmanager
def made(runs: int, image: str | None, notify: Callable[[str], None]) -> Iterator[Bed]:
    """Under the working folder, whose file system is the one measured, and which all nodes see."""
    with tempfile.TemporaryDirectory(prefix=".osvhpc-bench-", dir=os.getcwd()) as name:
        bed = Bed(Path(name).resolve(), runs, image, notify)
        try:
            yield bed
        finally:
            for book in bed.ledgers():
                shutil.rmtree(book.folder, ignore_errors=True)

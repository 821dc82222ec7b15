"""What tests of restores share: a job in rounds, which must end as it does on bare metal."""

import contextlib
import os
import random
import signal
import subprocess
from pathlib import Path

import pytest

from osvhpc.core import places
from osvhpc.job.state.ledger import Ledger
from tests.vm.harness import OSVHPC, PATIENCE, empty, processes_under, snapshot, wait_until
from tests.vm.witness import Witness

STEPS = 40
STOPPED = 75
MPI4PY = f"""#!/usr/bin/python3
import hashlib, os, sys, time
from mpi4py import MPI

world, state = MPI.COMM_WORLD, b"%d" % MPI.COMM_WORLD.rank
with open(f"log-{{world.rank}}", "w", buffering=1) as log:
    for step in range({STEPS} * int(sys.argv[1])):
        while not os.path.exists(f"../round-{{step // {STEPS}}}"):
            time.sleep(0.2)
        state = hashlib.sha256(b"".join(world.allgather(state)) + state).digest()
        print(step, state.hex(), file=log)
        if not world.rank:
            print(step, state.hex(), flush=True)
"""
"""A script that works in rounds, as `restless` does."""
needs_mpi4py = pytest.mark.skipif(
    not Path("/usr/lib/python3/dist-packages/mpi4py").exists(),
    reason="mpi4py is not installed (Debian: python3-mpi4py)",
)


def steer(*words):
    return subprocess.run([*OSVHPC, *words], capture_output=True, text=True, timeout=PATIENCE)


def must(*words):
    done = steer(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Restless:
    """The program of that name in FOLDER/work. Each launch appends its output to FOLDER/out."""

    def __init__(self, kind, program, folder, rounds, *more, ranks=2, vm="ram=256M", **env):
        self.allowed, self._earlier = 0, set()
        self.kind, self.folder, self.rounds, self.vm = kind, folder, rounds, vm
        self.words = ["-np", str(ranks), str(program), str(rounds), *more]
        self.env = kind.environment(**{"OSVHPC_RUN_DIR": str(folder), **env})
        self.work, self.out, self.process = folder / "work", folder / "out", None
        (folder / "stdin").write_text("".join(f"{number}\n" for number in range(4 * rounds)))

    def _reset(self):
        empty(self.work)
        (self.work / "input").write_bytes(random.Random(0).randbytes(8 * STEPS * self.rounds))
        self.out.unlink(missing_ok=True)

    def _start(self, command, mode="ab"):
        with self.out.open(mode) as out, (self.folder / "stdin").open() as stdin:
            streams = {"stdin": stdin, "stdout": out, "stderr": subprocess.PIPE, "text": True}
            self.process = subprocess.Popen(command, cwd=self.work, env=self.env, **streams)

    def __enter__(self):
        self._reset()
        return self

    def __exit__(self, *_):
        self.kill()

    def results(self):
        return snapshot(self.work), self.out.read_text()

    def allow(self, rounds):
        for number in range(self.allowed, rounds):
            (self.folder / f"round-{number}").touch()
            self.allowed = number + 1

    def end_early(self):
        """After the rounds that have been allowed."""
        (self.folder / f"end-{self.allowed}").touch()

    def start(self, vm="", mode="ab", before=()):
        command = self.kind.command("mpirun", *self.words, vm=f"{self.vm},{vm}")
        self._witness = Witness(command, self.env)
        self._earlier = set(Path(places.jobs()).glob("*"))
        self._start([*before, *command], mode)

    def steps(self):
        return self.out.read_text().count("\n")

    def reach(self, steps):
        """Waits until the present launch has come so far."""

        def is_there():
            assert self.process.poll() is None, self.process.communicate()
            return self.id and any(each.state == "running" for each in self.ledger.guests())

        self.allow(-(-steps // STEPS))
        wait_until(lambda: is_there() and self.steps() >= steps)

    @property
    def ledger(self):
        """That of the present launch."""
        new = (path for path in Path(places.jobs()).glob("*") if path not in self._earlier)
        ours = (Ledger(path) for path in new if (path / "job.json").exists())
        return next((each for each in ours if each.agents()), None)

    @property
    def id(self):
        return (found := self.ledger) and found.job().id

    def wait(self):
        stderr = self.process.communicate(timeout=PATIENCE)[1]
        wait_until(lambda: not processes_under(self.folder))
        return self.process.returncode, stderr

    def kill(self):
        while found := processes_under(self.folder):
            for pid in found:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.process.communicate() if self.process.returncode is None else None

    def saving(self):
        """A save that is under way, and ends with the job's processes."""
        return subprocess.Popen([*OSVHPC, "checkpoint", self.id], cwd=self.folder)

    def stop(self):
        """Saves the job and ends it, and gives its id."""
        must("checkpoint", job := self.id, "--stop")
        status, stderr = self.wait()
        assert (status, f"job {job} is saved and stopped" in stderr) == (STOPPED, True), stderr
        return job

    def assert_ends_whole(self):
        """Its files and output must be those of a run on bare metal, which replaces them."""
        self.allow(self.rounds)
        status, stderr = self.wait()
        assert status == 0, stderr
        self._witness.confirm(status)
        assert not list(Path(self.env["OSVHPC_RUN_DIR"]).glob("osvhpc-*/*"))
        found = self.results()
        self._reset()
        self._start(["mpirun", *self.words])
        status, said = self.wait()
        assert status == 0, said
        assert found == self.results()
        return stderr

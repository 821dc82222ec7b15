"""What tests of restores share: a job in rounds, which must end as it does on bare metal."""

import contextlib
import os
import random
import signal
import subprocess

from osvhpc.job.state import ledger
from tests.vm.harness import OSVHPC, PATIENCE, empty, processes_under, snapshot, wait_until
from tests.vm.witness import Witness

STEPS = 40
STOPPED = 75


def steer(*words):
    return subprocess.run([*OSVHPC, *words], capture_output=True, text=True, timeout=PATIENCE)


def must(*words):
    done = steer(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Restless:
    """The program of that name in FOLDER/work. Each launch appends its output to FOLDER/out."""

    def __init__(self, kind, program, folder, rounds, *more, ranks=2, vm="ram=256M", **env):
        self.kind, self.folder, self.rounds, self.vm = kind, folder, rounds, vm
        self.words = ["-np", str(ranks), str(program), str(rounds), *more]
        self.env = kind.environment(OSVHPC_RUN_DIR=str(folder), **env)
        self.work, self.out, self.process = folder / "work", folder / "out", None
        (folder / "stdin").write_text("".join(f"{number}\n" for number in range(4 * rounds)))

    def _reset(self):
        empty(self.work)
        (self.work / "input").write_bytes(random.Random(0).randbytes(8 * STEPS * self.rounds))
        for path in (self.out, *self.folder.glob("round-*")):
            path.unlink(missing_ok=True)

    def _start(self, command, mode="ab"):
        with self.out.open(mode) as out, (self.folder / "stdin").open() as stdin:
            streams = {"stdin": stdin, "stdout": out, "stderr": subprocess.PIPE, "text": True}
            self.process = subprocess.Popen(command, cwd=self.work, env=self.env, **streams)

    def __enter__(self):
        self._reset()
        self.allow(self.rounds)
        self._start(["mpirun", *self.words])
        status, stderr = self.wait()
        assert status == 0, stderr
        self.expected = self.results()
        self._reset()
        return self

    def __exit__(self, *_):
        self.kill()

    def results(self):
        return snapshot(self.work), self.out.read_text()

    def allow(self, rounds):
        for number in range(rounds):
            (self.folder / f"round-{number}").touch()

    def start(self, vm="", mode="ab"):
        command = self.kind.command("mpirun", *self.words, vm=f"{self.vm},{vm}")
        self._witness = Witness(command, self.env)
        self._start(command, mode)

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
        ours = (each for each in ledger.every() if each.job().cwd == str(self.work))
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
        self.allow(self.rounds)
        status, stderr = self.wait()
        assert status == 0, stderr
        self._witness.confirm(status)
        assert self.results() == self.expected
        assert not list(self.folder.glob("osvhpc-*/*"))
        return stderr

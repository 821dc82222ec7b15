"""Runs commands on bare metal and in guests, and records all that a user could tell apart."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from tests.vm.witness import Witness

OSVHPC = [sys.executable, "-m", "osvhpc"]
SLOWNESS = int(os.environ.get("OSVHPC_TEST_SLOWNESS", "1"))
"""How many times longer every wait may take, as in the lab node."""
PATIENCE = 280 * SLOWNESS
"""Seconds to wait for what should come at once. It only keeps a hang from lasting."""


@dataclass(frozen=True)
class Kind:
    name: str
    flags: tuple[str, ...]
    env: dict = field(default_factory=dict)

    def command(self, verb, *words, vm=""):
        return [
            *OSVHPC,
            *verb.split(),
            *self.flags,
            *(["--vm", vm] if vm else []),
            *map(str, words),
        ]

    def environment(self, **more):
        return {**os.environ, **self.env, **more}


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes
    files: dict


def snapshot(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run(command, folder, env=None, stdin=b"", timeout=PATIENCE, **options):
    """A launch of osvhpc's must also have run its ranks in the guests that it asked for."""
    words = list(map(str, command))
    witness = Witness(words, env)
    done = subprocess.run(
        words, cwd=folder, env=env, input=stdin, capture_output=True, timeout=timeout, **options
    )
    witness.confirm(done.returncode)
    return Outcome(done.returncode, done.stdout, done.stderr, snapshot(folder))


def lines(output):
    """Ranks print in any order."""
    return sorted(output.splitlines())


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.02 * SLOWNESS)
    return result


def processes_under(folder):
    """Command lines, by pid, of the live processes that work in FOLDER or below it."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "cwd").startswith(f"{folder}"):
                found[int(process.name)] = os.fsdecode((process / "cmdline").read_bytes())
    return found


class Job:
    """A job that runs while the test looks at it. All its processes work under its folder."""

    def __init__(self, kind, folder, *words, vm="", verb="mpirun", **env):
        self.folder = empty(folder)
        command = kind.command(verb, *words, vm=vm)
        env = kind.environment(**{"OSVHPC_RUN_DIR": str(folder), **env})
        self._witness = Witness(command, env)
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            # A shell leaves it ignored for whatever it starts in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in processes_under(self.folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.communicate()

    def await_files(self, *names):
        def there():
            assert self.process.poll() is None, self.process.communicate()
            return all((self.folder / name).exists() for name in names)

        wait_until(there)

    @property
    def private_folder(self):
        (folder,) = self.folder.glob("osvhpc-*/job-*")
        return folder

    @property
    def agent(self):
        return int(self.private_folder.name.removeprefix("job-"))

    def pid_of(self, text):
        (pid,) = [pid for pid, line in processes_under(self.folder).items() if text in line]
        return pid

    def finish(self):
        """Lets ranks that wait go on, and returns the status, stdout and stderr."""
        (self.folder / "go").touch()
        stdout, stderr = self.process.communicate(timeout=PATIENCE)
        self._witness.confirm(self.process.returncode)
        return self.process.returncode, stdout, stderr.decode()

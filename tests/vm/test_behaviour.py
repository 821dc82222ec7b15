"""One suite for every kind of guest: each case must do just what it does on bare metal.

All cases run at once, as the ranks of one guest, so any state that ranks share shows too.
"""

import os
import pty
import signal
import subprocess
import time
from dataclasses import dataclass, field

import pytest

from tests.vm.harness import PATIENCE, Outcome, empty, snapshot, wait_until
from tests.vm.witness import Witness

AWKWARD = ["", "a b", "$HOME;`id`", "'\"", "a,b=c&d%41+", "größe", "\n", os.fsdecode(b"\xff\xfe")]


@dataclass(frozen=True)
class Case:
    words: list
    status: int = 0
    stdin: bytes = b""
    streams: str = "apart"
    send: int = 0
    env: dict = field(default_factory=dict)


def plain(program, *names):
    return {name: Case([program, name, "."]) for name in names}


CASES = {
    "arguments": Case(["process", "arguments", *AWKWARD, "x" * 70000]),
    "getopt": Case(["process", "getopt", "-a", "value", "-b"]),
    "environment": Case(
        ["process", "environment"], env={f"V{n}": v for n, v in enumerate(AWKWARD)}
    ),
    "identity": Case(["process", "identity", str(int(time.time()))]),
    "stdin-pipe": Case(["process", "copy"], stdin=bytes(range(256)) * 200, streams="piped"),
    "stdin-file": Case(["process", "rewind"], stdin=b"abc"),
    "large-output": Case(["process", "copy"], stdin=bytes(range(251)) * 4000),
    "one-output": Case(["process", "interleave"], streams="merged"),
    "terminal": Case(["process", "terminal"], streams="terminal"),
    "descriptor": Case(["process", "descriptor", "7"], streams="extra"),
    "random-again": Case(["process", "random"]),
    "exit-0": Case(["process", "exit", "0"]),
    "exit-7": Case(["process", "exit", "7"], 7),
    "_exit": Case(["process", "_exit"], 3),
    "segv": Case(["process", "segv"], -signal.SIGSEGV),
    "stack-overflow": Case(["process", "overflow"], -signal.SIGSEGV),
    "abort": Case(["process", "abort"], -signal.SIGABRT),
    "divide": Case(["process", "divide"], -signal.SIGFPE),
    "illegal": Case(["process", "illegal"], -signal.SIGILL),
    "broken-pipe": Case(["signals", "broken-pipe"], -signal.SIGPIPE),
    "signal-handled": Case(["signals", "await"], send=signal.SIGUSR1),
    "signal-fatal": Case(["signals", "await"], -signal.SIGTERM, send=signal.SIGTERM),
    "signal-kill": Case(["signals", "await"], -signal.SIGKILL, send=signal.SIGKILL),
    **plain("process", "random", "maths"),
    **plain("files", "names", "errors", "seek", "large", "mmap", "temporary", "unlinked", "locks"),
    **plain("signals", "mask", "interrupt", "busy-thread", "fault"),
    **plain("system", "uptime", "threads", "cancel", "memory", "sockets", "waiting", "dlopen"),
}


class Run:
    def __init__(self, case, command, folder, env):
        self.case, self.folder, self.terminal = case, empty(folder), None
        self.work = empty(folder / "work")
        (folder / "in").write_bytes(case.stdin)
        with (
            (folder / "in").open("rb") as stdin,
            (folder / "out").open("ab") as stdout,
            (folder / "err").open("ab") as stderr,
        ):
            streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
            if case.streams == "piped":
                streams["stdin"] = subprocess.PIPE
            elif case.streams == "merged":
                streams["stderr"] = subprocess.STDOUT
            elif case.streams == "terminal":
                self.terminal = pty.openpty()
                streams["stderr"] = self.terminal[1]
            elif case.streams == "extra":
                command = ["sh", "-c", 'exec "$@" 7>extra', "sh", *command]
            self.process = subprocess.Popen(
                command, cwd=self.work, env=env | case.env, umask=0o027, **streams
            )

    def outcome(self):
        if self.case.send:
            wait_until(lambda: (self.work / "ready").exists() or self.process.poll() is not None)
            self.process.send_signal(self.case.send)
        self.process.communicate(self.case.stdin if self.process.stdin else None, PATIENCE)
        for fd in self.terminal or ():
            os.close(fd)
        streams = [(self.folder / name).read_bytes() for name in ("out", "err")]
        return Outcome(self.process.returncode, *streams, snapshot(self.work))


@pytest.fixture(scope="module")
def outcomes(any_guest, programs, tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")

    def run_all(prefix):
        runs = {}
        try:
            for index, (name, case) in enumerate(CASES.items()):
                env = any_guest.environment(
                    MPI_LOCALNRANKS=str(len(CASES)), MPI_LOCALRANKID=str(index)
                )
                command = [*prefix, str(programs / case.words[0]), *case.words[1:]]
                runs[name] = Run(case, command, root / name, env)
            return {name: each.outcome() for name, each in runs.items()}
        finally:
            for each in runs.values():
                each.process.kill()

    command = any_guest.command("exec", vm=f"share={root}")
    witness = Witness(command, any_guest.environment())
    both = run_all([]), run_all(command)
    assert witness.confirm(0) == len(CASES)
    return both


@pytest.mark.parametrize("name", CASES)
def test_as_on_bare_metal(outcomes, name):
    bare, guest = (each[name] for each in outcomes)
    assert bare.status == CASES[name].status
    assert bare.status or bare.stdout
    assert (guest.status, guest.stderr) == (bare.status, bare.stderr)
    assert guest.stdout.splitlines() == bare.stdout.splitlines()
    assert guest == bare

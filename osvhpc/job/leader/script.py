"""A job's script: on the host with its mpirun lines intercepted, or in the first guest."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time

from osvhpc.core import processes
from osvhpc.core.config.options import Settings
from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.programs import find_program
from osvhpc.guests import choose
from osvhpc.job.leader import interception
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import rank_proxy
from osvhpc.job.state.ledger import Job, Ledger

_GRACE_SECONDS = 3


class Script:
    PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

    def __init__(self, ledger: Ledger, job: Job, chosen: Settings) -> None:
        given = rank_proxy.given_environment()
        self._others = set(processes.descendants(os.getpid()))
        self._failed = True
        if choose.has_own_system(chosen):
            first, _ = next(iter(ledger.roster().values()))
            env = given | {rendezvous.JOB: job.id, rendezvous.IN_GUEST: first}
            words = [sys.executable, "-I", "-S", rendezvous.ENTRY, "script", *job.command]
        else:
            find_program(job.command[0])
            env = interception.environment(ledger, job, chosen, given)
            # As from a shell, a script with no #! line is a shell's.
            words = (
                ["/usr/bin/env", "--", *job.command] if "=" not in job.command[0] else job.command
            )
        self.process = subprocess.Popen(words, env=env, close_fds=False)

    def signal(self, number: int) -> None:
        # A terminal sends Ctrl-C to the script itself.
        with contextlib.suppress(OSError):
            if number == signal.SIGINT and os.tcgetpgrp(0) == os.getpgrp():
                return
        self.process.send_signal(number)

    async def wait(self) -> int:
        """Its status, as a shell gives it."""
        if self.process.returncode is None:
            await self._until_ended()
        self._failed = False
        status = self.process.wait()
        return processes.shell_status(status)

    async def _until_ended(self) -> None:
        loop, ended, fd = (
            asyncio.get_running_loop(),
            asyncio.Event(),
            exit_descriptor(self.process.pid),
        )
        loop.add_reader(fd, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(fd)
            os.close(fd)

    def _processes(self) -> list[int]:
        others = self._others.union(*map(processes.descendants, self._others))
        return [pid for pid in processes.descendants(os.getpid()) if pid not in others]

    async def end(self) -> None:
        """After a fault, ends the script and all that it started."""
        for number in (signal.SIGTERM, signal.SIGKILL) if self._failed else ():
            for pid in self._processes():
                with contextlib.suppress(OSError):
                    os.kill(pid, number)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._processes() and time.monotonic() < deadline:
                await asyncio.sleep(0.05)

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
from osvhpc.core.group_signals import SPREAD_SECONDS, GroupSignals
from osvhpc.core.programs import find_program
from osvhpc.guests import choose
from osvhpc.job.leader import interception
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import rank_proxy
from osvhpc.job.state.ledger import Job, Ledger

_GRACE_SECONDS = 3
_POLL_SECONDS = 0.05


class Script:
    PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

    def __init__(self, ledger: Ledger, job: Job, chosen: Settings) -> None:
        given = rank_proxy.given_environment()
        self._others = set(processes.descendants(os.getpid()))
        self._group_signals = GroupSignals()
        self._forwarding: set[asyncio.Task[None]] = set()
        self._got_sigterm = self._all_got_sigterm = False
        self._failed, self._goes_on = True, chosen.vm.requeue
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
        """Passes on a signal that the leader got, unless its sender has reached the script too."""

        async def forward() -> None:
            await asyncio.sleep(SPREAD_SECONDS)
            if not self._group_signals.has_reached(self.process.pid, number):
                self.process.send_signal(number)
            elif number == signal.SIGTERM:
                self._all_got_sigterm = True

        self._got_sigterm |= number == signal.SIGTERM
        self._forwarding.add(task := asyncio.create_task(forward()))
        task.add_done_callback(self._forwarding.discard)

    async def was_terminated(self) -> bool:
        """For a script that has ended: whether the job has had a SIGTERM."""
        if self.process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            await asyncio.sleep(SPREAD_SECONDS)  # the sender may have yet to reach the leader
        await asyncio.gather(*self._forwarding)
        return self._got_sigterm

    async def terminate_rest(self, seconds: float) -> None:
        """A shell dies of SIGTERM at once, while its mpirun and ranks still handle theirs, or have
        had none. They get SECONDS to end."""
        if not self._all_got_sigterm:
            self._send(signal.SIGTERM)
        await self._wait_for_rest(seconds)
        self._send(signal.SIGKILL)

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
        others.add(self._group_signals.pid)
        return [pid for pid in processes.descendants(os.getpid()) if pid not in others]

    def _send(self, number: int) -> None:
        for pid in self._processes():
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    async def _wait_for_rest(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._processes() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def end(self) -> None:
        """After a fault, ends the script and all that it started."""
        if self._failed and self._goes_on:  # its traps are for the job's real end
            self.process.kill()
        for number in (signal.SIGTERM, signal.SIGKILL) if self._failed else ():
            self._send(number)
            await self._wait_for_rest(_GRACE_SECONDS)
        for task in self._forwarding:
            task.cancel()
        self._group_signals.close()

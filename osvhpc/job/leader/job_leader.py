"""Leads a persistent job: starts its agents, runs the script, and ends all at a fault."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence

from osvhpc.batch import allocation, remote_start
from osvhpc.batch.allocation import Allocation
from osvhpc.core import processes
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import together
from osvhpc.job.leader.script import Script
from osvhpc.job.node import placement
from osvhpc.job.protocol import rendezvous
from osvhpc.job.protocol.leader import Booted, Finish, Finished, LeadJob, Notice
from osvhpc.job.snapshot import periodic
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import Job
from osvhpc.net import connections, messages

_POLL_SECONDS = 0.02
_STARTER_EXIT_SECONDS = 2
_AGENT_EXIT_SECONDS = 5
_TERMINATION_SECONDS = 30
"""For what a script leaves running after SIGTERM. It is the default of Slurm's KillWait."""
_SHUTDOWN_SECONDS = 15
"""For the guests' orderly end, once the job has been told to end."""


def describe(
    given: Allocation, command: Sequence[str], name: str | None, guest: str | None, vm: list[str]
) -> Job:
    return Job(
        id=given.id or ledger.new_id(),
        name=name or os.path.basename(command[0]),
        user=ledger.user(),
        command=list(command),
        cwd=os.getcwd(),
        started=time.time(),
        system=given.system,
        hosts=[(host.name, host.slots) for host in given.hosts],
        guest=guest,
        vm=vm,
        env=placement.kept_environment(os.environ),
        cpus=allocation.cpus(given, os.environ),
    )


class Leader:
    _grace: asyncio.Future[float]
    """Set when the agents are told to finish, to the seconds that their ranks may still take."""

    def __init__(self, given: Allocation, job: Job, notify: Callable[[str], None]) -> None:
        self.allocation, self.notify = given, notify
        self.settings = settings.load(job.guest, job.vm or (), job.cwd)
        placement.working_hosts(job, self.settings)
        self.job, self.ledger = ledger.claim(job)
        if given.system == "openpbs" and not job.cpus:
            notify("qstat does not say how many CPUs the job has, so guests count on one to a rank")
        self.hosts = [host.name for host in given.hosts]
        self.starters: list[subprocess.Popen[bytes]] = []
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        self.agent_connections: dict[str, connections.Connection] = {}
        self.script: Script | None = None
        self._script_status: int | None = None
        self._shown: set[str] = set()

    def _start_agents(self) -> None:
        here = placement.own_name(self.hosts) or ""
        words = [sys.executable, rendezvous.ENTRY, "node", str(self.ledger.folder)]
        others = [host for host in self.hosts if host != here]
        commands = remote_start.commands(self.allocation, others, [*words, here or "-"])
        for command in [*commands, *([[*words, "-"]] if here else [])]:
            self.starters.append(
                subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=self.output,
                    stderr=self.output,
                    preexec_fn=os.setpgrp,  # Ctrl-C is for the script
                )
            )

    async def _find_agents(self) -> dict[str, connections.Address]:
        limit, began = self.settings.boot_timeout, time.monotonic()
        remote = self.starters[:-1] or self.starters
        while missing := set(self.hosts) - (found := self.ledger.agents()).keys():
            waited = time.monotonic() - began
            statuses = [each.poll() for each in self.starters]
            if any(statuses) or None not in [each.poll() for each in remote]:
                limit = min(limit, waited + _STARTER_EXIT_SECONDS)
            if waited > limit:
                self.output.seek(0)
                said = self.output.read().decode(errors="replace").strip()[-500:]
                raise OsvhpcError(
                    f"no agent started on {', '.join(sorted(missing)[:8])}"
                    + (said and f": {said}"),
                    "every node must see your home and this installation of osvhpc",
                )
            await asyncio.sleep(_POLL_SECONDS + waited / 20)
        return found

    def _show(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._shown:
                self._shown.add(notice)
                self.notify(notice)

    async def _await_boot(
        self, host: str, address: connections.Address
    ) -> list[tuple[int, str, int]]:
        self.agent_connections[host] = connection = await messages.call(address, LeadJob())
        connection.break_on_silence()
        booted = await messages.receive(connection, Booted)
        self._show(booted.notices)
        return booted.guests

    async def _await_finished(self, host: str) -> None:
        """After Booted, an agent sends only notices, an error, or the answer to Finish."""
        try:
            while True:
                match await messages.receive(self.agent_connections[host], Notice, Finished):
                    case Notice(text):
                        self.notify(text)
                    case Finished(notices):
                        return self._show(notices)
        except OsvhpcError:
            if any(guest.node == host for guest in self.ledger.guests()):
                raise
            for record in self.ledger.folder.glob(f"agents/{host}.*.json"):
                record.unlink(missing_ok=True)  # or later saves would call it
            self.notify(f"{host} is lost; it had no guests, so the job goes on")

    async def _run_script(self) -> int:
        self.script = Script(self.ledger, self.job, self.settings)
        checkpoints = asyncio.create_task(self._checkpoint_at_intervals())
        try:
            status = await self.script.wait()
        finally:
            checkpoints.cancel()
        if not status:
            periodic.prune(self.ledger)
        self._script_status, grace = status, 0.0
        if await self.script.was_terminated():
            deadline = time.monotonic() + _TERMINATION_SECONDS
            await self.script.terminate_rest(_TERMINATION_SECONDS)
            grace = max(deadline - time.monotonic(), 0)
        self._grace.set_result(grace)
        for connection in self.agent_connections.values():
            with contextlib.suppress(connections.ConnectionLostError):  # reported elsewhere
                await messages.send(connection, Finish(grace))
        return status

    async def _checkpoint_at_intervals(self) -> None:
        if seconds := self.settings.vm.checkpoint:
            await periodic.keep_saving(self.ledger, seconds, self.notify)

    async def _lead(self) -> int:
        self._start_agents()
        agents = await self._find_agents()
        booted = await together(self._await_boot(host, agents[host]) for host in self.hosts)
        self.ledger.write_roster([guest for node in booted for guest in node])
        finishing = map(self._await_finished, self.hosts)
        status, *_ = await together([self._run_script(), *finishing])
        assert isinstance(status, int)
        return status

    async def _clean_up(self) -> None:
        """Agents end their guests when we shut their connections down, and then close them."""
        if self.script:
            await self.script.end()

        async def await_close(connection: connections.Connection) -> None:
            with connection, contextlib.suppress(OSError, OsvhpcError):
                connection.socket.shutdown(1)
                while True:
                    await connection.read(1)

        waits = [
            asyncio.create_task(await_close(connection))
            for connection in self.agent_connections.values()
        ]
        if waits:
            await asyncio.wait(waits, timeout=_AGENT_EXIT_SECONDS)
        for starter in self.starters:
            with contextlib.suppress(subprocess.TimeoutExpired):
                starter.wait(1 if len(self.agent_connections) == len(self.hosts) else 0)
            starter.terminate()
        deadline = time.monotonic() + _STARTER_EXIT_SECONDS
        for starter in self.starters:
            try:
                starter.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:  # srun waits for a node that it cannot reach
                os.killpg(starter.pid, signal.SIGKILL)
        for part in ("disks", "keys"):
            shutil.rmtree(self.ledger.folder / part, ignore_errors=True)

    async def run(self) -> int:
        """The script's exit status."""
        processes.adopt_orphans()
        self._grace = asyncio.Future()
        leading, status = asyncio.create_task(self._lead()), OsvhpcError.status
        giving_up: list[asyncio.Task[None]] = []

        async def give_up(number: int) -> None:
            nonlocal status
            if self.script:
                await asyncio.sleep(await asyncio.shield(self._grace) + _SHUTDOWN_SECONDS)
            status = self._script_status or 128 + number
            leading.cancel()

        def on_signal(number: int) -> None:
            if self.script:
                self.script.signal(number)
            # A script may handle SIGINT or SIGHUP, and then go on to an ordinary end.
            ends_job = number == signal.SIGTERM or not self.script or self._grace.done()
            if ends_job and number in rendezvous.ENDING_SIGNALS:
                giving_up.append(asyncio.create_task(give_up(number)))

        def reap() -> None:
            processes.reap_orphans(
                [*self.starters, *([self.script.process] if self.script else [])]
            )

        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, reap)
        for number in Script.PASSED_ON:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                status = await leading
        except OsvhpcError as error:
            self.ledger.log("leader", "failure", message=error.message)
            raise
        finally:
            for task in giving_up:
                task.cancel()
            await self._clean_up()
            self.ledger.log("leader", "job-end", status=status)
            ledger.trim()
        return status


def run(given: Allocation, job: Job, notify: Callable[[str], None]) -> int:
    return asyncio.run(Leader(given, job, notify).run())

"""`osvhpc debug`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading

import click

from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.job.node import presence
from osvhpc.job.protocol.common import Done
from osvhpc.job.protocol.debug import AttachGdb, ListProcesses, Process, Processes
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import GuestLocation, Ledger
from osvhpc.net import messages

_ANSWER_SECONDS = 30
_BLOCK = 1 << 16
_Found = list[tuple[GuestLocation, Process]]


async def _ask_guest(guest: GuestLocation) -> _Found:
    with await messages.call(guest.agent, ListProcesses(guest.name)) as connection:
        try:
            reply = await asyncio.wait_for(messages.receive(connection, Processes), _ANSWER_SECONDS)
        except asyncio.TimeoutError:
            cure = f"`osvhpc console JOB {guest.name}` may say why"
            raise OsvhpcError(f"{guest.name} does not answer", cure) from None
    return [(guest, process) for process in reply.processes]


async def _ask_guests(guests: list[GuestLocation]) -> _Found:
    return [each for answer in await asyncio.gather(*map(_ask_guest, guests)) for each in answer]


def _find(job_ledger: Ledger, rank: str | None, pid: int | None) -> _Found:
    job = job_ledger.folder.name
    if all(agent.sign is presence.Sign.DEAD for agent in presence.survey([job_ledger])[0]):
        raise OsvhpcError(f"job {job} is not running", "a crash leaves a core under `ulimit -c`")
    if not (found := asyncio.run(_ask_guests(job_ledger.guests()))):
        raise OsvhpcError(f"job {job} has no rank that is running", "try again in a moment")
    ranks = list(dict.fromkeys(process.rank for _, process in found))
    if rank not in (None, *ranks):
        raise UsageError(f"job {job} has no running rank {rank!r}", suggestion(str(rank), ranks))
    found = [each for each in found if rank in (None, each[1].rank) and pid in (None, each[1].pid)]
    if not found:
        raise UsageError(f"there is no process {pid}", f"`osvhpc debug {job}` shows them all")
    return sorted(found, key=lambda each: (len(each[1].rank), each[1].rank))


def _title(process: Process) -> str:
    return f"rank {process.rank}, process {process.pid} ({process.name}) in {process.guest}"


def _gdb_words(job: str, process: Process) -> list[str]:
    if not (gdb := shutil.which("gdb")):
        raise OsvhpcError("gdb was not found", "install it, or load its module")
    server = [sys.executable, "-m", "osvhpc", "debug", "--stdio", "--process", str(process.pid)]
    target = f"target remote | {shlex.join([*server, '--', job, process.rank])}"
    # The guest runs the host's own files, so gdb reads them from here.
    settings = ["-iex", "set sysroot /", "-iex", f"set remotetimeout {4 * _ANSWER_SECONDS}"]
    return [gdb, "-q", *settings, "-ex", target]


def _print_stacks(job: str, process: Process) -> bool:
    """Says whether there were any."""
    quiet = ["-nx", "-batch", "-iex", "set auto-load off", "-iex", "set width 0"]
    words = [*_gdb_words(job, process), *quiet, "-ex", "thread apply all -ascending backtrace"]
    env = {name: value for name, value in os.environ.items() if name != "DEBUGINFOD_URLS"}
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", env=env)
    stacks = [line for line in done.stdout.splitlines() if line.startswith(("Thread ", "#"))]
    click.echo("\n".join([f"== {_title(process)}", *stacks, ""]))
    if not stacks:
        click.echo(done.stderr, err=True, nl=False)
    return bool(stacks)


async def _connect(guest: GuestLocation, process: Process) -> None:
    """Carries gdb's packets between the standard streams and the agent."""
    with await messages.call(guest.agent, AttachGdb(guest.name, process.pid)) as connection:
        await messages.receive(connection, Done)
        with connection.hand_on() as agent:
            agent.setblocking(True)
            threading.Thread(target=_send_input, args=[agent], daemon=True).start()
            await asyncio.to_thread(_print_output, agent)


def _send_input(agent: socket.socket) -> None:
    with contextlib.suppress(OSError):  # if gdb is killed with a reply unread, the read fails
        while data := os.read(0, _BLOCK):
            agent.sendall(data)
    with contextlib.suppress(OSError):
        agent.shutdown(socket.SHUT_WR)


def _print_output(agent: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := agent.recv(_BLOCK):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


@click.command("debug")
@click.argument("job")
@click.argument("rank", required=False)
@click.option("--gdb", "interactive", is_flag=True, help="Attach gdb, and give its prompt.")
@click.option("--ex", "commands", metavar="COMMAND", multiple=True, help="Attach gdb, run this.")
@click.option("--process", "pid", type=int, metavar="PID", help="One of the rank's processes.")
@click.option("--stdio", is_flag=True, help="Be the server for gdb's `target remote |`.")
def command(
    job: str,
    rank: str | None,
    interactive: bool,
    commands: tuple[str, ...],
    pid: int | None,
    stdio: bool,
) -> None:
    """Print the stacks of JOB's ranks, or of one, or attach gdb to it."""
    if stdio and (interactive or commands):
        raise UsageError("--stdio starts no gdb", "leave out --gdb and --ex")
    job_ledger = ledger.find(job)
    job, found = job_ledger.folder.name, _find(job_ledger, rank, pid)
    if not (interactive or commands or stdio):
        printed = [_print_stacks(job, process) for _, process in found]
        sys.exit(not all(printed))
    if found[1:]:
        choices = "".join(f"\n  {_title(process)}" for _, process in found[:20])
        raise UsageError(f"gdb takes one process:{choices}", "give RANK, or --process PID")
    if stdio:
        asyncio.run(_connect(*found[0]))
        return
    words = _gdb_words(job, found[0][1]) + [word for each in commands for word in ("-ex", each)]
    os.execv(words[0], words if interactive else [*words, "-batch"])

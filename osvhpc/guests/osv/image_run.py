"""`osvhpc run`: an image's own boot, with this process's streams, signals and exit status."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from osvhpc.composer.image import boot_script, contents, image_reader
from osvhpc.composer.image.boot_script import Step
from osvhpc.composer.image.image_reader import ImageFile
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import UsageError, suggestion
from osvhpc.guests.osv import image_guest
from osvhpc.guests.plan import GuestPlan, GuestRequest, ReplanError
from osvhpc.guests.running import RunningGuest
from osvhpc.packages.mpm.cmdline import Command
from osvhpc.runtime.abi import wire
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process

_LARGEST_INPUT = 1 << 16
_FORWARDED = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
    *(signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2),
)


@dataclass(frozen=True)
class Invocation:
    words: Sequence[str]
    sets: Sequence[str]
    env: Mapping[str, str]


def _steps(image: ImageFile, invocation: Invocation, chosen: Settings) -> list[Step]:
    made = replace(image.record, env=image.record.env | dict(invocation.env))
    for name in invocation.sets:
        if f"/run/{name}" not in image.tree:
            known = sorted(path[5:] for path in image.tree if path.startswith("/run/"))
            hint = suggestion(name, known) if known else "it has none; give a command"
            raise UsageError(f"{image.path} has no set {name!r}", hint)
    line = contents.boot_line(invocation.sets) or made.boot
    if not invocation.words and not line:
        raise UsageError(f"{image.path} has no boot line", "give a command, or --boot SET")
    steps = image_guest.opening(made, chosen)
    if not invocation.words:
        return [*steps, *boot_script.steps(made, image_guest.boot_commands(image, line, made.env))]
    before = image_guest.boot_commands(image, "", made.env)
    before += image_guest.mounting(boot_script.commands(line, made.env, image.read))
    command = Command(
        (made.provides.get(invocation.words[0], invocation.words[0]), *invocation.words[1:]),
        made.env,
    )
    return [
        *steps,
        *boot_script.steps(made, before),
        *boot_script.steps(made, [command], literal=True),
    ]


async def _relay(connection: socket.socket) -> int:
    reader, writer = await asyncio.open_unix_connection(sock=connection)
    loop = asyncio.get_running_loop()

    def send(kind: int, data: bytes) -> None:
        writer.write(wire.FRAME.pack(kind, len(data)) + data)

    def read_input() -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(0, _LARGEST_INPUT)
        with contextlib.suppress(RuntimeError):  # the run is over
            loop.call_soon_threadsafe(send, wire.FRAME_INPUT, data)

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, send, wire.FRAME_SIGNAL, bytes([number]))
    with contextlib.closing(writer):
        while True:
            kind, size = wire.FRAME.unpack(await reader.readexactly(wire.FRAME.size))
            data = await reader.readexactly(size)
            if kind == wire.FRAME_STATUS:
                return data[0]
            if kind == wire.FRAME_INPUT:
                threading.Thread(target=read_input, daemon=True).start()
            try:
                while data and kind in (wire.FRAME_OUTPUT, wire.FRAME_ERRORS):
                    data = data[os.write(kind, data) :]
            except BrokenPipeError:
                return 128 + signal.SIGPIPE


async def _no_network(_: Machine) -> None:
    """This guest is on no job's network."""


async def _run(request: GuestRequest, plan: GuestPlan, steps: list[Step]) -> int:
    process = Process(plan.machine, request.folder, own_session=True)
    guest = RunningGuest(request, plan, process, _no_network)
    try:
        await guest.boot()
        port, connection = await guest.open_connection()
        start = guest.client.json("POST", "/image/run", body=[("port", port), *steps])
        await guest.during("start", start, guest.limit)
        return await guest.during("run", _relay(connection))
    finally:
        await guest.close()


def _plan_and_run(request: GuestRequest, path: Path, invocation: Invocation) -> int:
    with image_reader.opened(path) as image:
        steps = _steps(image, invocation, request.settings)
        plan = image_guest.plan(request, image, networked=True)
    return asyncio.run(_run(request, plan, steps))


def run(request: GuestRequest, path: Path, invocation: Invocation) -> int:
    try:
        return _plan_and_run(request, path, invocation)
    except ReplanError:  # raised while the guest boots, so no program has run yet
        return _plan_and_run(request, path, invocation)

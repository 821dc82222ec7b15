"""Joins a node's switch to its job: the settings, the ledger, and the other nodes' agents."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path

from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.tasks import in_thread
from osvhpc.guests import toolchain
from osvhpc.job.node.context import Context
from osvhpc.net import switch
from osvhpc.net.connections import Connection

_GIVEN_TO_A_GUEST = re.compile(r"/.*|([0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.IGNORECASE)
_WITH_VERBS = ("-DWITH_VERBS", "-Wl,--no-as-needed", "-libverbs")
_VERBS_DEVICES = Path("/sys/class/infiniband")


def verbs_adapter(settings: Settings) -> str:
    """The adapter that `vrdma` has a node's guests share. There is none if the site gives each
    guest a vhost-user socket or a PCI device."""
    first = next(iter(settings.site.vrdma_devices), switch.ANY_ADAPTER)
    return first if settings.vm.vrdma and not _GIVEN_TO_A_GUEST.fullmatch(first) else ""


def require_verbs(context: Context) -> None:
    if not any(_VERBS_DEVICES.glob("*")):
        raise UsageError(
            f"vrdma needs an InfiniBand or RoCE adapter, and {context.name} has none",
            "ask for nodes that have one, or leave vrdma out",
        )


def build_switch(*, verbs: bool) -> Path:
    try:
        return toolchain.build("switch", _WITH_VERBS if verbs else ())
    except OsvhpcError as error:
        if verbs and "verbs" in error.message:
            raise OsvhpcError(
                "vrdma needs the headers and library of rdma-core",
                "install libibverbs-dev (RHEL: rdma-core-devel), or leave vrdma out",
            ) from None
        raise


async def _call_node(context: Context, node: str) -> socket.socket:
    from osvhpc.job.protocol.common import Done  # a job on one node never needs these
    from osvhpc.job.protocol.node import CarryFrames
    from osvhpc.net import messages

    agent = next((each.agent for each in context.ledger.guests() if each.node == node), None)
    if not agent:
        raise OsvhpcError(f"{node} has no guest any more")
    with await messages.call(agent, CarryFrames(context.name)) as connection:
        await messages.receive(connection, Done)
        connection.break_on_silence()
        await asyncio.get_running_loop().sock_sendall(connection.socket, b"\0")
        return connection.socket.dup()


async def answer_node(own: switch.Switch, connection: Connection, node: str) -> None:
    """Frames go on the bare socket, as an MPI library's messages would. The caller's one byte says
    that it has stopped reading through TLS, which would swallow the first of them."""
    from osvhpc.job.protocol.common import Done
    from osvhpc.net import messages

    await own.start()
    await messages.send(connection, Done())
    connection.break_on_silence()
    try:
        await asyncio.get_running_loop().sock_recv(connection.socket, 1)
    except OSError:
        return
    await own.add_trunk(node, connection.socket.dup())


def switch_for(context: Context, io_cpus: Callable[[], tuple[int, ...]]) -> switch.Switch:
    """IO_CPUS gives the cores that `iocm` has set aside on this node."""
    adapter = verbs_adapter(context.settings)

    async def prepare() -> switch.Options:
        program = await in_thread(partial(build_switch, verbs=bool(adapter)))
        least = min(context.settings.vm.iocm_min_cores, len(cpus := io_cpus()))
        return switch.Options(program, adapter, cpus, least)

    def locate(number: int) -> str | None:
        """An adapter also carries the frames between this node's guests, on a trunk to itself."""
        found = context.ledger.locate(number)
        return found.node if found and (adapter or found.node != context.name) else None

    return switch.Switch(prepare, locate, partial(_call_node, context))

"""Whether a job's agents live. A node that crashes leaves their records behind."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import json
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core import records
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.node.sampling import HEARTBEAT_SECONDS
from osvhpc.job.protocol.common import Done
from osvhpc.job.protocol.node import TakeSample
from osvhpc.job.state.ledger import Ledger
from osvhpc.net import connections, messages

_ANSWER_SECONDS = 3
_MISSED_BEATS = 3
_AT_ONCE = 256


class Sign(enum.Enum):
    ALIVE = enum.auto()
    SILENT = enum.auto()
    """Its node may be down or cut off, or it may be stopped."""
    DEAD = enum.auto()


class Agent(NamedTuple):
    node: str
    record: Path
    sign: Sign

    @property
    def pid(self) -> int:
        return _pid(self.record)


def _pid(record: Path) -> int:
    return int(record.stem.rpartition(".")[2])


async def _call(record: Path, address: connections.Address, sample: bool) -> Sign | None:
    """None if the call shows nothing either way."""
    is_here = connections.same_host(address.host, socket.gethostname())
    if not is_here and not address.port:
        return None
    try:
        connection = await asyncio.wait_for(connections.connect(address), _ANSWER_SECONDS)
    except (ConnectionRefusedError, connections.ConnectionLostError):
        return Sign.DEAD  # nothing listens there, or another program does
    except FileNotFoundError:  # a batch system may give the job a /tmp of its own
        return None if os.path.exists(f"/proc/{_pid(record)}") else Sign.DEAD
    except (OSError, asyncio.TimeoutError):
        return None
    with connection, contextlib.suppress(OsvhpcError, asyncio.TimeoutError):
        if sample:
            await asyncio.wait_for(messages.ask(connection, TakeSample(), Done), _ANSWER_SECONDS)
    return Sign.ALIVE


async def _probe(record: Path, limit: asyncio.Semaphore, sample: bool) -> Agent | None:
    try:
        with record.open("rb") as file:  # opening makes NFS fetch the time anew
            node, address = records.convert(json.load(file), tuple[str, connections.Address])
            quiet = time.time() - os.fstat(file.fileno()).st_mtime
        _pid(record)
    except (OSError, ValueError):
        return None
    async with limit:
        sign = await _call(record, address, sample)
    beats = quiet < (_MISSED_BEATS + 0.5) * HEARTBEAT_SECONDS
    return Agent(node, record, sign or (Sign.ALIVE if beats else Sign.SILENT))


def survey(ledgers: Sequence[Ledger], *, sample: bool = False) -> list[list[Agent]]:
    """The agents of each job. With SAMPLE, those that can be called take a sample first."""

    async def of_job(ledger: Ledger, limit: asyncio.Semaphore) -> list[Agent]:
        paths = sorted(ledger.folder.glob("agents/[!.]*"))
        found = await asyncio.gather(*(_probe(record, limit, sample) for record in paths))
        return list(filter(None, found))

    async def of_all() -> list[list[Agent]]:
        limit = asyncio.Semaphore(_AT_ONCE)
        return await asyncio.gather(*(of_job(ledger, limit) for ledger in ledgers))

    return asyncio.run(of_all())

"""A site's health check marks a node as failing with a file. Its guests then move by themselves."""

from __future__ import annotations

import asyncio
import os

from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.node.node import Node
from osvhpc.job.snapshot import coordinator

MARK = "failing"
_POLL_SECONDS = 2
_RETRY_SECONDS = 60


def is_failing(chosen: Settings) -> bool:
    return os.path.exists(os.path.join(chosen.site.hook_folder, MARK))


async def watch(node: Node) -> None:
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if node.slots and is_failing(node.settings):
            try:
                await coordinator.migrate(node.context.ledger, node.name, None)
            except OsvhpcError as error:
                node.context.log("evacuation-failed", message=error.message)
                await asyncio.sleep(_RETRY_SECONDS)

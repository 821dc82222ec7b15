"""Starts a node's agent from a prologue, before the job's script has a leader."""

from __future__ import annotations

import logging
import os

from osvhpc.core import processes
from osvhpc.core.config import settings
from osvhpc.core.errors import UsageError
from osvhpc.guests import choose
from osvhpc.job.agent import persistent
from osvhpc.job.node import placement
from osvhpc.job.protocol import rendezvous
from osvhpc.job.state.ledger import Job, Ledger


def start(job: Job) -> None:
    """An image's guests need the script's folder and variables, so they wait for the script."""
    name = placement.own_name([host for host, _ in job.hosts or ()])
    if not name:
        raise UsageError("this node is not among --nodes", "list all the job's nodes")
    placed = placement.Placement(name, job, Ledger.of(job.id))
    if placed.settings.qemu != settings.of_site().qemu:
        raise UsageError(
            "the user has chosen a QEMU, which must not run outside the job",
            "to boot in the prologue, leave `qemu` to the site",
        )
    running, _ = rendezvous.connect(rendezvous.job_key(job.id), stay=False)
    if running or choose.has_own_system(placed.settings):
        return
    placed.ledger.create()
    if os.fork():
        return
    try:
        processes.detach()
        logging.disable()
        persistent.serve(placed)
    finally:
        os._exit(0)

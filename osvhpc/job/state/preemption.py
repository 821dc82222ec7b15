"""Tells a job's proxies what a SIGTERM from Slurm means.

Slurm sends one to a job's steps when it starts a preempted job's grace time, and to all its
processes when it ends the job. Only the job's first process asks Slurm which it is. A proxy that
gets the signal from root waits up to 10 s for that answer: see runtime/proxy/signals.c.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

from osvhpc.job.state.ledger import Ledger

PREEMPTED, ENDING = "preempted", "ending"
"""The files that answer. With only the first, the ranks do not get the signal."""


def _folder(ledger: Ledger) -> Path:
    return ledger.folder / "preemption"


def expect(ledger: Ledger) -> None:
    """Call it before the job's agents start."""
    _folder(ledger).mkdir(0o700, exist_ok=True)


def folder_of(ledger: Ledger) -> Path | None:
    """None for a job that takes no notice of a preemption."""
    return _folder(ledger) if _folder(ledger).is_dir() else None


def answer(ledger: Ledger, name: str) -> None:
    with contextlib.suppress(OSError):
        (_folder(ledger) / name).touch()

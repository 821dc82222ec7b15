"""Appends to a job's event log. It imports little, since every `osvhpc mpirun` loads it."""

from __future__ import annotations

import contextlib
import json
import os
import time


def append(ledger_folder: str | os.PathLike[str], node: str, event: str, **facts: object) -> None:
    """Each node has its own file, since appending is not atomic on NFS."""
    line = json.dumps({"time": time.time(), "event": event, "node": node, **facts})
    path = os.path.join(ledger_folder, "events", f"{node}.jsonl")
    with contextlib.suppress(OSError), open(path, "a") as file:  # a full disk must not end the job
        file.write(line + "\n")

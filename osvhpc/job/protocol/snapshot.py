"""Between a coordinator and all of a job's agents, which take each step together.

Saving: SaveGuests, Checked, StopGuests, Done, Proceed, Written, Proceed, Done.
Resuming: ResumeGuests, Loaded, Proceed, Done.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from osvhpc.core.errors import OsvhpcError
from osvhpc.net.messages import Message

Phase = Literal["suspend", "checkpoint", "stop", "move"]
"""What follows the save: the guests' QEMUs end; they run on; the job ends; or its launch does."""
RESTORED = "restore=JOB"
NO_RANKS = "no ranks are running"
SavedGuest = dict[str, Any]
"""A guest's entry in save.json."""


class NotYetError(OsvhpcError):
    """The job cannot be saved at this moment, and soon can. Other nodes know it by its hint."""

    HINT = "the job runs on; try again"

    def __init__(self, reason: str) -> None:
        super().__init__(reason, self.HINT)


class StoppedError(OsvhpcError):
    """The job has been saved, and ends for that reason."""

    status = 75  # EX_TEMPFAIL


class SaveGuests(Message):
    phase: Phase
    folder: Path
    earlier: Path | None = None
    """The folder of the last save, whose unchanged pages need not be written again."""


class Checked(Message):
    not_restartable: str | None
    """Why no later job could go on from this node's guests."""
    guests: int = 0
    ranks: int = 0
    world_size: int = 0
    """How many of a launch's ranks it would save, and how many that launch has on all nodes."""
    command: str = ""
    """What would restore the launch, with RESTORED for the job's id."""


class StopGuests(Message):
    disks: bool
    """Whether their disks are to be saved too."""


class Written(Message):
    guests: list[SavedGuest]


class ResumeGuests(Message):
    """Loads the guests that are suspended, and leaves them stopped until Proceed."""


class Loaded(Message):
    guests: int

"""Between a coordinator and all of a job's agents, which take each step together.

Saving: SaveGuests, Checked, StopGuests, Done, Proceed, Written, Proceed, Done.
Resuming: ResumeGuests, Loaded, Proceed, Done.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from osvhpc.net.messages import Message

Phase = Literal["suspend", "checkpoint"]
"""The first ends the guests' QEMUs, and the second lets them run on."""
SavedGuest = dict[str, Any]
"""A guest's entry in save.json."""


class SaveGuests(Message):
    phase: Phase
    folder: Path
    earlier: Path | None = None
    """The folder of the last save, whose unchanged pages need not be written again."""


class Checked(Message):
    not_restartable: str | None
    """Why no later job could go on from this node's guests."""


class StopGuests(Message):
    disks: bool
    """Whether their disks are to be saved too."""


class Written(Message):
    guests: list[SavedGuest]


class ResumeGuests(Message):
    """Loads the guests that are suspended, and leaves them stopped until Proceed."""


class Loaded(Message):
    guests: int

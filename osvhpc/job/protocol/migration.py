"""Moving a guest.

The coordinator sends SendGuest to the source, and gets Moved. Meanwhile the source opens a
connection to the target with HoldConnection for the state and for each rank, and then one with
ReceiveGuest. On that follow Done (ready for the state), StateLoaded, Proceed, and Done (running).

A guest whose ranks are saved, or that has none and cannot be copied, ends instead, and only its
slot moves: SendSlot to the source, which sends ReceiveSlot to the target. Done answers both.
"""

from __future__ import annotations

from typing import Any

from osvhpc.guests.plan import Place
from osvhpc.net.connections import Address
from osvhpc.net.messages import Message


class SendGuest(Message):
    guest: str
    to: Address
    alone: bool
    """The target must have no guests but those from this node."""


class Moved(Message):
    pause: float
    """Seconds for which the guest stood still."""
    has_ranks: bool = False
    """Their proxies have stayed behind."""


class HoldConnection(Message):
    """Keeps this connection for the ReceiveGuest of the same move. Answered by Done."""

    move: str
    port: int | None
    """The guest's serial port that it serves, or None if it is to carry the guest's state."""


class ReceiveGuest(Message):
    move: str
    number: int
    place: Place
    slots: int
    origin: str
    alone: bool
    setting: str
    """A value of the `guest` setting that gives this kind of guest."""
    description: dict[str, Any]
    """A guests.transfer.Description."""


class StateLoaded(Message):
    """The target has all of the guest, and waits for Proceed."""


class ForgetGuest(Message):
    """The guest has moved, so the switch must look it up again. Answered by Done."""

    number: int


class SendSlot(Message):
    guest: str
    to: Address
    alone: bool
    trial: bool
    """Only finds out whether both nodes would agree."""


class ReceiveSlot(Message):
    number: int
    place: Place
    slots: int
    origin: str
    alone: bool
    trial: bool
    machine: dict[str, Any]
    """What the slot gives a guest of any kind."""
    identity: dict[str, str] | None
    """That of the QEMU whose state it is to take, if there is one."""


class MoveLaunch(Message):
    """To the job's first agent. Answered by Relaunched."""

    guests: list[str]
    targets: list[str]
    """The first that is willing takes them."""
    alone: bool


class Relaunched(Message):
    target: str | None
    """None if there is no launch that can be saved and started again. Nothing has changed then."""
    pause: float
    obstacle: str = ""
    """Why there is none."""

"""Single requests to one agent. plm_osvrest.launch_agent has those that start a daemon."""

from __future__ import annotations

from osvhpc.net.messages import Message


class CarryFrames(Message):
    """Answered by Done. The connection then becomes a trunk between the two nodes' switches."""

    node: str
    """The caller's."""


class TakeSample(Message):
    """Answered by Done, once the sample is in the job's folder."""


class ReadConsole(Message):
    """Answered by any number of ConsoleOutput, and then ConsoleEnd."""

    guest: str
    follow: bool


class ConsoleOutput(Message):
    text: str


class ConsoleEnd(Message):
    moved: bool
    """The guest goes on at another node."""

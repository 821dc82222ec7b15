"""What `osvhpc debug` asks of an agent."""

from __future__ import annotations

from typing import NamedTuple

from osvhpc.net.messages import Message


class Process(NamedTuple):
    guest: str
    rank: str
    pid: int
    """As the process itself knows it."""
    name: str


class ListProcesses(Message):
    """Answered by Processes."""

    guest: str


class Processes(Message):
    processes: list[Process]


class AttachGdb(Message):
    """Answered by Done. From then on the connection carries gdb's remote protocol."""

    guest: str
    process: int

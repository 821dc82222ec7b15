"""Between a job's leader and each of its agents: LeadJob, Booted, Finish, Finished."""

from __future__ import annotations

from osvhpc.net.messages import Message


class LeadJob(Message):
    """The agent lasts as long as this connection."""


class Booted(Message):
    guests: list[tuple[int, str, int]]
    """The number and name of each, and how many ranks it is sized for."""
    notices: list[str]


class Notice(Message):
    """Any number may come between Booted and Finished, for the job's stderr."""

    text: str


class Finish(Message):
    """The script has ended, so the guests are to be shut down in order."""

    grace: float = 0
    """The seconds that ranks which are still running get first, to finish handling SIGTERM."""


class Finished(Message):
    notices: list[str]

"""The states of a guest slot, and the changes between them.

A slot is at rest, or one request is at work on it. A request enters its working state from a state
of rest, and leaves the slot at rest again however it ends.

    IDLE, RUNNING --> STARTING --> RUNNING, IDLE
    IDLE, RUNNING --> SAVING   --> as before, or SUSPENDED
    SUSPENDED     --> RESUMING --> as before, or RUNNING
    IDLE, RUNNING --> MOVING   --> as before, or GONE
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator


class State(enum.Enum):
    IDLE = enum.auto()
    """It has no guest."""
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    """Its guest is in a save, and has no QEMU."""
    GONE = enum.auto()
    """Its guest has moved to another node."""
    STARTING = enum.auto()
    """A guest boots, is replaced, or takes in ranks."""
    SAVING = enum.auto()
    RESUMING = enum.auto()
    MOVING = enum.auto()


_AWAKE = {State.IDLE, State.RUNNING}
_BEGINS_IN = {
    State.STARTING: _AWAKE,
    State.SAVING: _AWAKE,
    State.RESUMING: {State.SUSPENDED},
    State.MOVING: _AWAKE,
}
_ENDS_IN = {
    State.STARTING: _AWAKE,
    State.SAVING: {State.SUSPENDED},
    State.RESUMING: {State.RUNNING},
    State.MOVING: {State.GONE},
}
"""Besides the state that the work began in."""


class RefusedError(Exception):
    """The work cannot begin in STATE, and waiting would not help."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.state = state


class SlotLifecycle:
    def __init__(self) -> None:
        self._state = self._outcome = State.IDLE
        self._changed = asyncio.Event()

    @property
    def state(self) -> State:
        return self._state

    def _enter(self, state: State) -> None:
        self._state = state
        self._changed.set()
        self._changed = asyncio.Event()

    def _may_wait(self, work: State) -> bool:
        """Ranks wait for a suspended job to go on. A resume waits only for another resume."""
        if work is State.RESUMING:
            return self._state is State.RESUMING
        return self._state in _BEGINS_IN or (work, self._state) == (State.STARTING, State.SUSPENDED)

    @contextlib.asynccontextmanager
    async def working(self, work: State) -> AsyncIterator[None]:
        """Waits until WORK can begin. Afterwards the slot is as before, unless end_in is called."""
        while self._state not in _BEGINS_IN[work]:
            if not self._may_wait(work):
                raise RefusedError(self._state)
            await self._changed.wait()
        self._outcome = self._state
        self._enter(work)
        try:
            yield
        finally:
            self._enter(self._outcome)

    def end_in(self, outcome: State) -> None:
        """Names the state of rest that the present work leads to."""
        if outcome not in _ENDS_IN.get(self._state, ()):
            raise RuntimeError(f"a slot cannot go from {self._state.name} to {outcome.name}")
        self._outcome = outcome

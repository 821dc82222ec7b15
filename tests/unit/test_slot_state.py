"""The state machine of a guest slot."""

import asyncio

import pytest

from osvhpc.job.node.slot_state import RefusedError, SlotLifecycle, State

WAYS = {
    State.IDLE: [],
    State.RUNNING: [(State.STARTING, State.RUNNING)],
    State.SUSPENDED: [(State.STARTING, State.RUNNING), (State.SAVING, State.SUSPENDED)],
    State.GONE: [(State.STARTING, State.RUNNING), (State.MOVING, State.GONE)],
}


async def work(slot, kind, outcome=None):
    async with slot.working(kind):
        assert slot.state is kind
        if outcome:
            slot.end_in(outcome)


async def at_rest_in(state):
    slot = SlotLifecycle()
    for step in WAYS[state]:
        await work(slot, *step)
    assert slot.state is state
    return slot


async def attempt(slot, kind):
    task = asyncio.create_task(work(slot, kind))
    await asyncio.sleep(0)
    if not task.done():
        return "waits"
    return "refused" if isinstance(task.exception(), RefusedError) else task.result() or "done"


@pytest.mark.parametrize(
    ("state", "starting", "saving", "resuming", "moving"),
    [
        (State.IDLE, "done", "done", "refused", "done"),
        (State.RUNNING, "done", "done", "refused", "done"),
        (State.SUSPENDED, "waits", "refused", "done", "refused"),
        (State.GONE, "refused", "refused", "refused", "refused"),
    ],
)
def test_what_each_state_of_rest_allows(state, starting, saving, resuming, moving):
    async def run():
        kinds = (State.STARTING, State.SAVING, State.RESUMING, State.MOVING)
        return [await attempt(await at_rest_in(state), kind) for kind in kinds]

    assert asyncio.run(run()) == [starting, saving, resuming, moving]


def test_work_that_fails_or_is_cancelled_leaves_the_slot_as_it_was():
    async def run():
        slot = await at_rest_in(State.SUSPENDED)
        with pytest.raises(RuntimeError, match="from RESUMING to GONE"):
            await work(slot, State.RESUMING, State.GONE)
        assert slot.state is State.SUSPENDED

        async def hang():
            async with slot.working(State.RESUMING):
                await asyncio.Future()

        first = asyncio.create_task(hang())
        second = asyncio.create_task(work(slot, State.RESUMING, State.RUNNING))
        await asyncio.sleep(0)
        assert not second.done()
        first.cancel()
        await second
        assert slot.state is State.RUNNING

    asyncio.run(run())


def test_requests_that_waited_for_a_suspension():
    async def run():
        slot = await at_rest_in(State.RUNNING)
        async with slot.working(State.SAVING):
            ranks, save = (
                asyncio.create_task(work(slot, kind)) for kind in (State.STARTING, State.SAVING)
            )
            await asyncio.sleep(0)
            slot.end_in(State.SUSPENDED)
        with pytest.raises(RefusedError):
            await save
        assert not ranks.done()
        await work(slot, State.RESUMING, State.RUNNING)
        await ranks

    asyncio.run(run())

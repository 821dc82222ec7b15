"""Gives ranks running guests that suit them. All the guests of a launch are ready before its first
rank starts, so that until then the launch can fall back to another kind of guest."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.core.tasks import in_thread, together
from osvhpc.guests import abilities, choose, layout
from osvhpc.guests.plan import GuestPlan, GuestRequest, ReplanError
from osvhpc.job.node.node import Node
from osvhpc.job.node.provision import Provision
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.node.slot_state import State

Notify = Callable[[str], None]
_NO_SHARING = "this node needs several guests, and the site lets them share no memory"


class Assignment(NamedTuple):
    slot: GuestSlot
    provision: Provision
    request: GuestRequest
    plan: GuestPlan


async def assign(
    node: Node,
    slot: GuestSlot,
    provision: Provision,
    ranks: Sequence[RankRequest],
    setting: str | None,
    notify: Notify,
    *,
    idle: bool,
    split: bool = False,
) -> Assignment:
    """Plans a guest for RANKS. SETTING, if given, replaces the job's `guest` setting."""
    shape = provision.shape
    neighbours = () if provision is node.whole else (each for each in node.slots if each != slot)
    crowded = any(not set(shape.cpus).isdisjoint(each.provision.shape.cpus) for each in neighbours)
    request = GuestRequest(
        tuple(ranks),
        node.settings._replace(guest=setting or node.settings.guest),
        layout.plan(
            [rank.cpus for rank in ranks],
            shape.vcpus,
            shape.cpus,
            crowded=crowded,
            pinned=shape.pinned,
        ),
        provision.machine,
        provision.place,
        slot.folder,
        notify,
        split=split,
        idle=idle,
    )
    with slot.phase("compose"):
        plan = await in_thread(partial(choose.prepare, request))
    return Assignment(slot, provision, request, plan)


class Booter:
    """For the ranks in RANKS_BY_SLOT, or if IDLE for the job's script.

    NOTIFY takes notices that every node of the job would give alike, and WARN this node's own."""

    def __init__(
        self,
        node: Node,
        ranks_by_slot: Mapping[GuestSlot, Sequence[RankRequest]],
        setting: str | None,
        notify: Notify,
        warn: Notify,
        *,
        idle: bool = False,
    ) -> None:
        self._node, self._ranks_by_slot, self._setting, self._idle = (
            node,
            ranks_by_slot,
            setting,
            idle,
        )
        self._show, self._warn = notify, warn
        self._shown: set[str] = set()
        self._slots = node.slots if node.whole else tuple(ranks_by_slot)
        self._booted: list[GuestSlot] = []

    def _notify(self, text: str) -> None:
        """Every guest's planner gives the same notices, so each is shown once."""
        if len(self._ranks_by_slot) == 1 or text not in self._shown:
            self._shown.add(text)
            self._show(text)

    async def _plan_each(self, setting: str | None) -> list[Assignment]:
        split = len(self._ranks_by_slot) > 1 and not self._idle
        plan = partial(assign, self._node, idle=self._idle, split=split)
        return await together(
            plan(slot, slot.provision, ranks, setting, self._notify)
            for slot, ranks in self._ranks_by_slot.items()
        )

    async def _plan_general(self) -> list[Assignment]:
        node = self._node
        if not (whole := node.whole):
            return await self._plan_each(abilities.GENERAL)
        ranks = [rank for block in self._ranks_by_slot.values() for rank in block]
        ranks, vcpus = ranks[:1] if self._idle else ranks, whole.shape.vcpus
        if min(len(ranks), len(whole.shape.cpus)) > vcpus and not node.settings.vm.vcpus:
            self._notify(
                f"{len(ranks)} ranks share the {vcpus} vCPUs that a guest can have here; "
                f"vms_per_node={len(node.slots)} would use more cores, with TCP between guests"
            )
        first, general = node.slots[0], abilities.GENERAL
        return [await assign(node, first, whole, ranks, general, self._notify, idle=self._idle)]

    async def _fall_back(self, plan: GuestPlan, reason: str) -> list[Assignment]:
        assert plan.fallback
        await in_thread(partial(plan.fallback, reason))  # tells the user
        return await self._plan_general()

    def _must_be_general(self, found: list[Assignment]) -> bool:
        special = [each for each in found if not each.plan.serves_all]
        if self._node.whole and len(special) < len(found):
            return True
        if not special:
            return False
        # Ranks that expect shared memory would wait for ever for those that have none.
        mixed = len(special) < len(found) and found[0].provision.machine.shared_memory
        tried = self._node.boot_failed and all(each.plan.fallback for each in special)
        # A busy general guest can take these ranks too, so there is no need to wait for its end.
        busy = any(s.has_ranks and s.guest and s.guest.plan.serves_all for s in self._slots)
        return bool(mixed or tried or busy)

    async def _plan(self) -> list[Assignment]:
        found = await self._plan_each(self._setting)
        if self._must_be_general(found):
            return await self._plan_general()
        if self._node.whole and not found[0].provision.machine.shared_memory:
            if found[0].plan.fallback:
                return await self._fall_back(found[0].plan, _NO_SHARING)
            if len(found) > 1:
                self._notify(f"ranks talk by TCP: {_NO_SHARING}")
        return found

    async def _empty(self, slot: GuestSlot) -> None:
        if slot.guest and slot.has_ranks:
            self._notify(f"waiting for the ranks in the {slot.guest.plan.title} guest to end")
            await slot.until_vacant()
        await slot.vacate(orderly=True)

    async def _ready(self, assignment: Assignment) -> None:
        slot, provision, request, plan = assignment
        if slot.guest and abilities.can_run(slot.guest.plan, plan):
            await slot.guest.admit(plan)
            return
        await self._empty(slot)
        if plan.machine.lan and plan.machine.lan.kind == "switch":
            await self._node.switch.start()  # another kind of guest would not cure its failure
        self._booted.append(slot)
        await slot.boot(request, plan, provision.shape)

    async def _ready_all(self, found: list[Assignment]) -> None:
        self._booted.clear()
        # The guest of the whole node, and those of its parts, want the same cores and memory.
        first, *others = self._slots
        if self._node.whole and found[0].provision is self._node.whole:
            for slot in others:
                await self._empty(slot)
                slot.publish("idle")
        elif self._node.whole and first.guest and first.guest.plan.serves_all:
            await self._empty(first)
        await together(map(self._ready, found))

    async def _boot(self) -> list[Assignment]:
        found, may_replan = await self._plan(), True
        while True:
            try:
                await self._ready_all(found)
                return found
            except OsvhpcError as error:
                replans = may_replan and isinstance(error, ReplanError)
                failed = [e.plan for e in found if e.slot in self._booted and not e.slot.guest]
                fallible = next((plan for plan in failed if plan.fallback), None)
                if not (replans or fallible):
                    raise
                reason = "; ".join(filter(None, (error.message, error.hint)))
            for slot in self._booted:  # they came from the plan that is given up
                await slot.vacate(orderly=False)
            self._show = self._warn
            if fallible and not replans:
                self._node.note_boot_failure(reason)
                found = await self._fall_back(fallible, reason)
            else:
                found, may_replan = await self._plan(), False

    @contextlib.asynccontextmanager
    async def ready(self) -> AsyncIterator[list[Assignment]]:
        """The guests, in the order of RANKS_BY_SLOT. Their slots stay STARTING in the block."""
        async with contextlib.AsyncExitStack() as stack:
            for slot in self._slots:  # in the node's order, as every request takes them
                await stack.enter_async_context(slot.working(State.STARTING))
            yield await self._boot()

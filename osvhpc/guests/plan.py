"""What every kind of guest is asked for, and what it answers with."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests.layout import Binding, Layout
from osvhpc.guests.view import View
from osvhpc.vm.spec import MachineSpec

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine
    from plm_osvrest.client import RestClient

Field = tuple[str, str | int]


class Place(msgspec.Struct, frozen=True):
    """A guest's place in its job."""

    name: str
    number: int = 0
    """On the job's network; zero without one."""
    hostname: str = ""
    """What its ranks call their node, if not by the host's name."""
    first: bool = True
    persistent: bool = False
    """It serves one mpirun after another."""
    guests: tuple[tuple[str, int, int], ...] = ()
    """The name, number and slots of each of the job's guests, where those are planned."""
    common: Path | None = None
    """A folder that all the job's nodes see."""
    disks: Path | None = None
    """The folder for its disks, if those must be files so that it can be saved or moved."""


class GuestRequest(msgspec.Struct, frozen=True):
    ranks: tuple[RankRequest, ...]
    settings: Settings
    layout: Layout
    machine: MachineSpec
    """The hardware that a guest of any kind gets. Each kind's planner adds to it."""
    place: Place
    folder: Path
    """Private to the guest, and removed with its job."""
    notify: Callable[[str], None]
    """Shows a line on the job's stderr."""
    split: bool = False
    """The launcher thinks that these ranks share one node with ranks that are in other guests."""
    idle: bool = False
    """No rank has come yet. RANKS describes the job's script."""
    view: View = msgspec.field(default_factory=View)


class ReplanError(OsvhpcError):
    """A guest's set-up has learnt something about the host that a new plan will allow for."""


async def set_date(client: RestClient) -> None:
    await client.json("POST", "/os/date", [("nanoseconds", time.time_ns())])


class GuestLifecycle:
    """What a kind of guest does around its ranks. By default, nothing."""

    has_file_proxy = False
    """A process on this node holds the guest's open files and locks, so the guest cannot move."""

    async def hopeless(self, console: Path) -> str:
        """Returns, with the reason, if the console shows that the runtime will never answer."""
        import asyncio  # slow to import, and composing an image needs none of it

        return await asyncio.Future[str]()

    async def set_up(self, client: RestClient, machine: Machine) -> None:
        """Runs once the runtime answers, within the time that a boot may take."""

    async def begin(self, client: RestClient) -> None:
        """Runs next, before any rank starts, for as long as it takes."""

    async def admit(self, client: RestClient, machine: Machine, plan: GuestPlan) -> None:
        """Runs before PLAN's ranks start, in a guest that may have booted for another plan."""

    async def pausing(self, client: RestClient) -> None:
        """Runs before the guest's state is taken out of its QEMU."""

    async def hold(self, client: RestClient) -> bool:
        """Brings ranks to a point where new rank proxies could take over. Says if it did."""
        return False

    async def resumed(self, client: RestClient) -> None:
        """Runs when the guest goes on after a pause."""
        await set_date(client)

    async def finish(self, client: RestClient) -> None:
        """Runs after the last rank."""

    async def rescue(self, client: RestClient) -> None:
        """Runs, for a few seconds at most, when the job is cut short."""


class GuestPlan(msgspec.Struct, frozen=True):
    title: str
    """For messages: "OSv v0.57.0"."""
    machine: MachineSpec
    ranks: tuple[tuple[Field, ...], ...]
    """For each rank, the body of its POST /ranks."""
    lifecycle: GuestLifecycle = msgspec.field(default_factory=GuestLifecycle)
    timeout: str = "boot_timeout"
    """The setting that limits its boot."""
    serves_all: bool = False
    """It is a general guest: any program of the host's can run in it."""
    boots_alike: bool = False
    """A fresh boot can be saved and reused, since nothing in it depends on the job or date."""
    boots_harmlessly: bool = False
    """Its boot runs nobody's scripts, so it can be done again if the emulator crashes."""
    proxy_options: tuple[str, ...] = ()
    """For each rank's proxy, as NAME=VALUE."""
    view_at_boot: View | None = None
    """What all its ranks will see, if the guest's files are chosen when it boots."""
    relies_on: tuple[Path, ...] = ()
    """Files that must not change between a save and a later job."""
    fallback: Callable[[str], GuestPlan] | None = None
    """Given why this guest did not start, it tells the user and plans one of another kind."""


def process_fields(rank: RankRequest, argv: list[str], env: Mapping[str, str]) -> Iterator[Field]:
    yield from (("uid", os.getuid()), ("gid", os.getgid()))
    yield from (("blocked", rank.blocked), ("ignored", rank.ignored))
    yield from (("arg", argument) for argument in argv)
    yield from (("env", f"{name}={value}") for name, value in env.items())


def rank_fields(rank: RankRequest, binding: Binding) -> Iterator[Field]:
    """The fields of POST /ranks that every runtime takes, besides `process_fields`."""
    yield from (("pid", rank.pid), ("cpus", sum(1 << vcpu for vcpu in binding.vcpus)))
    yield from zip(("rank", "name"), rank.labels, strict=True)
    yield from (("fd", " ".join(map(str, descriptor))) for descriptor in rank.descriptors)

"""What a guest can do. Code outside this package asks here, and never which kind a guest is.

A general guest is one that can run any of the host's programs.
"""

from __future__ import annotations

from osvhpc.core.config.options import Settings

TYPE_CHECKING = False  # `osvhpc mpirun` imports this module, and plans are slow to import
if TYPE_CHECKING:
    from osvhpc.core.ranks import RankRequest
    from osvhpc.guests.plan import GuestPlan

GENERAL = "linux"
"""The value of the `guest` setting that gives a general guest."""
COMPOSED = "distro=osv"
"""The `--vm` flag that spares later readers of the settings a look into a composed image."""


def can_run(running: GuestPlan, wanted: GuestPlan) -> bool:
    """Whether a guest that was booted from RUNNING can take the ranks of WANTED."""
    return running.title == wanted.title


def setting_for_rank(rank: RankRequest, flag: str | None) -> str | None:
    """The `guest` setting for RANK, which came with FLAG. Only OSv serves a launcher's daemon."""
    return "osv" if rank.role == "daemon" else flag


def setting_to_repeat(plan: GuestPlan, settings: Settings) -> str:
    """The `guest` setting that gives PLAN's kind again, without its ranks to choose by."""
    return GENERAL if plan.serves_all else settings.guest


def may_be_general(settings: Settings) -> bool:
    return "osv" not in (settings.guest, settings.vm.distro)


def keeps_launcher_on_host(settings: Settings) -> bool:
    """Whether the settings alone show that guests bring no mpirun of their own."""
    vm = settings.vm
    return vm.distro == "osv" or not (vm.img or vm.distro)

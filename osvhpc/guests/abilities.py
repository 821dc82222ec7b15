"""What a guest can do. Code outside this package asks here, and never which kind a guest is.

A general guest is one that can run any of the host's programs.
"""

from __future__ import annotations

from collections.abc import Callable

from osvhpc.core.config import scope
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
    fixed, needed = running.view_at_boot, wanted.view_at_boot
    return running.title == wanted.title and (not fixed or not needed or fixed.serves(needed))


def setting_for_rank(rank: RankRequest, flag: str | None) -> str | None:
    """The `guest` setting for RANK, which came with FLAG. Only OSv serves a launcher's daemon."""
    return "osv" if rank.role == "daemon" else flag


def setting_to_repeat(plan: GuestPlan, settings: Settings) -> str:
    """The `guest` setting that gives PLAN's kind again, without its ranks to choose by."""
    return GENERAL if plan.serves_all else settings.guest


def possible_kinds(settings: Settings, command: str) -> tuple[str, ...]:
    """The kinds of guest that COMMAND may boot, as far as that is known without its programs."""
    vm = settings.vm
    if command == scope.RUN or (vm.img and vm.distro == "osv"):
        return (scope.IMAGE,)
    if vm.img:
        from osvhpc.guests.osv import image_guest

        return (scope.IMAGE if image_guest.named(settings) else scope.CLOUD,)
    if vm.distro not in (None, "osv"):
        return (scope.CLOUD,)
    if (wanted := vm.distro or settings.guest) == GENERAL:
        return (scope.BUILTIN,)
    # A command that the host lacks may be a stored package's, which gets an image.
    from_store = (scope.IMAGE,) if command == scope.ONE_SHOT else ()
    return (scope.OSV, *from_store, *((scope.BUILTIN,) if wanted == "auto" else ()))


def vet(settings: Settings, command: str, notify: Callable[[str], object]) -> Settings:
    """For a front end: refuses the settings that can act in none of COMMAND's guests."""
    return scope.apply(settings, command, possible_kinds(settings, command), notify)


def boot_disk_name(settings: Settings) -> str | None:
    """The path or the name in the pool of the disk that guests boot from, if there is one."""
    vm = settings.vm
    return vm.img or (None if vm.distro == "osv" else vm.distro)


def may_be_general(settings: Settings) -> bool:
    return "osv" not in (settings.guest, settings.vm.distro)


def keeps_launcher_on_host(settings: Settings) -> bool:
    """Whether the settings alone show that guests bring no mpirun of their own."""
    vm = settings.vm
    return vm.distro == "osv" or not (vm.img or vm.distro)


def uses_root(settings: Settings) -> bool:
    """A site's default root gives way to an image or a cloud disk."""
    vm = settings.vm
    return bool(vm.root) and not vm.img and vm.distro in (None, "osv")

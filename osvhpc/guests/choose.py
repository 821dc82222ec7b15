"""Picks the kind of guest for a node's ranks, before any of them starts."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from osvhpc.composer.check.compatibility import Report, check
from osvhpc.core.config import scope
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import NotExecutableError, NotFoundError, OsvhpcError, UsageError
from osvhpc.core.filesystem import FileSystem
from osvhpc.core.ranks import RankRequest
from osvhpc.core.stubs import is_stub
from osvhpc.guests import abilities, view
from osvhpc.guests.osv import osv_guest, vector_support
from osvhpc.guests.plan import GuestPlan, GuestRequest
from osvhpc.packages.kernels import osv_kernels


def _command(request: GuestRequest) -> str:
    return scope.JOB if request.place.persistent else scope.ONE_SHOT


def _for(request: GuestRequest, *kinds: str) -> GuestRequest:
    """REQUEST with the settings that can act in one of KINDS. It refuses those that must."""
    settings = scope.apply(request.settings, _command(request), kinds, request.notify)
    return replace(request, settings=settings)


def _as_vetted(request: GuestRequest) -> GuestRequest:
    """A job's front end has already refused or reported what none of its guests can do. What is
    left of that, such as keep_alive, is not the guests' business."""
    settings = request.settings
    kinds = abilities.possible_kinds(settings._replace(guest="auto"), scope.JOB)
    rest = scope.apply(settings._replace(asked=()), scope.JOB, kinds, lambda _: None)
    return replace(request, settings=rest._replace(asked=settings.asked))


def _reports(ranks: Sequence[RankRequest], files: FileSystem) -> list[Report]:
    known: dict[tuple[str | None, ...], Report] = {}
    reports = []
    for rank in ranks:
        key = (rank.program, rank.cwd, rank.env.get("LD_LIBRARY_PATH"), rank.env.get("LD_PRELOAD"))
        if key not in known:
            known[key] = check(rank.program, rank.env, rank.cwd, files)
        reports.append(known[key])
    return reports


def _on_osv(request: GuestRequest) -> GuestPlan | tuple[str, str]:
    """The plan, or why there is none and what would help."""
    use_linux = "run it with --guest auto or --guest linux"
    if reason := scope.against(request.settings, _command(request), scope.OSV):
        return reason, use_linux
    kernel = osv_kernels.choose(request.settings.kernel)
    if not kernel:
        return "there is no OSv kernel", osv_kernels.GET_ONE
    reports = [] if request.idle else _reports(request.ranks, request.view.files)
    problems = [problem for report in reports for problem in report.problems]
    for problem in problems:
        if problem.kind == "missing-library":
            raise NotFoundError(str(problem), "install it, or add its folder to LD_LIBRARY_PATH")
        if problem.kind == "architecture":
            raise NotExecutableError(str(problem), "build it for x86-64")
    if problems:
        return str(problems[0]), use_linux
    closures = [report.closure for report in reports if report.closure]
    if reason := vector_support.obstacle(request.machine, closures):
        return reason, use_linux
    try:
        return osv_guest.prepare(_for(request, scope.OSV), kernel, closures)
    except UsageError:
        raise
    except OsvhpcError as error:  # the runtime does not compile, or does not fit the kernel
        return error.message, error.hint


def _with_view(request: GuestRequest) -> GuestRequest:
    if request.settings.vm.sandbox:
        from osvhpc.guests import sandbox

        return sandbox.confine(request)
    seen = view.of_ranks(request.settings, request.ranks, request.folder, request.notify)
    if seen.root and not request.idle:
        from osvhpc.guests import root_ranks

        request = replace(request, ranks=root_ranks.adapt(request.ranks, seen.root, seen.files))
    return replace(request, view=seen)


def _with_host_software(request: GuestRequest, wanted: str) -> GuestPlan:
    kinds = {"osv": [scope.OSV], "linux": [scope.BUILTIN], "auto": [scope.OSV, scope.BUILTIN]}
    request = _with_view(_for(request, *kinds[wanted]))
    for rank in request.ranks:
        if rank.not_found and not request.idle:
            message, hint, status = rank.not_found
            raise (NotFoundError if status == NotFoundError.status else NotExecutableError)(
                message, hint
            )
    outcome = ("--guest linux", "") if wanted == "linux" else _on_osv(request)
    if wanted == "osv" and not isinstance(outcome, GuestPlan):
        raise OsvhpcError(f"cannot run on OSv: {outcome[0]}", outcome[1])

    def on_linux(reason: str) -> GuestPlan:
        from osvhpc.guests.linux import builtin

        if wanted == "auto":
            request.notify(f"using a Linux guest: {reason}")
        return builtin.prepare(_for(request, scope.BUILTIN))

    if not isinstance(outcome, GuestPlan):
        return on_linux(outcome[0])
    return replace(outcome, fallback=on_linux) if wanted == "auto" else outcome


def _osv_image(settings: Settings) -> Path | None:
    if not settings.vm.img:
        return None
    from osvhpc.guests.osv import image_guest

    return image_guest.named(settings)


def has_own_system(settings: Settings) -> bool:
    """Whether guests bring their own software, so that a job's script runs in the first."""
    named = bool(settings.vm.img or settings.vm.distro) and settings.vm.distro != "osv"
    return named and not _osv_image(settings)


def prepare(request: GuestRequest) -> GuestPlan:
    if request.place.persistent:
        request = _as_vetted(request)
    vm, wanted = request.settings.vm, request.settings.guest
    for folder in vm.share:
        if not os.path.isdir(folder):
            raise UsageError(f"share={folder} is not a folder", "separate folders with colons")
    if vm.distro and wanted != "auto" and (vm.distro == "osv") != (wanted == "osv"):
        raise UsageError(f"distro={vm.distro} contradicts --guest {wanted}", "leave one out")
    lacking = not request.idle and all(r.not_found or is_stub(r.program) for r in request.ranks)
    if (path := _osv_image(request.settings)) or (
        lacking and not (vm.img or vm.root or vm.sandbox)
    ):
        from osvhpc.guests.osv import image_ranks

        if path := path or image_ranks.from_store(request):
            return image_ranks.prepare(_for(request, scope.IMAGE), path)
    if not vm.img and vm.distro in (None, "osv"):
        return _with_host_software(request, vm.distro or wanted)
    if wanted == "osv" or vm.distro == "osv":
        raise UsageError(f"{vm.img} is taken for a cloud disk", "leave out img=, or ask for Linux")
    from osvhpc.guests.cloud import cloud_guest

    return cloud_guest.prepare(_for(request, scope.CLOUD))

"""Ranks whose programs are in a composed image, or in the package store."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from osvhpc.composer.formats import osv_disk
from osvhpc.composer.image import boot_script, image_reader
from osvhpc.composer.image.image_reader import ImageFile
from osvhpc.core import stubs
from osvhpc.core.errors import NotExecutableError, NotFoundError, UsageError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests.osv import image_guest, osv_guest
from osvhpc.guests.plan import Field, GuestPlan, GuestRequest
from osvhpc.packages.mpm.file_tree import follow
from osvhpc.packages.store import package_store

_NOT_THE_IMAGES = (*osv_disk.MOUNT_POINTS, "/run")
# Ranks get the host's copies, so that names of users and hosts mean what they do on the node.
_HOSTS_FILES = ("passwd", "group", "hosts", "resolv.conf", "localtime")
_LAUNCHERS_FOLDERS = ("TMPDIR", "PMIX_SERVER_TMPDIR", "PMIX_SYSTEM_TMPDIR")
# A shell has these for the host's own installation. They count only if they lead into the image.
_INSTALLATIONS = ("WM_PROJECT_DIR", "OPAL_PREFIX", "PMIX_INSTALL_PREFIX", "JAVA_HOME", "PYTHONHOME")
_HEADER_BYTES = 4096  # the loader's name is in a program's first page


def _in_image(image: ImageFile, rank: RankRequest) -> RankRequest:
    made = image.record
    name = stubs.meaning(rank.argv[0])
    path = boot_script.find_program(
        image.tree, made.provides.get(name, name), made.defaults["PATH"]
    )
    if not path:
        known = (
            f"it provides {', '.join(made.provides)}" if made.provides else "give its path there"
        )
        raise NotFoundError(f"{name} is not in the image {image.path}", known)
    loader = "/lib64/ld-linux-x86-64.so.2"
    has_loader = follow(image.tree, loader) in image.tree
    if not has_loader or b"/ld-linux" not in (image.read(path, _HEADER_BYTES) or b""):
        raise NotExecutableError(
            f"{name} is not a Linux program with its glibc, so it cannot be a rank",
            "add glibc to the image's `require`, or start it with `osvhpc run`",
        )
    env = made.environment | made.env | rank.env
    for variable in _INSTALLATIONS:
        if variable in made.environment and follow(image.tree, env[variable]) not in image.tree:
            env[variable] = made.environment[variable]
    if own := rank.env.get(boot_script.LIBRARY_PATH):
        folders = (made.environment.get(boot_script.LIBRARY_PATH), own)
        env[boot_script.LIBRARY_PATH] = ":".join(filter(None, folders))
    return rank._replace(program=path, argv=[name, *rank.argv[1:]], env=env)


def _view(image: ImageFile, request: GuestRequest, rank: RankRequest) -> Iterator[Field]:
    """Which folders a rank sees from the image, and which from the host."""
    tops = [path for path in image.tree if path.count("/") == 1 and path not in _NOT_THE_IMAGES]
    shared = [rank.cwd, str(request.folder.parent), *request.settings.vm.share]
    shared += filter(None, map(rank.env.get, _LAUNCHERS_FOLDERS))
    shared = [os.path.normpath(path) for path in shared if os.path.isabs(path)]
    hosts = [path for path in shared if path != "/" and path not in image.tree]
    yield from (("cwd", rank.cwd), ("umask", rank.umask))
    yield from (("image_folder", path) for path in tops)
    yield from (("host_folder", path) for path in hosts)
    yield from (("host_folder", f"/etc/{name}") for name in _HOSTS_FILES)


def prepare(request: GuestRequest, path: Path) -> GuestPlan:
    chosen = request.settings
    if chosen.guest == "linux" or chosen.vm.distro not in (None, "osv"):
        raise UsageError("a composed image, or a stored package, runs only on OSv", "ask for OSv")
    if chosen.vm.fabric == "host":
        unwired = request.machine._replace(lan=None)
        request = replace(request, machine=unwired, place=replace(request.place, number=0))
    with image_reader.opened(path) as image:
        made = image.record
        ranks = () if request.idle else tuple(_in_image(image, rank) for rank in request.ranks)
        mounts = image_guest.mounting(image_guest.boot_commands(image, made.boot, made.env))
        steps = (*image_guest.opening(made, chosen), *boot_script.mount_steps(made, mounts))
        networked = bool(chosen.vm.metadata) or any(step == "mount" for step, _ in steps)
        plan = image_guest.plan(request, image, networked=networked)
        planned = replace(request, ranks=ranks, machine=plan.machine)
        fields = osv_guest.ranks(planned, [True] * len(ranks)) if ranks else ()
        views = (_view(image, request, rank) for rank in ranks)
        whole = tuple((*own, *view) for own, view in zip(fields, views, strict=True))
    return replace(plan, ranks=whole, lifecycle=image_guest.SetUp(steps))


def from_store(request: GuestRequest) -> Path | None:
    """An image for ranks whose commands the host lacks, if stored packages provide them all."""
    found = [package_store.providers(rank.argv[0])[:1] for rank in request.ranks]
    if not all(found) or request.settings.vm.distro not in (None, "osv"):
        return None
    from osvhpc.guests.osv import composing

    names = sorted({each.manifest.name for (each,) in found})
    return composing.cached(names, request.settings, request.notify)

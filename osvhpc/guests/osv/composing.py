"""Composes bootable OSv images: the composer's work, with the kernel and our runtime."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from osvhpc.composer.image import contents, image_writer
from osvhpc.composer.image.contents import Contents
from osvhpc.composer.image.image_writer import Options, Plan
from osvhpc.core import cache
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.programs import find_program
from osvhpc.guests import mpi
from osvhpc.guests.osv import osv_guest
from osvhpc.packages.kernels import osv_kernels
from osvhpc.packages.kernels.osv_kernels import Kernel
from osvhpc.packages.mpm.manifest import Notify


def _kernel(name: str | None) -> Kernel:
    if not (kernel := osv_kernels.choose(name)):
        raise OsvhpcError("there is no OSv kernel", osv_kernels.GET_ONE)
    return kernel


def _plan(found: Contents, options: Options, kernel: Kernel, notify: Notify) -> Plan:
    for package in found.resolution.packages:
        if package.release and not kernel.version.startswith(package.release):
            notify(f"{package.name} is of release {package.release}, the kernel {kernel.version}")
    linked = any("/libopen-pal" in path for path in found.tree)
    defaults = mpi.ALONE if linked else {}
    runtime = osv_guest.build_runtime(kernel)
    return image_writer.plan(found, replace(options, defaults=defaults), kernel, runtime, notify)


def plan(subject: str, output: Path, options: Options, kernel: str | None, notify: Notify) -> Plan:
    """SUBJECT is a folder or a program."""
    if os.path.exists(output) and not os.path.isfile(output):
        raise UsageError(f"{output} is not a file", "give the image's own name to -o")
    chosen = _kernel(kernel)
    if os.path.isdir(subject):
        found = contents.of_folder(Path(subject), output, notify)
    else:
        is_library = os.path.isfile(subject) and ".so" in os.path.basename(subject)
        program = os.path.realpath(subject) if is_library else find_program(subject, also_here=True)
        if program == os.path.realpath(output):
            raise UsageError(f"the image would replace {subject}", "give another name to -o")
        found = contents.of_program(program, os.path.basename(subject), notify)
    return _plan(found, options, chosen, notify)


@contextlib.contextmanager
def plan_of_root(
    source: str, output: Path, options: Options, settings: Settings, notify: Notify
) -> Iterator[Plan]:
    """The plan lasts for the block."""
    from osvhpc.composer.image import root_contents
    from osvhpc.composer.roots import sources

    kernel = _kernel(settings.kernel)
    if os.path.exists(output) and (
        not os.path.isfile(output) or output.resolve() == Path(source).resolve()
    ):
        raise UsageError(f"the image cannot replace {output}", "give another name to -o")
    name = os.path.abspath(source) if os.path.exists(source) else source
    root = sources.named(name, settings.cache_size, notify)
    with tempfile.TemporaryDirectory(prefix="osvhpc-root-") as scratch:
        yield _plan(root_contents.of(root, Path(scratch), notify), options, kernel, notify)


def cached(requirements: list[str], settings: Settings, notify: Notify) -> Path:
    """An image of stored packages, for a job."""
    found = contents.of_packages(requirements, notify)
    planned = _plan(found, Options(), _kernel(settings.kernel), notify)
    return cache.cached(
        "images",
        planned,
        lambda path: image_writer.write_to(planned, path, "raw"),
        settings.cache_size,
    )

"""From what `root=` names to its root file, which is made once and kept in the cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from osvhpc.composer.roots import root_file
from osvhpc.composer.roots.root_file import KIND, BadRootError, RootFile, UnfitError
from osvhpc.core import cache, files
from osvhpc.core.errors import UsageError
from osvhpc.core.files import Identity
from osvhpc.packages.mpm import versions
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.remote import image_names
from osvhpc.packages.store import package_store

IN_PACKAGE = "osvhpc.root"
"""The one file of a root's package."""
_NAMES, _NAMES_KEPT = "root-names", 1 << 20


@contextlib.contextmanager
def _alone(key: object) -> Iterator[None]:
    """So that one process prepares a source while the others wait."""
    lock = (entry := cache.entry(KIND, key)).with_name(f".lock-{entry.name}")
    with files.locked(lock):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _state(path: Path) -> object:
    """What changes whenever the source does."""
    if not path.is_dir():
        return Identity.of(path)
    if (path / "oci-layout").exists() and (path / "index.json").exists():
        return Identity.of(path / "index.json")  # the digests in it cover all the rest
    from osvhpc.composer.roots import folders

    return folders.digest(path)


def _remembered(key: object) -> Path | None:
    with contextlib.suppress(OSError):
        if cache.is_intact(name := cache.entry(_NAMES, key)):
            path = cache.entry(KIND, None).with_name(name.read_text())
            return path if cache.is_intact(path) else None
    return None


def _prepare(source: Path, shown: str, limit: int, notify: Notify) -> Path:
    state = _state(source)
    key = (root_file.FORMAT, str(source), state)
    if path := _remembered(key):
        return path
    from osvhpc.composer.roots import conversion  # slow to import, and a warm launch needs none

    with _alone(key):
        if path := _remembered(key):
            return path
        if isinstance(state, Identity):
            state.settle()
        notify(f"preparing {shown}; later jobs will find it in the cache")
        path = conversion.convert(source, state, notify)
        if _state(source) != state:
            raise UnfitError("it changed while it was being read", "try again once it is written")
        files.write_text(name := cache.entry(_NAMES, key), path.name)
        cache.seal(name)
    cache.prune(name.parent, _NAMES_KEPT)
    cache.prune(path.parent, limit)
    return path


def of_path(source: str, limit: int, notify: Notify) -> RootFile:
    """LIMIT is the most bytes of other roots to keep in the cache."""
    real = Path(source).resolve()
    if not (real.is_dir() or real.is_file()) or real == real.parent:
        reason = "is no root folder or image file" if real.exists() else "does not exist"
        raise UsageError(f"the root {source} {reason}", "name an image, a folder or a package")
    if real.is_file() and root_file.is_root_file(str(real)):
        return RootFile(str(real))
    try:
        return RootFile(str(_prepare(real, source, limit, notify)))
    except UnfitError as error:
        raise BadRootError(source, *error.args) from None


def package_name(image: image_names.ImageName) -> str:
    return image.repository.rpartition("/")[2][: versions.LONGEST]


def of_stored(stored: package_store.Stored) -> RootFile:
    from osvhpc.packages.store import integrity

    integrity.require(stored)
    return RootFile(str(stored.root / IN_PACKAGE))


def _of_pulled(address: str) -> RootFile:
    image = image_names.read(address)
    builds = package_store.builds(package_name(image))
    if pulled := [each for each in builds if each.manifest.title == str(image)]:
        return of_stored(pulled[0])
    raise UsageError(f"{address} has not been pulled", f"run `osvhpc package pull {address}`")


def named(name: str, limit: int, notify: Notify) -> RootFile:
    """NAME is an absolute path, a package's requirement, or the address of a pulled image."""
    if os.path.isabs(name):
        return of_path(name, limit, notify)
    if name.startswith(image_names.SCHEME):
        return _of_pulled(name)
    wanted = versions.requirement(name)
    fitting = [each for each in package_store.current(wanted.name) if wanted.allows(each.version)]
    if fitting and (fitting[0].root / IN_PACKAGE).is_file():
        return of_stored(fitting[0])
    from osvhpc.composer.roots import declared
    from osvhpc.packages.resolve import recipe_catalog, resolver

    if not (resolver.available(wanted.name, notify) or recipe_catalog.find(wanted.name)):
        raise UsageError(
            f"the root {name} is no file or folder, and no stored package",
            "check its spelling, or get it with `osvhpc package pull`",
        )
    try:
        path = declared.convert(name, notify)
    except UnfitError as error:
        raise BadRootError(name, *error.args) from None
    cache.prune(path.parent, limit)
    return RootFile(str(path))

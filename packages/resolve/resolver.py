"""Finds in the store all that a folder or a list of requirements needs. It never downloads."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from osvhpc.core.config.yamlfile import YamlNode
from osvhpc.packages.mpm import versions
from osvhpc.packages.mpm.manifest import BOOTSTRAP, LOCK, Notify, label
from osvhpc.packages.mpm.versions import Requirement
from osvhpc.packages.resolve import lockfile, recipe_catalog, solver
from osvhpc.packages.resolve.lockfile import Pin
from osvhpc.packages.store import capstan, package, package_store
from osvhpc.packages.store.package import Package
from osvhpc.packages.store.package_store import Stored

Maker = Callable[[str], object]
"""Builds the recipe of that name into the store, or raises recipe_catalog.NotInstalledError."""
_BARE_IMAGES = ("", "osv", "osv-base", "osv-loader")


@dataclass(frozen=True)
class Resolution:
    packages: tuple[Package, ...]
    """In composition order: requirements depth first, each once, then the folder's own."""
    direct: dict[str, tuple[str, ...]]
    """The names that each package requires; under "", those that were asked for."""
    chains: dict[str, str]
    """How each package came to be required, for messages."""
    renamed: dict[str, str]
    """The historic names that were met, and the packages that stand for them."""

    @property
    def features(self) -> frozenset[str]:
        return frozenset(name for each in self.packages for name in each.manifest.features)

    @property
    def environment(self) -> dict[str, str]:
        """What the packages' programs need. A later package's value wins."""
        return {k: v for each in self.packages for k, v in each.manifest.environment.items()}

    @property
    def library_path(self) -> tuple[str, ...]:
        """The guest's folders of libraries, those of later packages first."""
        folders = (name for each in reversed(self.packages) for name in each.manifest.library_path)
        return tuple(dict.fromkeys(folders))


def available(name: str, notify: Notify) -> list[Stored]:
    """The versions of NAME in the store and in Capstan's repository, newest first."""
    found = package_store.current(name)
    adopted = capstan.adopt(name, notify)
    if adopted and all(each.version != adopted.version for each in found):
        found.append(adopted)
    return sorted(found, key=lambda each: versions.key(each.version), reverse=True)


def absence(wanted: Requirement, others: Sequence[str]) -> tuple[str, str]:
    """The message for a package that is not stored. OTHERS are its versions that are."""
    cure = f"get it with `osvhpc package pull {wanted.name}` or `osvhpc package import FILE`"
    if others:
        listed = ", ".join(version or "one with no version" for version in others)
        return f"no stored version fits {wanted}; the store has {listed}", cure
    known = sorted(
        {*package_store.names(), *capstan.names(), *recipe_catalog.names()} - {wanted.name}
    )
    close = difflib.get_close_matches(wanted.name, known, n=1, cutoff=0.75)
    return (
        f"the package {wanted.name} is not in the store",
        f"did you mean {close[0]}? If not, {cure}" if close else cure,
    )


class _Store:
    """The solver's catalog."""

    def __init__(self, pins: dict[str, Pin] | None, make: Maker, notify: Notify) -> None:
        self.pins = pins
        self.make = make
        self.notify = notify
        self.found: dict[str, list[Package]] = {}
        self.made: dict[str, recipe_catalog.NotInstalledError | None] = {}
        self.renamed: dict[str, str] = {}

    def stored(self, name: str) -> list[Package]:
        if name not in self.found:
            if self.pins is None:
                builds = available(name, self.notify)
            elif pin := self.pins.get(name):
                if not package_store.find(name, pin.sha256):
                    capstan.adopt(name, self.notify)
                builds = list(filter(None, [package_store.find(name, pin.sha256)]))
            else:
                builds = []
            self.found[name] = list(map(package.from_store, builds))
        return self.found[name]

    def meaning(self, wanted: Requirement) -> Requirement | None:
        name = wanted.name
        if name == BOOTSTRAP:
            return None
        if self.stored(name) or name in (self.pins or ()):
            return wanted
        if not (modern := recipe_catalog.modern_name(name)):
            return wanted
        if name not in self.renamed:
            self.notify(f"{name} is a historic name; using {modern}")
        self.renamed[name] = modern
        return Requirement(modern)  # the range was for the old package's versions

    def candidates(self, wanted: Requirement) -> list[Package]:
        name = wanted.name
        fits = any(wanted.allows(each.version) for each in self.stored(name))
        in_lock = self.pins is None or name in self.pins
        if not fits and in_lock and name not in self.made and recipe_catalog.find(name):
            try:
                self.make(name)
                self.made[name] = None
            except recipe_catalog.NotInstalledError as error:
                self.made[name] = error
            self.found.clear()  # its requirements were built too
        return self.stored(name)

    def lack(self, wanted: Requirement) -> tuple[str, str]:
        others = [each.version for each in self.stored(wanted.name)]
        if self.pins is None:
            if not others and (error := self.made.get(wanted.name)):
                return error.message, error.hint
            return absence(wanted, others)
        pin = self.pins.get(wanted.name)
        if pin is None or not wanted.allows(pin.version):
            return f"{LOCK} is out of date: it has nothing that fits {wanted}", lockfile.RENEW
        return (
            f"{LOCK} pins {label(wanted.name, pin.version)} with sha256 {pin.sha256[:12]}, "
            "which is not in the store",
            f"get it with `osvhpc package pull FOLDER`; or {lockfile.RENEW}",
        )


def _for_base(base: YamlNode, catalog: _Store) -> tuple[Requirement, ...]:
    """A Capstanfile's base is a disk image, for which a package of its name can stand."""
    name = base.text("base").rpartition("/")[2]
    if name in _BARE_IMAGES:
        return ()
    is_stored = versions.is_name(name) and catalog.stored(name)
    if is_stored or recipe_catalog.find(name) or recipe_catalog.modern_name(name):
        return (versions.requirement(name),)
    catalog.notify(
        f"{base.place}: the image {base.text('base')} is not used; "
        f"if it has files that are needed, store them as a package named {name}"
    )
    return ()


def _for_programs(packages: Sequence[Package], catalog: _Store) -> list[Requirement]:
    """Recipes for the programs that sets name, and that a historic package had built in."""
    runs = [each.run for each in packages if each.run]
    words = {word for run in runs for each in run.sets.values() for word in each.bootcmd.split()}
    present, found = {each.name for each in packages}, []
    for word in sorted(words) if catalog.renamed else ():
        name = recipe_catalog.provider(word.rstrip(";"), present)
        is_held = any(os.path.lexists(f"{each.root}{word.rstrip(';')}") for each in packages)
        if name and not is_held and catalog.candidates(Requirement(name)):
            found.append(Requirement(name))
    return found


def resolve(
    root: Path | Sequence[str], make: Maker, notify: Notify, *, locked: bool = True
) -> Resolution:
    """See osvhpc.composer.recipes.recipe_build.resolve, which supplies MAKE."""
    if isinstance(root, Path):
        top = package.from_folder(root, notify, unnamed=True)
        wants, pins = top.requires, lockfile.read(root) if locked else None
    else:
        top, pins = None, None
        wants = tuple(map(versions.requirement, [root] if isinstance(root, str) else root))
    catalog = _Store(pins, make, notify)
    if top and top.template:
        wants += _for_base(top.template.base, catalog)
    found = solver.solve(wants, catalog, top)
    if top and (more := _for_programs([*found.packages, top], catalog)):
        found = solver.solve([*wants, *more], catalog, top)
    if top is None:
        return Resolution(found.packages, found.direct, found.chains, catalog.renamed)
    return Resolution(
        (*found.packages, top),
        found.direct | {top.name: found.direct[""], "": (top.name,)},
        found.chains | {top.name: top.manifest.label},
        catalog.renamed,
    )

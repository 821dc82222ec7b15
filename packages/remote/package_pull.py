"""Searches repositories, and brings packages and their requirements from them into the store."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.packages.mpm import versions
from osvhpc.packages.mpm.manifest import BOOTSTRAP, LOCK, Notify, label
from osvhpc.packages.mpm.versions import Requirement
from osvhpc.packages.remote import download, remote_package, repositories
from osvhpc.packages.remote.remote_package import Offer
from osvhpc.packages.resolve import lockfile, recipe_catalog, resolver, solver
from osvhpc.packages.store import importer, package, package_store
from osvhpc.packages.store.package import Package
from osvhpc.packages.store.package_store import Stored


class Remote:
    """Some repositories, the preferred first. They are listed once, when first needed."""

    def __init__(self, addresses: Sequence[str], notify: Notify) -> None:
        self.addresses = repositories.chosen(addresses)
        self.notify = notify
        self._named: dict[str, list[Offer]] = {}

    def __str__(self) -> str:
        return ", ".join(map(download.shown, self.addresses))

    @functools.cached_property
    def _offers(self) -> dict[str, list[Offer]]:
        found: dict[str, list[Offer]] = {}
        for address in self.addresses:
            for offer in repositories.listing(address):
                found.setdefault(offer.name, []).append(offer)
        return found

    def names(self) -> list[str]:
        return sorted(self._offers)

    def _is_readable(self, offer: Offer) -> bool:
        try:
            return bool(offer.manifest)
        except (UsageError, download.AbsentError) as error:
            self.notify(f"passed over: {error.message}")
            return False

    def named(self, name: str) -> list[Offer]:
        """Newest first; among equals, in the order of the repositories."""
        if name not in self._named:
            found = filter(self._is_readable, self._offers.get(name, ()))
            self._named[name] = sorted(found, key=lambda o: versions.key(o.version), reverse=True)
        return self._named[name]

    def search(self, text: str) -> list[Offer]:
        """Those with TEXT in their names, in any case."""
        names = (name for name in self.names() if text.casefold() in name.casefold())
        return [offer for name in names for offer in self.named(name)]


class _Catalog:
    """For the solver. What the user NAMED comes from a repository; the rest may be stored."""

    def __init__(self, remote: Remote, named: Iterable[str]) -> None:
        self.remote = remote
        self.named = set(named)
        self.stored = functools.cache(self._stored)

    def _stored(self, name: str) -> list[Package]:
        found = [] if name in self.named else resolver.available(name, self.remote.notify)
        return list(map(package.from_store, found))

    def meaning(self, wanted: Requirement) -> Requirement | None:
        name = wanted.name
        if name in self.named or self.stored(name):
            return None if name == BOOTSTRAP and name not in self.named else wanted
        if name == BOOTSTRAP:
            return None
        if modern := recipe_catalog.modern_name(name):
            # An application is written for one version of its language, so that is preferred.
            if recipe_catalog.is_language(modern) and self.remote.named(name):
                return wanted
            return self.meaning(Requirement(modern))
        return None if recipe_catalog.find(name) and not self.remote.named(name) else wanted

    def candidates(self, wanted: Requirement) -> list[Package | Offer]:
        return [*self.stored(wanted.name), *self.remote.named(wanted.name)]

    def lack(self, wanted: Requirement) -> tuple[str, str]:
        if others := [each.version or "no version" for each in self.candidates(wanted)]:
            listed = ", ".join(dict.fromkeys(others))
            return f"no version in {self.remote} fits {wanted}", f"these are to be had: {listed}"
        cure = "`osvhpc package search` lists what is there"
        if close := difflib.get_close_matches(wanted.name, self.remote.names(), n=1, cutoff=0.75):
            cure = f"did you mean {close[0]}?"
        elif recipe_catalog.find(recipe := recipe_catalog.modern_name(wanted.name) or wanted.name):
            cure = f"`osvhpc package build {recipe}` makes it from this host's files"
        return f"there is no package {wanted.name} in {self.remote}", cure


def _get(offer: Offer, notify: Notify, progress: download.Progress) -> Stored:
    source = remote_package.shown(offer.archive)

    def write(target: Path) -> None:
        offer.fetch(target, progress)

    stored = importer.add(
        write, source, offer.repository, notify, name=offer.name, release=offer.release
    )
    if not (offer.sha256 or offer.md5):
        notify(f"{offer.repository} gives no digest for {offer.name}; it has {stored.sha256}")
    if stored.version != offer.version:
        notify(f"{source} holds {stored.manifest.label}, though listed as {offer.manifest.label}")
    return stored


def _solve(
    wants: Sequence[Requirement], catalog: _Catalog, progress: download.Progress
) -> Iterator[Stored]:
    """An archive may need more than its listing says, such as the package of its runtime."""
    pulled: set[str] = set()
    while True:
        solution = solver.solve(wants, catalog, None)
        new = [e for e in solution.packages if isinstance(e, Offer) and e.name not in pulled]
        for offer in new:
            same = [
                each for each in package_store.current(offer.name) if each.sha256 == offer.sha256
            ]
            yield same[0] if same else _get(offer, catalog.remote.notify, progress)
            pulled.add(offer.name)
        if not new:
            return
        wants = [
            Requirement(want.name, (("==", got.version),) if got.version else ())
            for want in wants
            for got in solution.packages
            if got.name == want.name
        ]
        catalog = _Catalog(catalog.remote, ())


def pull(wants: Sequence[str], remote: Remote, progress: download.Progress) -> Iterator[Stored]:
    """Gives each package once it is stored, requirements first. Each is stored whole or not."""
    required = list(map(versions.requirement, wants))
    return _solve(required, _Catalog(remote, (each.name for each in required)), progress)


def pull_for(folder: Path, remote: Remote, progress: download.Progress) -> Iterator[Stored]:
    """Gets what FOLDER requires and the store lacks: by digest, if it has a lock file."""
    top = package.from_folder(folder, remote.notify)
    if (pins := lockfile.read(folder)) is None:
        yield from _solve(top.requires, _Catalog(remote, ()), progress)
        return
    for name, pin in pins.items():
        if not package_store.find(name, pin.sha256):
            yield from _pinned(name, pin, remote, progress)


def _pinned(
    name: str, pin: lockfile.Pin, remote: Remote, progress: download.Progress
) -> Iterator[Stored]:
    failure = OsvhpcError(
        f"{remote} does not have {label(name, pin.version)} with sha256 {pin.sha256[:12]}, "
        f"which {LOCK} pins",
        f"name another repository with --from; or {lockfile.RENEW}",
    )
    for offer in remote.named(name):
        if offer.sha256 == pin.sha256 or (not offer.sha256 and offer.version == pin.version):
            try:
                yield _get(replace(offer, sha256=pin.sha256), remote.notify, progress)
                return
            except remote_package.DigestError as error:  # another release may have that version too
                failure = error
    if isinstance(failure, remote_package.DigestError) or not recipe_catalog.find(name):
        raise failure
    remote.notify(f"{name} is not in {remote}; its recipe will be tried when it is needed")

"""Chooses one version of each required package, and says by which chain a choice fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm.manifest import label
from osvhpc.packages.mpm.versions import Requirement

MOST_STEPS = 100_000


class Candidate(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def requires(self) -> tuple[Requirement, ...]: ...


C = TypeVar("C", bound=Candidate)
C_co = TypeVar("C_co", bound=Candidate, covariant=True)


class Catalog(Protocol[C_co]):
    def meaning(self, wanted: Requirement) -> Requirement | None:
        """What WANTED stands for, or None if it needs no package."""

    def candidates(self, wanted: Requirement) -> Sequence[C_co]:
        """Packages of that name, the preferred first. They need not be in its range."""

    def lack(self, wanted: Requirement) -> tuple[str, str]:
        """Why no candidate fits, and the cure."""


class ResolveError(OsvhpcError):
    """A package is missing, or requirements conflict or form a cycle."""


@dataclass(frozen=True)
class Solution(Generic[C]):
    packages: tuple[C, ...]
    """Depth first: each comes once, after all that it requires."""
    direct: dict[str, tuple[str, ...]]
    """The names that each requires; under "", those that the top requires."""
    chains: dict[str, str]
    """How each came to be required, for messages."""


@dataclass(frozen=True)
class _Need:
    wanted: Requirement
    asker: str
    chain: tuple[str, ...]

    def __str__(self) -> str:
        return " -> ".join((*self.chain, str(self.wanted)))


_Needs = tuple[_Need, ...]


@dataclass
class _Choice(Generic[C]):
    need: _Need
    untried: list[C]
    pending: _Needs
    """The requirements still unmet when this choice was made."""
    blamed: set[str] = field(default_factory=set)


class _Search(Generic[C]):
    """Tries preferred versions first. On a conflict it backjumps to the last choice involved."""

    def __init__(self, catalog: Catalog[C], top: Candidate | None) -> None:
        self.catalog = catalog
        self.top = top
        self.chosen: dict[str, C] = {}
        self.choices: dict[str, _Choice[C]] = {}
        self.failure: ResolveError | None = None

    def needs(self, wants: Sequence[Requirement], asker: str, chain: tuple[str, ...]) -> _Needs:
        meant = filter(None, map(self.catalog.meaning, wants))
        return tuple(_Need(wanted, asker, chain) for wanted in meant)

    def take_next(self, choice: _Choice[C]) -> _Needs:
        package = self.chosen[choice.need.wanted.name] = choice.untried.pop(0)
        chain = (*choice.need.chain, label(package.name, package.version))
        return self.needs(package.requires, package.name, chain) + choice.pending

    def go_back(self, blamed: set[str], failure: ResolveError) -> _Needs:
        self.failure = self.failure or failure
        while self.choices:
            name, choice = next(reversed(self.choices.items()))
            if name in blamed:
                choice.blamed |= blamed - {name}
                if choice.untried:
                    return self.take_next(choice)
                blamed = choice.blamed | {choice.need.asker}
            del self.choices[name], self.chosen[name]
        raise self.failure

    def step(self, need: _Need, pending: _Needs) -> _Needs:
        wanted = need.wanted
        if self.top and wanted.name == self.top.name:
            raise _cycle(str(need))
        if wanted.name in self.chosen and wanted.allows(self.chosen[wanted.name].version):
            return pending
        fitting = [each for each in self.catalog.candidates(wanted) if wanted.allows(each.version)]
        if not fitting:
            reason, cure = self.catalog.lack(wanted)
            chain = f"\n  required by: {need}" if need.chain else ""
            return self.go_back({need.asker}, ResolveError(reason + chain, cure))
        if wanted.name in self.chosen:
            conflict = ResolveError(
                f"no one version of {wanted.name} fits all that require it:\n"
                f"  {self.choices[wanted.name].need} (which took "
                f"{self.chosen[wanted.name].version or 'one with no version'})\n  {need}",
                "widen one of the ranges, or get a version that fits both",
            )
            return self.go_back({need.asker, wanted.name}, conflict)
        self.choices[wanted.name] = _Choice(need, fitting, pending)
        return self.take_next(self.choices[wanted.name])


def _cycle(chain: str) -> ResolveError:
    return ResolveError(f"requirements form a cycle: {chain}", "remove one of them")


def _in_order(direct: dict[str, tuple[str, ...]], labels: dict[str, str]) -> list[str]:
    done: dict[str, None] = {}
    path = {"": iter(direct[""])}
    while path:
        name = next(path[next(reversed(path))], None)
        if name is None:
            done[path.popitem()[0]] = None
        elif name in path:
            raise _cycle(" -> ".join(filter(None, (labels[each] for each in (*path, name)))))
        elif name not in done:
            path[name] = iter(direct[name])
    return list(done)[:-1]


def solve(wants: Sequence[Requirement], catalog: Catalog[C], top: Candidate | None) -> Solution[C]:
    """TOP is the package that WANTS these, if there is one. It is not part of the solution."""
    search = _Search(catalog, top)
    top_label = label(top.name, top.version) if top else ""
    first = pending = search.needs(wants, "", (top_label,) if top else ())
    steps = 0
    while pending:
        pending = search.step(pending[0], pending[1:])
        steps += 1
        if steps > MOST_STEPS and search.failure:
            raise ResolveError(
                f"gave up after {MOST_STEPS} steps; at first, {search.failure.message}",
                "narrow the ranges, or remove old versions",
            )
    needs = {name: search.needs(each.requires, name, ()) for name, each in search.chosen.items()}
    direct = {
        name: tuple(dict.fromkeys(need.wanted.name for need in found))
        for name, found in (needs | {"": first}).items()
    }
    labels = {name: label(name, each.version) for name, each in search.chosen.items()}
    order = _in_order(direct, labels | {"": top_label})
    chains = {name: " -> ".join((*search.choices[name].need.chain, labels[name])) for name in order}
    return Solution(tuple(search.chosen[name] for name in order), direct, chains)

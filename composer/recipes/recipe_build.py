"""Builds recipe packages from what the host has installed, and resolves with their help."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from osvhpc.composer.recipes import recipe_plan
from osvhpc.composer.recipes.recipe_plan import Plan
from osvhpc.core.errors import UsageError, suggestion
from osvhpc.core.files import locked
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.resolve import recipe_catalog, resolver
from osvhpc.packages.resolve.resolver import Resolution
from osvhpc.packages.store import importer, package_store
from osvhpc.packages.store.package_store import Stored

__all__ = ["Resolution", "build", "resolve"]

ORIGIN = "recipe"


def _plan(name: str, plans: dict[str, Plan]) -> Plan:
    """Adds to PLANS that of NAME, after those of its requirements."""
    if name not in plans:
        if not (recipe := recipe_catalog.find(name)):
            raise UsageError(
                f"there is no recipe {name!r}", suggestion(name, recipe_catalog.names())
            )
        survey = recipe_plan.Survey(recipe)
        required = [_plan(text.split()[0], plans) for text in recipe.require]
        plans[name] = recipe_plan.plan(survey, required)
    return plans[name]


def _store(plan: Plan, notify: Notify) -> Stored:
    name, inputs = plan.manifest.name, plan.inputs()
    with locked(
        package_store.root() / ".recipes" / name
    ):  # so that jobs which start together build once
        for stored in package_store.current(name):
            if stored.recipe_inputs == inputs:
                return stored
        notify(f"building {plan.manifest.label} from this host's files")
        return importer.add_entries(plan.entries, f"the recipe {name}", ORIGIN, notify, inputs)


def build(name: str, notify: Notify) -> list[Stored]:
    """Stores the recipe NAME, last, and those that it requires. What is up to date is kept."""
    plans: dict[str, Plan] = {}
    _plan(name, plans)
    return [_store(plan, notify) for plan in plans.values()]


def resolve(root: Path | Sequence[str], notify: Notify, *, locked: bool = True) -> Resolution:
    """The packages that ROOT needs, in composition order. Nothing is downloaded.

    ROOT is a package's folder, whose lock file is honoured unless LOCKED is false, or a list of
    requirements such as `openmpi >=4`. A recipe is built when no stored package fits. NOTIFY gets
    a line for each build, historic name and ignored key. `osv.bootstrap` is always left out: it
    comes with the kernel.
    """
    return resolver.resolve(root, lambda name: build(name, notify), notify, locked=locked)

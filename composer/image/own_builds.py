"""A program's Open MPI and OpenFOAM: a recipe's package if that is the same build, or else a copy
of the program's own installation, with the plug-ins and settings that the recipe would take."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from osvhpc.composer.elf.closure import Closure
from osvhpc.composer.recipes import recipe_host
from osvhpc.composer.recipes.recipe_plan import Survey
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.resolve import recipe_catalog
from osvhpc.packages.resolve.recipe_catalog import NotInstalledError, Recipe
from osvhpc.packages.store import package_store

ROOT = "/usr/local/opt"
"""Copies keep their paths below this. At its own path, one in a home would hide all homes."""
_RECIPES = {"libmpi.so": "openmpi", "libOpenFOAM.so": "openfoam.core"}
_OPEN_MPIS_PREFIXES = ("OPAL_PREFIX", "PMIX_INSTALL_PREFIX")


class Copy(NamedTuple):
    files: dict[str, Item]
    """By their paths on the host."""
    library_path: list[str]
    environment: dict[str, str]


def _is_recipes(recipe: Recipe, path: str) -> bool:
    """Whether the package, as stored or else as it would be built, has the host's file PATH."""
    if stored := package_store.current(recipe.name):
        return all(os.path.isfile(f"{each.root}{path}") for each in stored)
    try:
        values = Survey(recipe).values
    except NotInstalledError:
        return False
    return path == values["path" if recipe.program else "library"]


def _families(loaded: Closure) -> Iterator[tuple[Recipe, str]]:
    for member in loaded.members[1:]:
        name = _RECIPES.get(member.name.partition(".so")[0] + ".so", "")
        if name == "openmpi" and not loaded.uses("libopen-pal*"):
            continue  # other MPIs have a libmpi too
        if recipe := recipe_catalog.find(name):
            yield recipe, member.real_path


def _copy(recipe: Recipe, library: str, loaded: Closure, package: str) -> Copy:
    folders = dict.fromkeys(os.path.dirname(each.path) for each in loaded.members[1:])
    env = {**os.environ, "LD_LIBRARY_PATH": ":".join([os.path.dirname(library), *folders])}
    project = os.path.realpath(env.get("WM_PROJECT_DIR", "/"))
    if not library.startswith(f"{project}/"):  # the shell may be set up for another OpenFOAM
        env.pop("WM_PROJECT_DIR", None)
    survey = Survey(replace(recipe, links={}), env)
    named = survey.gather(files := recipe_host.HostFiles(package))
    moved = {name: ROOT + survey.text(value) for name, value in recipe.environment.items()}
    if recipe.name == "openmpi":
        moved |= dict.fromkeys(_OPEN_MPIS_PREFIXES, ROOT + survey.values["prefix"])
    return Copy(files.tree, [os.path.realpath(os.path.dirname(path)) for path in named], moved)


def choose(loaded: Closure, name: str) -> tuple[list[str], list[Copy]]:
    """The recipes to require for the program NAME, and what is copied in place of others."""
    wanted, copies = ["glibc"], list[Copy]()
    for recipe, library in sorted(_families(loaded), key=lambda it: it[0].name != "openmpi"):
        # OpenFOAM's recipe would bring its own Open MPI.
        if copies or not _is_recipes(recipe, library):
            copies.append(_copy(recipe, library, loaded, name))
            continue
        wanted.append(recipe.name)
        solver = recipe.name != "openmpi" and recipe_catalog.find(f"openfoam.{name.lower()}")
        if solver and _is_recipes(solver, os.path.realpath(loaded.program.path)):
            wanted.append(solver.name)
    return wanted, copies


def moved(item: Item) -> Item:
    """ITEM for its place below ROOT. It does not count among the image's programs."""
    is_absolute = item.target and item.target.startswith("/")
    return replace(
        item, target=f"{ROOT}{item.target}" if is_absolute else item.target, executable=False
    )

"""The recipes in recipes/, as data. osvhpc.composer.recipes.recipe_build builds them."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import yaml_keys
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.mpm.yaml_keys import Keys

_ANY = "{program}"
_TEXTS = ("name", "title", "install", "program_needs", "default_set")
_LISTS = (
    *("historic", "historic_programs", "require", "features", "search", "programs"),
    *("libraries", "optional_libraries", "files", "plugins", "without"),
)
_FIRST_PREFIXES = re.compile(r"^eu\.mikelangelo-project\.(app\.)?")
"""What the names of Capstan's packages began with in its first years."""
_OTHERS = ("folders", "version", "links", "environment", "sets")


class NotInstalledError(OsvhpcError):
    """The host lacks what a recipe is made from."""


@dataclass(frozen=True)
class Recipe:
    """In its texts, `{NAME}` is a value that the build finds, or else an environment variable."""

    name: str
    title: str
    install: str
    """What to install on a host that lacks it."""
    program_needs: str
    """For a template: the library that marks a program as one of its family."""
    default_set: str
    historic: tuple[str, ...]
    """Patterns of the names of the published packages that it stands for."""
    historic_programs: tuple[str, ...]
    """Where the historic package of its requirement had this program."""
    require: tuple[str, ...]
    """In a range, `{version}` is that of the required recipe."""
    features: tuple[str, ...]
    search: tuple[str, ...]
    """Folders to look in, besides the host's usual ones."""
    programs: tuple[str, ...]
    """Names on PATH. The first that is found gives `{path}`, its `{file}` name and `{prefix}`."""
    libraries: tuple[str, ...]
    """Patterns of names. The first one gives `{library}`, `{libdir}` and `{prefix}`."""
    optional_libraries: tuple[str, ...]
    files: tuple[str, ...]
    """Patterns of paths. A folder is taken with all that it holds."""
    plugins: tuple[str, ...]
    """Patterns of paths that are loaded with dlopen. The libraries that they need are taken."""
    without: tuple[str, ...]
    """Patterns of names that are left out of `files` and `plugins`."""
    folders: dict[str, tuple[str, ...]]
    """Values to find: each is the first of its candidates that holds the file after the `:`."""
    version: tuple[tuple[str, str], ...]
    """Files, each with a pattern that finds the version in its text or its name. The first match
    counts. With none, the version is osvhpc's."""
    links: dict[str, str]
    environment: dict[str, str]
    sets: dict[str, tuple[str, dict[str, str]]]
    """The boot command and the variables of each."""
    program: str = ""
    """For a template that has been filled in: the program's name, in lower case."""


def _read(path: Path) -> Recipe:
    reader = Keys(silent, own=True)
    given = reader.read(yamlfile.read(path), "the recipe", _TEXTS + _LISTS + _OTHERS, _TEXTS[:2])
    name, title, install, program_needs, default_set = (given[key].text(key) for key in _TEXTS)
    lists = {key: yaml_keys.texts(given[key], key) for key in _LISTS}
    sources = [each.mapping("version") for each in given["version"].sequence("version")]
    sets = {
        key: reader.read(each, key, ("bootcmd", "env"), ("bootcmd",))
        for key, each in given["sets"].mapping("sets").items()
    }
    return Recipe(
        name=name,
        title=title,
        install=install,
        program_needs=program_needs,
        default_set=default_set,
        **lists,
        folders={
            k: yaml_keys.texts(each, k) for k, each in given["folders"].mapping("folders").items()
        },
        version=tuple((each["file"].text("file"), each["find"].text("find")) for each in sources),
        links=yaml_keys.variables(given["links"], "links"),
        environment=yaml_keys.variables(given["environment"], "environment"),
        sets={
            key: (each["bootcmd"].text("bootcmd"), yaml_keys.variables(each["env"], "env"))
            for key, each in sets.items()
        },
        program="",
    )


@functools.cache
def recipes() -> tuple[Recipe, ...]:
    """Templates come last."""
    found = map(_read, sorted(Path(__file__).with_name("recipes").glob("*.yaml")))
    return tuple(sorted(found, key=lambda recipe: _ANY in recipe.name))


def names() -> list[str]:
    return [recipe.name for recipe in recipes() if _ANY not in recipe.name]


def _match(pattern: str, name: str) -> str | None:
    """The program's name within the package NAME, or None if NAME does not fit PATTERN."""
    before, template, after = pattern.partition(_ANY)
    middle = "([a-z0-9_]+)" if template else "()"
    match = re.fullmatch(re.escape(before) + middle + re.escape(after), name)
    return match[1] if match else None


def find(name: str) -> Recipe | None:
    for recipe in recipes():
        if (program := _match(recipe.name, name)) is not None:
            return replace(recipe, name=name, program=program)
    return None


def modern_name(name: str) -> str | None:
    """The recipe that replaces a package that Capstan's repositories once had."""
    name = _FIRST_PREFIXES.sub("", name)
    for recipe in recipes():
        for pattern in recipe.historic:
            if fnmatch.fnmatchcase(name, pattern):
                return recipe.name
            if program := _match(pattern, name):
                return recipe.name.replace(_ANY, program)
    return None


def is_language(name: str) -> bool:
    return any(recipe.programs for recipe in recipes() if recipe.name == name)


def provider(path: str, present: Collection[str]) -> str | None:
    """The recipe for a program that was in the historic package of one of the PRESENT recipes."""
    for recipe in recipes():
        if all(text.split()[0] in present for text in recipe.require):
            for pattern in recipe.historic_programs:
                if (program := _match(pattern, path.lower())) is not None:
                    return recipe.name.replace(_ANY, program)
    return None

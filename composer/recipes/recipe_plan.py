"""Works out the package that a recipe makes on this host."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from osvhpc import __version__
from osvhpc.composer.elf import closure
from osvhpc.composer.recipes import recipe_host as host
from osvhpc.core.files import Identity
from osvhpc.packages.mpm import cmdline, package_yaml, versions
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import MANIFEST, RUN, Manifest
from osvhpc.packages.resolve.recipe_catalog import NotInstalledError, Recipe


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    entries: dict[str, Item | bytes]
    """What its .mpm holds."""
    supplied: frozenset[str]
    """Every path that it or one of its requirements holds."""

    def inputs(self) -> str:
        """A digest that changes whenever the package would, though no file is read for it."""
        described = [
            (path, each, isinstance(each, Item) and each.source and Identity.of(each.source))
            for path, each in sorted(self.entries.items())
        ]
        return hashlib.sha256(ascii(described).encode()).hexdigest()


class Survey:
    """What the host has for one recipe. Raises NotInstalledError if a part is missing."""

    def __init__(self, recipe: Recipe, env: Mapping[str, str] = os.environ) -> None:
        self.recipe = recipe
        self.values = dict(env)
        search = host.filled(recipe.search, self.values)
        self.folders = [*filter(None, env.get("LD_LIBRARY_PATH", "").split(":")), *search]
        self.provides: dict[str, str] = {}
        self.libraries = [self.library(pattern) for pattern in recipe.libraries]
        if self.libraries:
            real = os.path.realpath(self.libraries[0])
            self.values |= {"library": real, "libdir": os.path.dirname(real)}
            self.values["prefix"] = host.prefix_of(real)
            beside = [os.path.dirname(self.libraries[0]), *self.folders]
            optional = (host.find_library(each, beside) for each in recipe.optional_libraries)
            self.libraries += filter(None, optional)
        if recipe.program or recipe.programs:
            self.find_program([*search, *os.get_exec_path()])
        for name, candidates in recipe.folders.items():
            self.values[name] = self.folder(host.filled(candidates, self.values))

    def lack(self, what: str) -> NotInstalledError:
        return NotInstalledError(
            f"cannot build {self.recipe.name}: this host has no {what}",
            f"{self.recipe.install}; or pull or import the package",
        )

    def library(self, pattern: str) -> str:
        if not (path := host.find_library(pattern, self.folders)):
            raise self.lack(pattern.removesuffix(".[0-9]*"))
        return path

    def find_program(self, folders: list[str]) -> None:
        names, needs = self.recipe.programs or (self.recipe.program,), self.recipe.program_needs
        found = (host.find_program(name, needs, folders) for name in names)
        if not (path := next(filter(None, found), None)):
            raise self.lack(f"program {names[0]}" + (needs and f" that uses {needs}"))
        real = Path(path).resolve()
        self.values |= {"command": os.path.basename(path), "path": str(real), "file": real.name}
        self.values["prefix"] = str(real.parent.parent)
        self.provides[self.values["command"]] = self.values["path"]

    def folder(self, candidates: list[str]) -> str:
        for folder, _, mark in (each.rpartition(":") for each in candidates):
            if os.path.isfile(os.path.join(folder, mark)):
                return os.path.realpath(folder)
        raise self.lack(" or ".join("/".join(each.rsplit(":", 1)) for each in candidates))

    def version(self, required: Sequence[Plan]) -> str:
        """A recipe that names no source for its version takes the version of its requirement."""
        if not self.recipe.version:
            return required[0].manifest.version if required else __version__
        for file, pattern in self.recipe.version:
            path = host.fill(file, self.values)
            if path and (version := host.find_version(path, pattern)):
                return version
        raise self.lack("file that gives its version")

    def text(self, text: str, values: Mapping[str, str] | None = None) -> str:
        return host.fill(text, values or self.values) or ""

    def gather(self, files: host.HostFiles) -> list[str]:
        """Adds all the recipe's files. Returns the paths of libraries that are loaded by name."""
        named = list(self.libraries)
        env = {"LD_LIBRARY_PATH": ":".join(self.folders)}
        literal = {name: glob.escape(value) for name, value in self.values.items()}
        plugins = [
            path
            for pattern in host.filled(self.recipe.plugins, literal)
            for path in sorted(glob.glob(pattern, recursive=True))
            if os.path.isfile(path) and not host.is_among(Path(path).name, self.recipe.without)
        ]
        for start in (*self.provides.values(), *self.libraries, *plugins):
            files.add(start)
            found = closure.resolve(os.path.realpath(start), env, "/")
            # A plug-in may count on a library that its program has loaded by then.
            for name, owner in found.missing if start not in plugins else ():
                raise self.lack(f"{name}, which {owner.path} needs")
            needed = {name for member in found.members for name in member.facts.needed}
            for member in found.members:
                files.add(member.path)
                files.add(os.path.join(os.path.dirname(member.path), member.name))
                named += [member.path] if os.path.basename(member.path) in needed else []
        for pattern in host.filled(self.recipe.files, literal):
            files.add_matches(pattern, self.recipe.without)
        for path, target in self.recipe.links.items():
            files.add_link(self.text(path), self.text(target))
        return named

    def run_file(self) -> bytes:
        quoted = {name: cmdline.quote(value) for name, value in self.values.items()}
        sets = {
            self.text(name): {"bootcmd": self.text(bootcmd, quoted), "env": env}
            for name, (bootcmd, env) in self.recipe.sets.items()
        }
        default = self.text(self.recipe.default_set)
        run = {"runtime": "native", "config_set": sets, "config_set_default": default}
        return package_yaml.to_yaml({key: value for key, value in run.items() if value})


def _own(tree: dict[str, Item], supplied: frozenset[str]) -> dict[str, Item]:
    """TREE without what is SUPPLIED, but with the folders above the rest."""
    own = {path: item for path, item in tree.items() if path not in supplied}
    for path in list(own):
        while (path := os.path.dirname(path)) != "/":
            own[path] = tree[path]
    return own


def plan(survey: Survey, required: Sequence[Plan]) -> Plan:
    """REQUIRED are the plans of the recipe's requirements, in its order."""
    recipe = survey.recipe
    files = host.HostFiles(recipe.name)
    named = survey.gather(files)
    supplied = frozenset[str]().union(*(each.supplied for each in required))
    own = _own(files.tree, supplied)
    folders = (os.path.dirname(path) for path in named if os.path.realpath(path) in own)
    manifest = Manifest(
        name=recipe.name,
        title=survey.text(recipe.title),
        author="osvhpc",
        version=survey.version(required),
        require=tuple(
            versions.requirement(text.format(version=versions.exactly(each.manifest.version)))
            for text, each in zip(recipe.require, required, strict=True)
        ),
        provides=survey.provides,
        features=recipe.features,
        environment={name: survey.text(value) for name, value in recipe.environment.items()},
        library_path=tuple(dict.fromkeys(map(os.path.realpath, folders))),
    )
    entries: dict[str, Item | bytes] = {**own, f"/{MANIFEST}": package_yaml.dump(manifest)}
    if recipe.sets:
        entries[f"/{RUN}"] = survey.run_file()
    return Plan(manifest, entries, supplied | set(own))

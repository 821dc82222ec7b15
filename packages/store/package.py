"""A package that is ready to use, in the store or in a maintainer's folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm import capstanfile, capstanignore, file_tree, package_yaml, run_yaml
from osvhpc.packages.mpm.capstanfile import Capstanfile
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import LOCK, MANIFEST, RUN, Manifest, Notify, silent
from osvhpc.packages.mpm.run_yaml import RunFile
from osvhpc.packages.mpm.versions import Requirement
from osvhpc.packages.mpm.yaml_keys import Keys
from osvhpc.packages.store.package_store import Stored

_UNNAMED = Manifest("app", "app", "unknown")


@dataclass(frozen=True)
class Package:
    manifest: Manifest
    run: RunFile | None
    root: Path
    """Its files on the host."""
    sha256: str | None = None
    """The digest of its .mpm; None for a folder."""
    release: str | None = None
    """The tag of the GitHub release that it was pulled from. See also `manifest.platform`."""
    template: Capstanfile | None = None
    """What a folder with no meta/ says of itself instead."""

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def requires(self) -> tuple[Requirement, ...]:
        """The package that its runtime implies, then those of its manifest."""
        implied = self.run.implied if self.run else None
        first = (Requirement(implied),) if implied and implied != self.name else ()
        return first + self.manifest.require

    def walk(self, notify: Notify) -> Iterator[tuple[str, Item]]:
        """What it puts in a guest."""
        if self.template:
            return self.template.walk(self.name, notify)
        rules = (
            capstanignore.of(["meta"])
            if self.sha256
            else capstanignore.read(self.root, self.name, notify)
        )
        return file_tree.walk(self.root, self.name, rules, notify)


def _read(path: Path, reader: Keys) -> yamlfile.YamlNode:
    if not path.is_file():
        raise UsageError(f"{path} is not a file", "make it one, or remove it")
    return yamlfile.read(path, reader.notify)


def _run(root: Path, reader: Keys) -> RunFile | None:
    return run_yaml.read(_read(root / RUN, reader), reader) if os.path.lexists(root / RUN) else None


def from_store(stored: Stored) -> Package:
    run = _run(stored.root, Keys(silent, own=False))
    return Package(stored.manifest, run, stored.root, stored.sha256, stored.release)


def from_folder(folder: Path, notify: Notify, *, unnamed: bool = False) -> Package:
    """With UNNAMED a folder needs no manifest, as when Capstan composes."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder", "name a package's folder")
    reader = Keys(notify, own=True)
    for name in (MANIFEST, RUN):
        if (short := (folder / name).with_suffix(".yml")).exists() and not (folder / name).exists():
            raise UsageError(f"{short} would not be read", f"rename it to {name}")
    if os.path.lexists(path := folder / capstanfile.FILE):
        if any(os.path.lexists(folder / name) for name in (MANIFEST, RUN)):
            notify(f"{path} is not read, since meta/ makes the folder a package")
        elif unnamed:
            template = capstanfile.read(_read(path, reader), folder, reader)
            return Package(_UNNAMED, template.run, folder.absolute(), template=template)
    if os.path.lexists(folder / MANIFEST):
        manifest = package_yaml.read(_read(folder / MANIFEST, reader), reader)
    elif unnamed:
        manifest = _UNNAMED
    else:
        raise UsageError(f"{folder} has no {MANIFEST}", "`osvhpc package init` makes one")
    return Package(manifest, _run(folder, reader), folder.absolute())


def entries(package: Package, notify: Notify) -> dict[str, Item | bytes]:
    """What the .mpm of a folder holds."""
    meta = file_tree.walk(package.root / "meta", package.name, capstanignore.of([".*"]), notify)
    found: dict[str, Item | bytes] = {f"/meta{path}": item for path, item in meta}
    found |= package.walk(notify)
    found["/meta"] = Item("folder", None, None, False, package.name)
    found[f"/{MANIFEST}"] = package_yaml.dump(package.manifest)
    found.pop(f"/{LOCK}", None)
    found.pop(f"/{RUN}", None)
    if package.run:
        text = yamlfile.decode((package.root / RUN).read_bytes(), RUN)
        found[f"/{RUN}"] = text.replace("\r\n", "\n").encode()
    return found

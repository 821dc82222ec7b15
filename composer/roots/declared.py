"""A root made of ordinary packages: one, and all that it requires."""

from __future__ import annotations

import hashlib
import posixpath
from pathlib import Path

from osvhpc.composer.recipes import recipe_build
from osvhpc.composer.roots import builder, conversion, folders
from osvhpc.composer.roots.root_file import USUAL_PATH, Record
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.resolve import tree_merge
from osvhpc.packages.store import integrity, package_store


def convert(requirement: str, notify: Notify) -> Path:
    resolution = recipe_build.resolve([requirement], notify)
    packages = resolution.packages
    digest = hashlib.sha256(ascii([each.sha256 for each in packages]).encode()).hexdigest()

    def fill(root: builder.Builder) -> Record:
        for each in packages:
            if stored := package_store.find(each.name, each.sha256 or ""):
                integrity.require(stored)
        for path, item in sorted(tree_merge.merge(resolution, notify).items()):
            if item.source:
                folders.add_file(root, path, str(item.source))
            elif item.target:
                root.link(path, item.target)
            else:
                root.folder(path)
        provided = [path for each in packages for path in each.manifest.provides.values()]
        programs = dict.fromkeys([*map(posixpath.dirname, provided), USUAL_PATH])
        environment = {"PATH": ":".join(programs)}
        if resolution.library_path:
            environment["LD_LIBRARY_PATH"] = ":".join(resolution.library_path)
        return Record(digest, environment | resolution.environment, [], [])

    return conversion.cached(digest, builder.MOST_BYTES, fill)

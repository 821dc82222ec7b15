"""What a word given to `osvhpc package` names: a folder, a .mpm or a stored package."""

from __future__ import annotations

import os
from pathlib import Path

from osvhpc.cli import package_output as output
from osvhpc.cli.package_output import Row, notify
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import archive_reader, digests, versions
from osvhpc.packages.mpm.manifest import MANIFEST
from osvhpc.packages.resolve import recipe_catalog, resolver
from osvhpc.packages.store import importer, package
from osvhpc.packages.store.package_store import Stored


def is_path(word: str) -> bool:
    """A bare word is a name, unless a package's folder or a .mpm here is called so."""
    return (
        "/" in word
        or word in (".", "..")
        or word.endswith((".mpm", ".mpm.x86_64"))
        or os.path.lexists(os.path.join(word, MANIFEST))
    )


def stored(word: str) -> Stored:
    """The newest that fits the requirement WORD."""
    wanted = versions.requirement(word)
    found = resolver.available(wanted.name, notify)
    if not found and (modern := recipe_catalog.modern_name(wanted.name)):
        notify(f"{wanted.name} is a historic name; using {modern}")
        return stored(modern)
    for each in found:
        if wanted.allows(each.version):
            return each
    reason, cure = resolver.absence(wanted, [each.version for each in found])
    if not found and recipe_catalog.find(wanted.name):
        cure = f"`osvhpc package build {wanted.name}` makes it from this host's files"
    raise OsvhpcError(reason, cure)


def _contents(sizes: list[int]) -> Row:
    return {"files": len(sizes), "unpacked_size": sum(sizes)}


def _described(found: package.Package) -> Row:
    sizes = [item.source.stat().st_size for _, item in found.walk(notify) if item.source]
    return output.run_row(found.run) | _contents(sizes)


def description(word: str) -> Row:
    if not is_path(word):
        kept = stored(word)
        return output.stored_row(kept) | _described(package.from_store(kept))
    path = Path(word)
    if path.is_dir():
        folder = package.from_folder(path, notify)
        return folder.manifest.to_json() | {"sha256": None, "size": None} | _described(folder)
    contents = archive_reader.examine(importer.check_file(path), path, notify)
    sizes = [size for name, (_, size) in contents.files.items() if not name.startswith("/meta/")]
    identity = {"sha256": digests.digest(path), "size": path.stat().st_size}
    return contents.manifest.to_json() | identity | output.run_row(contents.run) | _contents(sizes)

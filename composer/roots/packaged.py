"""Roots as packages.

A root's package holds its root file alone, so it is published, pulled and pinned like any other.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from osvhpc.composer.roots import builder, conversion, sources
from osvhpc.composer.roots.root_file import BadRootError, RootFile, UnfitError
from osvhpc.core.config import settings
from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm import archive_reader, package_yaml, versions
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import MANIFEST, Manifest, Notify
from osvhpc.packages.remote import image_names
from osvhpc.packages.store import importer, package_store
from osvhpc.packages.store.package_store import Stored

if TYPE_CHECKING:
    from osvhpc.packages.remote.download import Progress

REGISTRY = image_names.SCHEME
_TOO_LARGE = f"it is larger than a package may be, {archive_reader.MAX_BYTES >> 30} GiB"
_LARGE_CURE = "give its archive or SIF file as root="


def _store(root: RootFile, manifest: Manifest, origin: str, notify: Notify) -> Stored:
    if os.fstat(root.fd).st_size >= archive_reader.MAX_BYTES:
        raise BadRootError(manifest.name, _TOO_LARGE, _LARGE_CURE)
    entries: dict[str, Item | bytes] = {
        f"/{MANIFEST}": package_yaml.dump(manifest),
        f"/{sources.IN_PACKAGE}": Item("file", Path(root.path), None, False, manifest.name),
    }
    return importer.add_entries(entries, manifest.name, origin, notify)


def add(source: str, name: str | None, version: str, author: str, notify: Notify) -> Stored:
    name = name or re.sub(
        r"(\.(tar|tgz|gz|xz|zst|bz2|sif|sq\w+))+$", "", Path(source).resolve().name
    )
    if not (versions.is_name(name) and versions.is_version(version)):
        raise UsageError(
            f"{name!r} {version!r} is not a package's name and version",
            "give --name, of letters, digits and . _ + -",
        )
    root = sources.of_path(source, settings.load(held=False).cache_size, notify)
    return _store(root, Manifest(name, f"The root {name}", author, version), "import", notify)


def pull(text: str, progress: Progress, notify: Notify) -> Stored:
    """The package has the image's last name, and its tag as the version."""
    from osvhpc.packages.remote import oci_documents, registry

    image = image_names.read(text)
    name, version = sources.package_name(image), image.tag or image.digest.partition(":")[2][:12]
    manifest = Manifest(name, str(image), image.host, version[: versions.LONGEST])
    try:
        remote = registry.look_up(image)
        for stored in package_store.current(name):
            if stored.manifest == manifest and sources.of_stored(stored).record.digest == remote.id:
                return stored
        if sum(layer.size for layer in remote.layers) > archive_reader.MAX_BYTES:
            raise UnfitError(_TOO_LARGE, _LARGE_CURE)
        with package_store.staging() as scratch:
            (layout := scratch / "layout").mkdir()
            remote.write_layout(layout, progress)
            conversion.write_image(layout.resolve(), scratch / "root")
            return _store(RootFile(str(scratch / "root")), manifest, str(image), notify)
    except oci_documents.ForeignError as error:
        raise BadRootError(text, str(error), builder.OTHER_ARCHITECTURE) from None
    except (ValueError, RecursionError) as error:
        raise BadRootError(text, str(error), "try again, or tell the registry's owner") from None
    except UnfitError as error:
        raise BadRootError(text, *error.args) from None

"""Capstan's own repository, ~/.capstan, which is read and never written."""

from __future__ import annotations

import os
from pathlib import Path

from osvhpc.core import cache, records
from osvhpc.core.config import yamlfile
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.packages.mpm import archive_reader, digests, package_yaml, versions
from osvhpc.packages.mpm.manifest import Manifest, Notify, silent
from osvhpc.packages.mpm.yaml_keys import Keys
from osvhpc.packages.store import importer, package_store
from osvhpc.packages.store.package_store import Stored


def _folder() -> Path:
    return Path(os.environ.get("CAPSTAN_ROOT") or os.path.expanduser("~/.capstan"), "packages")


def archive_of(name: str) -> Path:
    return _folder() / f"{name}.mpm"


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.mpm") if versions.is_name(path.stem))


def sha256(name: str) -> str:
    path = archive_of(name)
    identity = Identity.of(path)

    def make(target: Path) -> None:
        identity.settle()
        target.write_text(digests.digest(path))

    return cache.cached("digests", (str(path), identity), make).read_text()


def manifest(name: str) -> Manifest:
    """From the small file beside the archive, if it is there."""
    beside = _folder() / f"{name}.yaml"
    if beside.is_file():
        return package_yaml.read(yamlfile.read(beside, silent), Keys(silent, own=False))
    return archive_reader.examine(
        importer.check_file(archive_of(name)), archive_of(name), silent
    ).manifest


def adopt(name: str, notify: Notify) -> Stored | None:
    """Capstan's package of that name, unpacked into the store the first time it is used."""
    if not os.path.isfile(path := archive_of(name)):
        return None
    try:
        return package_store.find(name, sha256(name)) or importer.add_archive(
            path, package_store.CAPSTAN, notify, name
        )
    except (records.NewerError, records.DamagedError):
        raise
    except OsvhpcError as error:  # Capstan keeps failed downloads as packages
        notify(f"passed over: {error.message}")
        return None

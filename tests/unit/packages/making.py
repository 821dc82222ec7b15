"""Packages and archives for tests."""

import gzip
import io
import os
import tarfile
from pathlib import Path

from osvhpc.composer.recipes import recipe_build
from osvhpc.core import places
from osvhpc.core.config import yamlfile
from osvhpc.packages.mpm import package_yaml, run_yaml
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.mpm.yaml_keys import Keys
from osvhpc.packages.store import importer, package


def manifest_text(name, version="", require=(), more=""):
    lines = "".join(f"- {each}\n" for each in require)
    return f"name: {name}\ntitle: T\nauthor: A\nversion: {version}\nrequire:\n{lines}{more}"


def folder(parent, name, version="", require=(), files=None, run=None, more=""):
    """In FILES, a Path is a link's target and None is an empty folder."""
    root = parent / f"{name}-{version}-{len(list(parent.iterdir()))}"
    contents = {"meta/package.yaml": manifest_text(name, version, require, more), **(files or {})}
    for path, content in (contents | ({"meta/run.yaml": run} if run else {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            (root / path).mkdir()
        elif isinstance(content, Path):
            (root / path).symlink_to(content)
        else:
            (root / path).write_text(content)
    return root


def put(root):
    entries = package.entries(package.from_folder(root, silent), silent)
    return importer.add_entries(entries, root, "import", silent)


def member(name, data=b"", kind=tarfile.REGTYPE, target="", size=None):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.size = kind, target, len(data) if size is None else size
    return header.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE)


def link(name, target):
    return member(name, kind=tarfile.SYMTYPE, target=target)


def tar(*members, name="foreign", version="1", require=(), more=""):
    """As Capstan writes one: with absolute names, the first of them `/`."""
    manifest = manifest_text(name, version, require, more).encode()
    start = member("/", kind=tarfile.DIRTYPE) + member("/meta/package.yaml", manifest)
    return start + b"".join(members) + bytes(2 * tarfile.BLOCKSIZE)


def mpm(*members, **manifest):
    return gzip.compress(tar(*members, **manifest), 1, mtime=0)


def unpacked(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {each.name: each.isfile() and archive.extractfile(each).read() for each in archive}


def snapshot(root=None):
    return {
        path: os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path(root or places.store()).rglob("*")
    }


def read_manifest(text, notify=silent, own=True):
    data = text if isinstance(text, bytes) else text.encode()
    return package_yaml.read(yamlfile.parse(data, "package.yaml"), Keys(notify, own))


def read_run(text, notify=silent, own=True):
    return run_yaml.read(yamlfile.parse(text.encode(), "run.yaml"), Keys(notify, own))


def resolve(root, notify=silent):
    return recipe_build.resolve(root, notify)


def labels(root):
    return [each.manifest.label for each in resolve(root).packages]

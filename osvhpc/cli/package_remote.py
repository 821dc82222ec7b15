"""The verbs of `osvhpc package` that deal with repositories."""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path

import click

from osvhpc.cli import package_output as output
from osvhpc.cli import package_subjects as subjects
from osvhpc.cli.package_output import notify
from osvhpc.composer.recipes import recipe_build
from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm import archive_reader, archive_writer
from osvhpc.packages.mpm.manifest import Manifest
from osvhpc.packages.remote import repository_index
from osvhpc.packages.store import importer, integrity, package, package_store

_from_option = click.option(
    "--from",
    "addresses",
    multiple=True,
    metavar="REPOSITORY",
    help="A folder, a web address, github:OWNER/REPOSITORY[@TAG] or s3://BUCKET. May be repeated.",
)


@click.command()
@click.argument("words", nargs=-1, metavar="[REQUIREMENT|FOLDER|docker://NAME]...")
@_from_option
def pull(words: tuple[str, ...], addresses: tuple[str, ...]) -> None:
    """Download packages and all that they require.

    For a FOLDER, by default this one, get what it requires or what its lock file pins. An image
    from a registry becomes a package that `--vm root=` takes.
    """
    from osvhpc.cli import progress  # these two are slow to import, and few verbs need them
    from osvhpc.composer.roots import packaged
    from osvhpc.packages.remote import package_pull

    images = [word for word in words if word.startswith(packaged.REGISTRY)]
    words = tuple(word for word in words or ["."] if word not in images)
    if addresses and not words:
        raise UsageError("--from is not for a registry's images", "write docker://HOST/NAME")
    remote = package_pull.Remote(addresses, notify)
    folders = [Path(word) for word in words if subjects.is_path(word)]
    wants = [word for word in words if not subjects.is_path(word)]
    done: list[package_store.Stored] = []
    try:
        with progress.downloads() as report:
            for_folders = (package_pull.pull_for(folder, remote, report) for folder in folders)
            roots = (packaged.pull(image, report, notify) for image in images)
            named = package_pull.pull(wants, remote, report)
            for stored in itertools.chain(roots, named, *for_folders):
                done.append(stored)
    finally:  # printed last, as progress bars redirect stdout to stderr
        for stored in done:
            output.announce("stored", stored.manifest.label, stored.sha256)


@click.command()
@click.argument("text", default="")
@_from_option
@output.json_option
def search(text: str, addresses: tuple[str, ...], as_json: bool) -> None:
    """List the packages in repositories that have TEXT in their names."""
    from osvhpc.packages.remote import package_pull

    remote = package_pull.Remote(addresses, notify)
    rows = [
        each.manifest.to_json()
        | {key: getattr(each, key) for key in ("name", "sha256", "size", "repository", "release")}
        for each in remote.search(text)
    ]
    columns = ("name", "version", "release", "repository", "title")
    output.table(rows, columns, as_json=as_json, if_empty=f"no such package in {remote}")


def _intact(stored: package_store.Stored) -> tuple[Manifest, Path]:
    integrity.require(stored)
    return stored.manifest, stored.archive


def _archive(word: str, scratch: Path) -> tuple[Manifest, Path]:
    if not subjects.is_path(word):
        return _intact(subjects.stored(word))
    path = Path(word)
    if path.is_dir():
        archive_writer.write(package.entries(package.from_folder(path, notify), notify), scratch)
        path = scratch
    return archive_reader.examine(importer.check_file(path), word, notify).manifest, path


def _requirements(word: str, manifest: Manifest) -> list[tuple[Manifest, Path]]:
    is_folder = subjects.is_path(word) and Path(word).is_dir()
    root = Path(word) if is_folder else [str(each) for each in manifest.require]
    found = recipe_build.resolve(root, notify).packages
    kept = (package_store.find(each.name, each.sha256) for each in found if each.sha256)
    return [_intact(each) for each in kept if each]


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="NAME|FOLDER|FILE.mpm...")
@click.option("--to", "folder", required=True, metavar="FOLDER", help="The repository's folder.")
@click.option("--with-requirements", is_flag=True, help="Publish all that they require too.")
@click.option("--replace", is_flag=True, help="Replace a version that has other contents.")
def publish(words: tuple[str, ...], folder: str, with_requirements: bool, replace: bool) -> None:
    """Add packages to a repository in a folder, which any web server can serve."""
    if "://" in folder or folder.startswith("github:"):
        raise UsageError("only a folder can be published to", "publish to one, then upload it")
    with tempfile.TemporaryDirectory() as scratch:
        archives: dict[Path, Manifest] = {}
        for number, word in enumerate(words):
            manifest, path = _archive(word, Path(scratch, f"{number}.mpm"))
            required = _requirements(word, manifest) if with_requirements else []
            archives |= {path: each for each, path in (*required, (manifest, path))}
        pairs = [(manifest, path) for path, manifest in archives.items()]
        for row in repository_index.publish(pairs, Path(folder), replace=replace):
            output.announce("published", row.manifest.label, row.sha256)

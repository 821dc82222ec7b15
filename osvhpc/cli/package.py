"""`osvhpc package`."""

from __future__ import annotations

import getpass
import os
import re
import shutil
import time
from pathlib import Path

import click

from osvhpc.cli import package_output as output
from osvhpc.cli import package_remote
from osvhpc.cli import package_subjects as subjects
from osvhpc.cli.package_output import Row, notify
from osvhpc.composer.recipes import recipe_build
from osvhpc.core import records
from osvhpc.core.config import yamlfile
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import replacing
from osvhpc.packages.mpm import archive_reader, archive_writer, digests, package_yaml, versions
from osvhpc.packages.mpm.manifest import MANIFEST, silent
from osvhpc.packages.mpm.yaml_keys import Keys
from osvhpc.packages.resolve import lockfile, recipe_catalog
from osvhpc.packages.store import capstan, importer, integrity, package, package_store

_PATH = click.Path(path_type=Path)


@click.group(
    "package", commands=[package_remote.pull, package_remote.search, package_remote.publish]
)
def command() -> None:
    """Make, get and list the packages that images are composed from."""


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


@command.command()
@click.argument("folder", type=_PATH, default=".")
@click.option("--name", "-n", help="By default, the folder's name.")
@click.option("--title", "-t", help="By default, the package's name.")
@click.option("--author", "-a", help="By default, your user name.")
@click.option("--version", "-v", default="")
@click.option("--require", multiple=True, metavar="REQUIREMENT", help="May be repeated.")
@click.option("--platform", "-p", default="", help="What it was built on, or for.")
def init(folder: Path, require: tuple[str, ...], **given: str | None) -> None:
    """Make FOLDER, by default this one, a package."""
    path = folder / MANIFEST
    if os.path.lexists(path):
        raise UsageError(f"{path} is there already", "edit it, or remove it first")
    name = given["name"] or re.sub(r"[^\w.+-]+", "-", folder.resolve().name).strip(".+-")
    values = given | {"name": name, "title": given["title"] or name}
    values["author"] = given["author"] or _user()
    values["created"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    if re.search("[\ud800-\udfff]", "".join(filter(None, values.values()))):
        raise UsageError("an option is not UTF-8 text", "check the terminal's encoding")
    place = "the command line"
    nodes = {key: yamlfile.YamlNode(value, place) for key, value in values.items()}
    nodes["require"] = yamlfile.YamlNode(
        [yamlfile.YamlNode(each, place) for each in require], place
    )
    manifest = package_yaml.read(yamlfile.YamlNode(nodes, place), Keys(notify, own=True))
    with replacing(path) as partial:
        partial.write_bytes(package_yaml.dump(manifest))
    click.echo(f"wrote {output.plain(path)}")


def _build_folder(folder: Path, target: Path | None) -> None:
    found = package.from_folder(folder, notify)
    target = target or folder / f"{found.name}.mpm"
    real = target.resolve()
    entries = package.entries(found, notify)
    if real.is_relative_to(folder.resolve()):
        entries.pop(f"/{real.relative_to(folder.resolve())}", None)
    with replacing(target) as partial:
        archive_writer.write(entries, partial)
        archive_reader.examine(partial, folder, silent, made_here=True)
    output.announce("built", str(target), digests.digest(target))


@command.command()
@click.argument("word", default=".", metavar="[FOLDER|RECIPE]")
@click.option("--output", "-o", "target", type=click.Path(dir_okay=False, path_type=Path))
def build(word: str, target: Path | None) -> None:
    """Pack FOLDER into FOLDER/NAME.mpm, or build a RECIPE into the store.

    Recipes are made from this host's software: `list --recipes` names them.
    """
    name = recipe_catalog.modern_name(word) or word
    if subjects.is_path(word) or (os.path.isdir(word) and not recipe_catalog.find(name)):
        _build_folder(Path(word), target)
        return
    if name != word:
        notify(f"{word} is a historic name; using {name}")
    built = recipe_build.build(name, notify)
    for stored in built:
        output.announce("stored", stored.manifest.label, stored.sha256)
    if target:
        integrity.require(built[-1])
        with replacing(target) as partial:
            shutil.copyfile(built[-1].archive, partial)


@command.command("import")
@click.argument("paths", nargs=-1, type=_PATH, metavar="[FOLDER|FILE.mpm]...")
@click.option("--root", metavar="SOURCE", help="Store this image or root folder as a package.")
@click.option("--name", "-n", help="For --root. By default, the source's name.")
@click.option("--version", "-v", default="", help="For --root.")
def import_(paths: tuple[Path, ...], root: str | None, name: str | None, version: str) -> None:
    """Store packages from folders, by default this one, or from .mpm files."""
    if paths if root else name or version:
        raise UsageError("--name and --version go with --root, and it with no other path")
    if root:
        from osvhpc.composer.roots import packaged

        stored = packaged.add(root, name, version, _user(), notify)
        output.announce("stored", stored.manifest.label, stored.sha256)
        return
    for path in paths or [Path()]:
        if path.is_dir():
            entries = package.entries(package.from_folder(path, notify), notify)
            stored = importer.add_entries(entries, path, "import", silent)
        else:
            stored = importer.add_archive(path, "import", notify)
        output.announce("stored", stored.manifest.label, stored.sha256)


def _rows(name: str, every_build: bool) -> list[Row]:
    current = package_store.current(name)
    kept = package_store.builds(name) if every_build else current
    rows = [output.stored_row(each) | {"replaced": each not in current} for each in kept]
    if (path := capstan.archive_of(name)).is_file():
        place = {
            "origin": package_store.CAPSTAN,
            "release": None,
            "archive": str(path),
            "replaced": False,
        }
        identity = {"name": name, "sha256": capstan.sha256(name), "size": path.stat().st_size}
        try:
            rows.append(capstan.manifest(name).to_json() | identity | place)
        except OsvhpcError as error:
            notify(f"passed over: {error.message}")
    return rows


@command.command("list")
@click.option("--all", "every_build", is_flag=True, help="Also the builds that were replaced.")
@click.option("--recipes", "of_recipes", is_flag=True, help="List the recipes instead.")
@output.json_option
def list_(every_build: bool, of_recipes: bool, as_json: bool) -> None:
    """List the stored packages, and those in ~/.capstan."""
    rows: list[Row] = []
    if of_recipes:
        rows = [{"name": each.name, "title": each.title} for each in recipe_catalog.recipes()]
        output.table(rows, ("name", "title"), as_json=as_json, if_empty="no recipes")
        return
    for name in sorted({*package_store.names(), *capstan.names()}):
        try:
            rows += _rows(name, every_build)
        except records.DamagedError as error:
            notify(f"{error.message}: {error.hint}")
    columns = ("name", "version", "sha256", "origin", *["replaced"] * every_build, "title")
    empty = "no packages; get some with `osvhpc package build`, `import` or `pull`"
    output.table(rows, columns, as_json=as_json, if_empty=empty)


@command.command()
@click.argument("word", default=".", metavar="[NAME|FOLDER|FILE.mpm]")
@output.json_option
def describe(word: str, as_json: bool) -> None:
    """Show a package's manifest, sets and size."""
    output.details(subjects.description(word), as_json=as_json)


@command.command()
@click.argument("folder", type=_PATH, default=".")
def lock(folder: Path) -> None:
    """Pin the newest builds that FOLDER can use, in its meta/package.lock."""
    package.from_folder(folder, silent)
    required = recipe_build.resolve(folder, notify, locked=False).packages
    lockfile.write(folder, required)
    for each in required:
        if each.sha256:
            output.announce("locked", each.manifest.label, each.sha256)


def _remove(wanted: versions.Requirement) -> None:
    name = wanted.name
    try:
        found = [each for each in package_store.builds(name) if wanted.allows(each.version)]
    except records.DamagedError:
        if wanted.clauses:
            raise
        package_store.remove(package_store.root() / name)
        click.echo(f"removed {name}")
        return
    in_capstan = f"{capstan.archive_of(name)} stays: osvhpc never writes there"
    if not found:
        cure = in_capstan if name in capstan.names() else "`osvhpc package list` shows what is"
        raise OsvhpcError(f"{wanted} is not in the store", cure)
    for each in found:
        package_store.remove(each.folder)
        output.announce("removed", each.manifest.label, each.sha256)
    if name in capstan.names():
        notify(in_capstan)


@command.command()
@click.argument("words", nargs=-1, metavar="REQUIREMENT...")
@click.option("--replaced", is_flag=True, help="Remove the builds that only lock files can use.")
def remove(words: tuple[str, ...], replaced: bool) -> None:
    """Take out of the store every version that fits, such as `app` or `app<2`."""
    if not (words or replaced):
        raise UsageError("nothing is named", "give a package's name, or --replaced")
    for wanted in list(map(versions.requirement, words)):
        _remove(wanted)
    for name in package_store.names() if replaced else ():
        builds = package_store.builds(name)
        current = package_store.current(name)
        for each in builds:
            if each not in current:
                package_store.remove(each.folder)
                output.announce("removed", each.manifest.label, each.sha256)

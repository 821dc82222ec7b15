"""`vmgr`: the site's settings and images, and the user's suspended jobs."""

from __future__ import annotations

import json
import os
import re
import sysconfig
import time
from importlib import resources
from pathlib import Path

import click

from osvhpc import __version__
from osvhpc.batch import pool
from osvhpc.cli.main import guarded
from osvhpc.composer.roots import root_file, sources
from osvhpc.core import places
from osvhpc.core.config import limits, settings
from osvhpc.core.config.options import SECTIONS, NfsMount
from osvhpc.core.errors import UsageError
from osvhpc.guests import boot_disks
from osvhpc.job.state import saves


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="vmgr (osvhpc) %(version)s")
def vmgr() -> None:
    """Show the site's settings, and manage its images and your suspended jobs."""


@vmgr.group()
def show() -> None:
    """Show settings, images or suspended jobs."""


@vmgr.group()
def delete() -> None:
    """Delete an image or suspended jobs."""


def _data(name: str) -> str:
    return resources.files("osvhpc").joinpath(f"data/{name}").read_text()


def _yaml(key: str, value: object) -> str:
    if isinstance(value, NfsMount):
        return _yaml(key, " ".join(value).strip())
    if isinstance(value, tuple):
        return f"[{', '.join(_yaml(key, item) for item in value)}]"
    text = "" if value is None else limits.shown(key, value)
    is_plain = re.fullmatch(r"[\w/.+-]*", text) and text.lower() not in ("null", "-")
    return text if is_plain else json.dumps(text, ensure_ascii=False)


@show.command("config")
def show_config() -> None:
    """The settings in force for you, as a config file."""
    chosen = settings.load()
    click.echo(f"# From {places.site_settings()}, {places.user_settings()} and the environment.")
    click.echo(f"format: {settings.FORMAT}")
    for section, keys in SECTIONS.items():
        record, indent = (getattr(chosen, section), "  ") if section else (chosen, "")
        click.echo(f"{section}:\n" if section else "", nl=False)
        for key in keys:
            click.echo(os.fsencode(f"{indent}{key}: {_yaml(key, getattr(record, key))}".rstrip()))
    click.echo("limits:")
    for limit in chosen.limits:
        ends = "..".join(_yaml(limit.key, end) for end in (limit.least, limit.most))
        shown = _yaml(limit.key, limit.allowed) if limit.allowed else ends
        click.echo(os.fsencode(f"  {limit.key}: {shown}"))


@show.command("example")
def show_example() -> None:
    """A site's config file to start from."""
    click.echo(_data("config.yaml"), nl=False)


@show.command("modulefile")
def show_modulefile() -> None:
    """A module file for this installation."""
    folder = re.sub(r'[\\"$\[\]]', r"\\\g<0>", sysconfig.get_path("scripts"))
    click.echo(_data("modulefile").replace("@BIN@", folder), nl=False)


def _pool() -> Path:
    return pool.folder(settings.of_site().cloud.image_pool)


def _size(size: int) -> str:
    return f"{-(-size >> 20)} MiB"


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


@show.command("images")
def show_images() -> None:
    """The images in the site's pool."""
    found = pool.images(_pool())
    width = max((len(image.name) for image in found), default=0)
    for image in found:
        size, text = _size(image.stat().st_size), pool.description(image).partition("\n")[0]
        click.echo(f"{image.name:{width}}  {size:>10}  {text}".rstrip())
    if not found:
        click.echo("no images; `vmgr add IMAGE` adds one", err=True)


@show.command("image")
@click.argument("name")
def show_image(name: str) -> None:
    """One image."""
    image = pool.find(_pool(), name)
    status = image.stat()
    form = "root" if root_file.is_root_file(str(image)) else boot_disks.format_of(image)
    click.echo(f"path: {image}\nformat: {form}\nsize: {_size(status.st_size)}")
    click.echo(f"added: {_date(status.st_mtime)}\ndescription: {pool.description(image)}")


@show.command("suspended")
def show_suspended() -> None:
    """Your jobs that have a saved state."""
    found = saves.listed()
    width = max((len(save.job) for save in found), default=0)
    for save in found:
        names = " ".join(guest["name"] for guest in save.guests)
        click.echo(f"{save.job:{width}}  {_date(save.saved_at)}  {_size(save.size):>10}  {names}")
    if not found:
        click.echo("no suspended jobs", err=True)


def _writable_pool() -> Path:
    if (folder := _pool()).exists() and not os.access(folder, os.W_OK):
        raise UsageError(f"you may not change the pool {folder}", "ask an administrator")
    return folder


def _store(source: Path, *, is_root: bool) -> Path:
    """A root is stored as its root file, which no user then has to prepare."""
    folder = _writable_pool()
    if is_root:
        root = sources.of_path(str(source), settings.of_site().cache_size, lambda _: None)
        return pool.store(folder, Path(root.path), source.absolute().name)
    boot_disks.require_bootable(source.absolute())
    pool.require_whole(source, boot_disks.format_of(source))
    return pool.store(folder, source, source.name)


@vmgr.command()
@click.argument("image", type=click.Path(exists=True, path_type=Path))
@click.argument("text", default="")
@click.option("--root", is_flag=True, help="It is a container image or a root folder, for root=.")
def add(image: Path, text: str, root: bool) -> None:
    """Copy IMAGE into the pool, described by TEXT."""
    if image.is_dir() and not root:
        raise UsageError(f"{image} is a folder", "give --root if it is a root")
    if (_pool() / image.name).exists():
        raise UsageError(f"the pool already has {image.name}", "replace it with `vmgr update`")
    pool.describe(stored := _store(image, is_root=root), text)
    click.echo(f"added {stored.name}")


@vmgr.command()
@click.argument("image")
@click.argument("text")
def update(image: str, text: str) -> None:
    """Describe IMAGE anew. If it is a path with a slash, that file replaces the pool's."""
    stored = pool.find(_writable_pool(), os.path.basename(image))
    if "/" in image:
        stored = _store(Path(image), is_root=root_file.is_root_file(str(stored)))
    pool.describe(stored, text)
    click.echo(f"updated {stored.name}")


@delete.command("image")
@click.argument("name")
def delete_image(name: str) -> None:
    """Remove an image from the pool."""
    pool.delete(image := pool.find(_writable_pool(), name))
    click.echo(f"deleted {image.name}")


@delete.command("suspended")
@click.argument("jobs", nargs=-1)
@click.option("--all", "every", is_flag=True, help="Those of all your jobs.")
def delete_suspended(jobs: tuple[str, ...], every: bool) -> None:
    """Remove the saved states of JOBS, which can then never go on."""
    if bool(jobs) == every:
        raise UsageError("give the jobs' ids, or --all", "`vmgr show suspended` lists them")
    for job in jobs or [save.job for save in saves.listed()]:
        saves.delete(job)
        click.echo(f"deleted the saved state of {job}")


def main() -> None:
    with guarded():
        vmgr(prog_name="vmgr")

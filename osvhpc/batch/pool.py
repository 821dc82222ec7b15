"""The site's pool of images. Each may have a hidden file beside it, which describes it."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import TypedDict

from osvhpc.core import files, places, records, tools
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion

FORMAT = 1


class _Record(TypedDict):
    description: str


def folder(setting: str | None) -> Path:
    if not setting:
        raise UsageError(
            "this site has no pool of images",
            f"set image_pool under `cloud:` in {places.site_settings()}",
        )
    return Path(setting)


def images(pool: Path) -> list[Path]:
    return sorted(path for path in pool.glob("[!.]*") if path.is_file())


def find(pool: Path, name: str) -> Path:
    """By its whole name, or by that less its suffix."""
    known = images(pool)
    found = [path for path in known if path.name == name]
    found = found or [path for path in known if path.stem == name]
    if len(found) > 1:
        raise UsageError(f"{len(found)} images are named {name}", f"write {found[0].name}, say")
    if not found:
        hint = suggestion(name, [path.name for path in known]) if known else "it is empty"
        raise UsageError(f"the pool has no image named {name}", hint)
    return found[0]


def _record(image: Path) -> Path:
    return image.with_name(f".{image.name}.json")


def description(image: Path) -> str:
    with contextlib.suppress(OSError, OsvhpcError), records.reading(image, ""):
        return records.load(_record(image).read_bytes(), _Record, image, FORMAT)["description"]
    return ""


def describe(image: Path, text: str) -> None:
    with files.replacing(_record(image)) as partial:
        partial.write_text(json.dumps({"format": FORMAT, "description": text}))
        partial.chmod(0o644)


def require_whole(source: Path, form: str) -> None:
    info = tools.run(
        ["qemu-img", "info", "-U", "-f", form, "--output=json", source.absolute()], "qemu-utils"
    )
    if backing := json.loads(info).get("backing-filename"):
        raise UsageError(
            f"{source} rests on {backing}, which would not be in the pool",
            "make it whole with `qemu-img convert -O qcow2`",
        )


def store(pool: Path, source: Path, name: str) -> Path:
    """Jobs that have the former image of that name open keep it."""
    if not re.fullmatch(r"\w[^\n]*", name):
        raise UsageError(f"an image cannot be named {name!r}", "start it with a letter")
    if not pool.exists():
        pool.mkdir(parents=True)
        pool.chmod(0o755)
    with files.replacing(pool / name) as partial:
        shutil.copyfile(source, partial)
        partial.chmod(0o644)
    return pool / name


def delete(image: Path) -> None:
    image.unlink()
    _record(image).unlink(missing_ok=True)

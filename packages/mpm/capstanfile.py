"""Reads a Capstanfile, with which Capstan describes an image in place of a package."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from osvhpc.core.config.yamlfile import YamlNode
from osvhpc.packages.mpm import capstanignore, file_tree
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.mpm.run_yaml import RunFile, RunSet
from osvhpc.packages.mpm.yaml_keys import Keys

FILE = "Capstanfile"
_SET = "default"
_KEYS = ("base", "cmdline", "build", "files", "rootfs", "rpm-base")
_USUAL_ROOT = "ROOTFS"


@dataclass(frozen=True)
class Capstanfile:
    base: YamlNode
    """It names a disk image."""
    run: RunFile
    sources: tuple[tuple[str, Path], ...]
    """Each path in the guest, and the host's file or folder for it. A later one wins."""

    def walk(self, package: str, notify: Notify) -> Iterator[tuple[str, Item]]:
        found: dict[str, Item] = {}
        for path, source in self.sources:
            if not source.is_dir():
                found[path] = Item("file", source, None, os.access(source, os.X_OK), package)
                continue
            found |= {path: Item("folder", None, None, False, package)} if path else {}
            inside = file_tree.walk(source, package, capstanignore.of([]), notify)
            found |= {path + name: item for name, item in inside}
        return iter(found.items())


def _source(node: YamlNode, folder: Path, text: str, build: str) -> Path:
    if not (os.path.isfile(path := folder / text) or os.path.isdir(path)):
        cure = f"run `{build}` in {folder} first" if build else "build it first, or mend the path"
        raise node.fail(f"there is no {path}", cure)
    return path.resolve()


def _files(given: YamlNode, folder: Path, build: str) -> Iterator[tuple[str, Path]]:
    for name, node in given.mapping("files").items():
        path, text = posixpath.normpath(f"/{name.lstrip('/')}").rstrip("/"), node.text(name)
        if not text:
            raise node.fail(f"{name} has no source", "write `/PATH/IN/IMAGE: path/here`")
        source = _source(node, folder, text.replace("&", posixpath.basename(path)), build)
        if name.endswith("/") and not source.is_dir():
            raise node.fail(f"{name} is a folder, and {text} a file", "give the file's whole path")
        yield path, source


def read(node: YamlNode, folder: Path, reader: Keys) -> Capstanfile:
    given = reader.read(node, f"the {FILE}", _KEYS, ("cmdline",))
    if given["rpm-base"].value:
        raise given["rpm-base"].fail(
            "osvhpc downloads no RPM", f"unpack it in {_USUAL_ROOT}, and remove rpm-base"
        )
    build, root = given["build"].text("build"), given["rootfs"].text("rootfs")
    sources = list(_files(given["files"], folder, build))
    if root or os.path.isdir(folder / _USUAL_ROOT):
        if not (source := _source(given["rootfs"], folder, root or _USUAL_ROOT, build)).is_dir():
            raise given["rootfs"].fail(f"{root} is not a folder", "list it under `files`")
        sources.insert(0, ("", source))
    if build:
        reader.notify(f"{given['build'].place}: `{build}` is not run; files are taken as they are")
    line = given["cmdline"]
    # To OSv a boot line is one line, but a set's file may hold several.
    bootcmd = " ".join(part.strip() for part in line.text("cmdline").splitlines())
    run = RunFile("native", {_SET: RunSet(bootcmd, None, {}, line.place)}, (_SET,), line.place)
    return Capstanfile(given["base"], run, tuple(sources))

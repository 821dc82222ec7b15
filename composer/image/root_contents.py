"""An image's contents from a root: a container image, a root folder or a conda environment."""

from __future__ import annotations

import os
import posixpath
import shutil
import stat
from pathlib import Path

from osvhpc.composer.elf import ldcache
from osvhpc.composer.image import contents
from osvhpc.composer.image.contents import Contents
from osvhpc.composer.roots import sources
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.composer.roots.root_file import RootFile
from osvhpc.packages.mpm import cmdline
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.remote import image_names
from osvhpc.packages.store import package_store

_MARKS = ("oci-layout", "conda-meta", ".singularity.d", "etc/os-release", "usr/lib/os-release")
_PROGRAMS = (b"\x7fELF", b"#!")
_SIF = b"#!/usr/bin/env run-singularity"
_NAME = "root"


def is_root(subject: str) -> bool:
    """And not a package's folder or a program."""
    if os.path.isdir(subject):
        marked = any(os.path.lexists(f"{subject}/{mark}") for mark in _MARKS)
        return marked and not os.path.lexists(f"{subject}/meta")
    if os.path.isfile(subject):
        with open(subject, "rb") as file:
            start = file.read(len(_SIF))
        return start == _SIF or not start.startswith(_PROGRAMS)
    stored = [] if "/" in subject or shutil.which(subject) else package_store.current(subject)
    is_stored = any((each.root / sources.IN_PACKAGE).exists() for each in stored)
    return is_stored or subject.startswith(image_names.SCHEME)


def of(root: RootFile, scratch: Path, notify: Notify) -> Contents:
    """Its files are copied to SCRATCH, which must last until the image is written."""
    found = contents.of_packages([], notify)
    for path, entry in root.walk():
        if stat.S_ISREG(entry.mode):
            if not (copy := scratch / str(entry.inode)).exists():
                with root.open(entry) as original, copy.open("wb") as file:
                    shutil.copyfileobj(original, file)
            # Not as executable: of a whole system, only the programs that are booted get checked.
            found.tree[path] = Item("file", copy, None, False, _NAME)
        elif stat.S_ISLNK(entry.mode):
            found.tree[path] = Item("link", None, root.target(entry), False, _NAME)
        else:
            found.tree[path] = Item("folder", None, None, False, _NAME)
    record = root.record
    for script in record.scripts:
        notify(f"{script} is not run in an image; give --env for what the program needs of it")
    libraries = ldcache.read(files=Mounted(root)).values()
    found.library_path = tuple(dict.fromkeys(map(posixpath.dirname, libraries)))
    found.environment = {name: v for name, v in record.environment.items() if name != "PATH"}
    found.path = tuple(filter(None, record.environment.get("PATH", "").split(":")))
    found.boot = " ".join(map(cmdline.quote, record.command))
    found.loose[_NAME] = record.digest[:12]
    return found

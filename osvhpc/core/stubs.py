"""Stubs for commands that only a guest has: mpirun starts nothing that it cannot find."""

from __future__ import annotations

import os

from osvhpc.core import places

_SCRIPT = """#!/bin/sh
echo "osvhpc: ${0##*/} is not on this host, only in an image or a stored package" >&2
exit 127
"""


def _root() -> str:
    return os.path.join(places.cache(), "stubs")


def folder(group: str) -> str:
    return os.path.join(_root(), "names", group)


def make(command: str, group: str = "") -> str:
    """The path of the stub for an absolute path, or for a name. That is in its GROUP's folder, or
    else alone in one."""
    from pathlib import Path

    from osvhpc.core.files import replacing

    place = "paths" if "/" in command else folder(group or command)
    if not (path := Path(_root(), place, os.path.normpath(command).lstrip("/"))).exists():
        with replacing(path) as partial:
            partial.write_text(_SCRIPT)
            partial.chmod(0o755)
    return str(path)


def is_stub(path: str) -> bool:
    return path.startswith(os.path.join(os.path.realpath(_root()), ""))


def meaning(word: str) -> str:
    """The command that the user gave, where WORD is what mpirun was given."""
    return word.removeprefix(os.path.join(_root(), "paths"))

"""How a job or a hook, which has neither our PATH nor our PYTHONPATH, starts this very osvhpc."""

from __future__ import annotations

import os
import sys

import osvhpc

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(osvhpc.__file__)))


def call(module: str, function: str, *, isolated: bool = False) -> list[str]:
    """The command that calls FUNCTION. ISOLATED keeps out all that the environment could add."""
    # `-c` puts the working directory on Python's path; nothing there may be imported.
    code = f"import sys; sys.path[:] = filter(None, [*sys.path, {ROOT!r}])"
    code += f"; from {module} import {function}; {function}()"
    return [sys.executable, *(["-I"] if isolated else []), "-c", code]


def command(*, isolated: bool = False) -> list[str]:
    """The command line of `osvhpc` itself. Installed hooks hold it, so its names cannot change."""
    return call("osvhpc.cli.main", "main", isolated=isolated)

"""Finding a program as a shell would, with a shell's statuses when that fails."""

from __future__ import annotations

import os

from osvhpc.core.errors import NotExecutableError, NotFoundError


def find_program(name: str, *, also_here: bool = False, first: str = "") -> str:
    """The real path of NAME. With ALSO_HERE the working directory comes last, as in mpirun.
    FIRST lists folders, with colons between them, to search before PATH."""
    searched = [*filter(None, first.split(":")), *os.get_exec_path(), *(["."] if also_here else [])]
    folders = [""] if "/" in name else searched
    present = [path for folder in folders if os.path.exists(path := os.path.join(folder, name))]
    for path in present:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.realpath(path)
    for path in present:
        if os.path.isfile(path):
            raise NotExecutableError(f"{path} is not executable", "chmod +x makes it so")
    if "/" in name:
        try:
            os.stat(name)
        except (FileNotFoundError, ValueError):
            pass
        except OSError as error:
            hint = "check each folder on its path, and their rights"
            raise NotExecutableError(f"{name}: {error.strerror}", hint) from None
        else:
            raise NotExecutableError(f"{name} is not a file", "name a program")
    raise NotFoundError(
        f"{name}: no such program", "check its spelling and PATH; a file here is ./NAME"
    )

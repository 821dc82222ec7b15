"""Finding a program as a shell would, with a shell's statuses when that fails."""

from __future__ import annotations

import os

from osvhpc.core.errors import NotExecutableError, NotFoundError


def find_program(
    name: str,
    *,
    also_here: bool = False,
    first: str = "",
    env: dict[str, str] | None = None,
    cwd: str = "",
) -> str:
    """The real path of NAME. With ALSO_HERE the working directory comes last, as in mpirun.
    FIRST lists folders, with colons between them, to search before PATH. ENV and CWD are for
    another process than this one."""
    searched = [*filter(None, first.split(":")), *os.get_exec_path(env), *["."] * also_here]
    paths = [os.path.join(folder, name) for folder in ([""] if "/" in name else searched)]
    files = [path for path in paths if os.path.isfile(os.path.join(cwd, path))]
    for path in files:
        if os.access(os.path.join(cwd, path), os.X_OK):
            return os.path.realpath(os.path.join(cwd, path))
    if files:
        raise NotExecutableError(f"{files[0]} is not executable", "chmod +x makes it so")
    if "/" in name:
        try:
            os.stat(os.path.join(cwd, name))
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

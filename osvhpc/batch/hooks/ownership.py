"""Whether root may run or believe a file."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from osvhpc.core.errors import OsvhpcError


def _is_ours_alone(path: Path, *, is_above: bool) -> bool:
    status = path.lstat()
    is_sticky = is_above and status.st_mode & stat.S_ISVTX
    writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)
    is_open = status.st_mode & writers and not is_sticky and not stat.S_ISLNK(status.st_mode)
    return status.st_uid in (0, os.geteuid()) and not is_open


def require_trusted(path: str) -> None:
    """Refuses PATH if another user could change it, or put something else in its place."""
    for spelling in (Path(os.path.abspath(path)), Path(os.path.realpath(path))):
        for each in (spelling, *spelling.parents):
            if not _is_ours_alone(each, is_above=each != spelling):
                raise OsvhpcError(
                    f"{each} can be changed by a user other than root, so hooks will not use it",
                    "give it to root, and take away others' right to write",
                )

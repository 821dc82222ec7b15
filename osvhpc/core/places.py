"""Where osvhpc keeps things. Paths are strings: pathlib would slow each rank proxy's start."""

from __future__ import annotations

import os
import stat

from osvhpc.core.errors import OsvhpcError

SHIMS_MARKER = ".osvhpc-shims"
"""A file of this name marks a folder of our shims, which must not be taken for the real thing."""


def _folder(variable: str, default: str, name: str) -> str:
    if home := os.environ.get("OSVHPC_HOME"):
        return os.path.join(os.path.abspath(home), name)
    base = os.environ.get(variable, "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser(default), "osvhpc")


def store() -> str:
    """What cannot be made again: kernels, packages and saves."""
    return _folder("XDG_DATA_HOME", "~/.local/share", "store")


def cache() -> str:
    """What can be made again."""
    return _folder("XDG_CACHE_HOME", "~/.cache", "cache")


def logs() -> str:
    """Console logs of guests that failed."""
    return _folder("XDG_STATE_HOME", "~/.local/state", "logs")


def starters() -> str:
    """Programs that start ranks. Like the jobs' folders, all nodes see them."""
    return os.path.join(os.path.dirname(jobs()), "starters")


def jobs() -> str:
    """A folder for each job, which all its nodes must see."""
    return os.path.join(_folder("XDG_STATE_HOME", "~/.local/state", ""), "jobs")


def saves() -> str:
    """The saved states of jobs."""
    return os.path.join(store(), "saves")


def is_shim(path: str) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(os.path.realpath(path)), SHIMS_MARKER))


def user_settings() -> str:
    return os.path.join(_folder("XDG_CONFIG_HOME", "~/.config", ""), "config.yaml")


def site_settings() -> str:
    return os.environ.get("OSVHPC_SITE_CONFIG") or "/etc/osvhpc/config.yaml"


def running() -> str:
    """This user's private folder on this node, for sockets. Made if it is missing."""
    # Not XDG_RUNTIME_DIR: batch jobs inherit that from the submit host, where alone it exists.
    base = os.environ.get("OSVHPC_RUN_DIR") or "/tmp"
    path = os.path.join(os.path.abspath(base), f"osvhpc-{os.geteuid()}")
    try:
        os.mkdir(path, 0o700)
    except FileExistsError:
        status = os.lstat(path)
        if status.st_mode != stat.S_IFDIR | 0o700 | (status.st_mode & stat.S_ISGID) or (
            status.st_uid != os.geteuid()
        ):
            raise OsvhpcError(
                f"{path} is not a folder that you alone can use",
                "remove it, or set OSVHPC_RUN_DIR to another folder on this node",
            ) from None
    return path

"""Errors that a user can act on. Each names its cause, and carries the cure and an exit status."""

from __future__ import annotations

import os


class OsvhpcError(Exception):
    """osvhpc itself failed."""

    status = 125

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def render(self) -> str:
        """The lines to show on stderr."""
        text = f"osvhpc: {self.message}\n"
        return text + (f"osvhpc: {self.hint}\n" if self.hint else "")


class UsageError(OsvhpcError):
    """The command line or a setting is wrong."""

    status = 2


class NotExecutableError(OsvhpcError):
    """The program is there but cannot be run."""

    status = 126


class NotFoundError(OsvhpcError):
    """The program, or a library that it needs, is not there."""

    status = 127


def _deleted_working_folder() -> str | None:
    try:
        os.getcwd()
    except FileNotFoundError:
        return os.readlink("/proc/self/cwd").removesuffix(" (deleted)")
    return None


def from_os_error(error: OSError) -> OsvhpcError:
    """Words for a failure of the host that no closer code expected."""
    # The error of getcwd has no path, and that of a relative path blames the wrong thing.
    is_relative = isinstance(error, FileNotFoundError) and not str(error.filename).startswith("/")
    if is_relative and (folder := _deleted_working_folder()):
        return OsvhpcError(
            f"the working folder {folder} has been deleted",
            "change to a folder that exists; if this one was made again, enter it again",
        )
    place = f"{error.filename}: " if error.filename else ""
    return OsvhpcError(
        f"{place}{error.strerror or error}",
        "check that path's rights and free space; OSVHPC_HOME moves osvhpc's own folders",
    )


def suggestion(word: str, choices: list[str]) -> str:
    """A hint for a mistyped word."""
    import difflib

    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use one of: {', '.join(choices)}"

"""Restored guests know their first agent's folders by their paths, so those are made here too."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.state import saved_ranks
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.job.state.saves import Save


class _Use(NamedTuple):
    folder: Path
    lock: int
    save: Path
    made: set[str]


_uses: list[_Use] = []
"""Where each of a node's guests has a launcher's daemon, each is restored apart."""


def _lock(folder: Path) -> int:
    """As its agent did, against a sweep."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as unless_locked:
            unless_locked.callback(os.close, fd := os.open(folder, os.O_RDONLY))
            if os.fstat(fd).st_uid != os.getuid():
                raise PermissionError(0, "it is another user's")
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            unless_locked.pop_all()
    except OSError as error:
        raise OsvhpcError(
            f"the saved guests need {folder} on {socket.gethostname()}: {error.strerror}",
            "restore the job on another node, or once the job that has it has ended",
        ) from None
    return fd


@contextlib.contextmanager
def taken_over(own: RunFolder, host: saved_ranks.Host, save: Save) -> Iterator[set[str]]:
    """Gives the paths of the files that have been put back there from SAVE."""
    folder, lock = Path(host.folder), -1
    others = [use for use in _uses if use.folder == folder]
    made = next((use.made for use in others if use.save == save.folder), set())
    with contextlib.ExitStack() as stack:
        if folder != own.folder:
            stack.callback(os.close, lock := os.dup(others[0].lock) if others else _lock(folder))
            own.reclaim_later(folder)
        if host.session and not os.path.lexists(host.session):
            with contextlib.suppress(OSError):  # Slurm's is in a folder of root's
                Path(host.session).mkdir(0o700, parents=True)
                own.reclaim_later(Path(host.session))
        _uses.append(use := _Use(folder, lock, save.folder, made))
        stack.callback(_uses.remove, use)
        yield made

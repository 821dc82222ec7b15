"""Each agent's private folder on its node, which is removed however the agent ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from osvhpc.core import places
from osvhpc.core.files import short_name
from osvhpc.job.protocol.rendezvous import SUFFIX, has_listener

_SOCKET_SECONDS = 3600  # a one-shot agent listens only until all its ranks have connected
# In a session of its own, it outlives a batch system's SIGKILL. Paths come with NULs between.
_CLEANER = "trap '' HUP INT QUIT TERM USR1 USR2 XCPU; exec xargs -0 rm -rf --"


@contextlib.contextmanager
def _held(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, how)
        yield
    finally:
        os.close(fd)


def _is_abandoned(socket_path: Path, seconds: float) -> bool:
    if time.time() - socket_path.stat().st_mtime < seconds:
        return False
    with socket.socket(socket.AF_UNIX) as connection, short_name(socket_path) as name:
        return not has_listener(connection, name)


def _sweep(running: Path, socket_seconds: float) -> list[Path]:
    removed = []
    for path in running.iterdir():
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            if path.name.startswith("job-"):
                with _held(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(path, ignore_errors=True)
                    removed.append(path)
            elif path.suffix == SUFFIX and _is_abandoned(path, socket_seconds):
                path.unlink()
                removed.append(path)
    return removed


def sweep() -> list[Path]:
    """Removes what agents that are gone left on this node, and says what that was."""
    with _held(running := Path(places.running())):
        return _sweep(running, 0)


class RunFolder:
    """The agent's lock on the folder shows that it lives."""

    def __init__(self) -> None:
        running = Path(places.running())
        self.folder = running / f"job-{os.getpid()}"
        self._paths: list[Path] = []
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        self.reclaim_later(self.folder)
        self._lock = contextlib.ExitStack()
        with _held(running):
            _sweep(running, _SOCKET_SECONDS)
            self.folder.mkdir(0o700)
            self._lock.enter_context(_held(self.folder))

    def reclaim_later(self, path: Path) -> None:
        """Call it before making PATH."""
        assert self._cleaner.stdin
        self._paths.append(path)
        with contextlib.suppress(OSError):  # then the next job sweeps up
            self._cleaner.stdin.write(os.fsencode(path) + b"\0")

    def close(self) -> None:
        for path in reversed(self._paths):
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                path.unlink()
        self._paths.clear()
        self._cleaner.kill()
        self._cleaner.wait()
        self._lock.close()

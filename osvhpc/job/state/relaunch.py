"""How a job's first agent tells the parent of an mpirun to start it again, after a move.

That parent imports this module, so it uses only the standard library."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_SUPERVISORS, _HOLD, _AGAIN = "supervisors", "relaunch.hold", "relaunch.again"


def _touch(*parts: str) -> None:
    os.close(os.open(os.path.join(*parts), os.O_WRONLY | os.O_CREAT, 0o600))


def _remove(*parts: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(*parts))
        return True
    return False


class Relaunch:
    """Both sides are on the job's first node. FOLDER is its ledger."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = os.fspath(folder)

    @contextlib.contextmanager
    def supervising(self) -> Iterator[None]:
        """Lasts while this process has an mpirun that it could start again."""
        os.makedirs(folder := os.path.join(self._folder, _SUPERVISORS), exist_ok=True)
        _touch(folder, str(os.getpid()))
        try:
            yield
        finally:
            _remove(folder, str(os.getpid()))

    def supervisors(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            names = os.listdir(os.path.join(self._folder, _SUPERVISORS))
            return sum(os.path.exists(f"/proc/{name}") for name in names)
        return 0

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Meanwhile the end of an mpirun is not the end of its line in the script."""
        _touch(self._folder, _HOLD)
        try:
            yield
        finally:
            _remove(self._folder, _HOLD)

    def is_held(self) -> bool:
        return os.path.exists(os.path.join(self._folder, _HOLD))

    def order(self) -> None:
        _touch(self._folder, _AGAIN)

    def is_ordered(self) -> bool:
        return os.path.exists(os.path.join(self._folder, _AGAIN))

    def take_order(self) -> bool:
        return _remove(self._folder, _AGAIN)

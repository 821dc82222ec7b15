"""A scratch folder beside a store, from which an item can move into the store in one step."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from osvhpc.core.files import PARTIAL, locked


@contextlib.contextmanager
def staging(store: Path) -> Iterator[Path]:
    import tempfile  # slow to import, and a launch only reads the stores

    with locked(store / ".lock") as alone:
        for abandoned in store.glob(f"{PARTIAL}*") if alone else ():
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=store) as folder:
            yield Path(folder)

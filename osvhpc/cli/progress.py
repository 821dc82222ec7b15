"""Progress bars, shown on a terminal only."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from osvhpc.packages.remote.download import Progress


@contextlib.contextmanager
def downloads() -> Iterator[Progress]:
    tasks: dict[str, bars.TaskID] = {}
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), disable=not sys.stderr.isatty()
    ) as shown:

        def update(name: str, done: int, total: int | None) -> None:
            if name not in tasks:
                tasks[name] = shown.add_task(name)
            shown.update(tasks[name], completed=done, total=total)

        yield update

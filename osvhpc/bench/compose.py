"""How long composing takes beside `cp`, how much memory it needs, and how it grows."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from osvhpc.composer.image import image_writer
from osvhpc.composer.recipes import recipe_build
from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.osv import composing
from osvhpc.packages.mpm.manifest import MANIFEST, Notify, silent

PACKAGE = "openfoam.simplefoam"
FEW_FILES = 1000
_FILES_TO_A_FOLDER = 100
_FILE_BYTES = 4096


@dataclass(frozen=True)
class Result:
    """Times are medians, in seconds, with the analysis cached."""

    image_bytes: int
    cp: float
    compose: float
    """From the folder to the finished image, in a process that has loaded osvhpc."""
    command: float
    """All of `osvhpc compose`, with Python's start."""
    peak_memory: int
    """Of that command."""
    few_files: float
    many_files: float
    """Ten times as many."""


def _command(words: Sequence[str | Path]) -> int:
    """Runs it, and gives its peak memory."""
    process = subprocess.Popen(words, stdin=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise OsvhpcError(f"{words[0]} ended with status {process.returncode}", "see its message")
    return usage.ru_maxrss * 1024


def _medians(works: Sequence[Callable[[], object]], output: Path, runs: int) -> list[float]:
    """The works take turns, so that a busy spell costs them all alike. The first turn warms up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(runs + 1):
        for work, own in zip(works, times, strict=True):
            output.mkdir()
            began = time.perf_counter()
            work()
            own.append(time.perf_counter() - began)
            shutil.rmtree(output)
    return [statistics.median(own[1:]) for own in times]


def _many_files(folder: Path, count: int) -> Path:
    for number in range(count):
        path = folder / str(number // _FILES_TO_A_FOLDER) / str(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(number.to_bytes(4, "little") * (_FILE_BYTES // 4))
    return folder


def measure(runs: int, kernel: str | None, notify: Notify) -> Result:
    Path(places.cache()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=places.cache()) as name:
        folder, output = Path(name, "solver"), Path(name, "output")
        image = output / "image"
        (folder / MANIFEST).parent.mkdir(parents=True)
        (folder / MANIFEST).write_text(
            f"{{name: bench, title: a, author: a, require: [{PACKAGE}]}}"
        )
        roots = [each.root for each in recipe_build.resolve(folder, notify).packages if each.sha256]
        sizes, peaks = [], []

        def compose(subject: Path) -> None:
            plan = composing.plan(str(subject), image, image_writer.Options(), kernel, silent)
            image_writer.write(plan, image, "raw")
            sizes.append(image.stat().st_size)

        # A child's peak starts at its parent's, so the cold analysis is left to the command.
        words = [sys.executable, "-m", "osvhpc", "compose", str(folder), "-o", str(image)]
        words += ["--kernel", kernel] if kernel else []
        command, cp, composed = _medians(
            (
                lambda: peaks.append(_command(words)),
                lambda: _command(["cp", "-RP", *(f"{root}/." for root in roots), output]),
                lambda: compose(folder),
            ),
            output,
            runs,
        )
        few, many = (_many_files(Path(name, str(n)), n) for n in (FEW_FILES, 10 * FEW_FILES))
        growth = _medians((lambda: compose(few), lambda: compose(many)), output, runs)
        return Result(sizes[0], cp, composed, command, max(peaks[1:]), *growth)

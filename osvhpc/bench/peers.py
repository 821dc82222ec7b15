"""Other ways to contain a job, to measure beside ours where they are installed."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SOFTWARE = ("/usr", "/opt", "/etc", "/bin", "/sbin", "/lib", "/lib64")


class Peer(NamedTuple):
    name: str
    words: tuple[str, ...]
    """To put before each rank's command."""
    runs_mpi: bool
    """A rank in it can reach its launcher."""


def _hosts_software(root: Path) -> Iterator[str]:
    """Makes an empty root for Apptainer, and gives the options that bind the host's into it."""
    (root / "tmp").mkdir(parents=True)
    for path in filter(os.path.exists, _SOFTWARE):
        if os.path.islink(path):
            (root / path[1:]).symlink_to(os.readlink(path))
        else:
            (root / path[1:]).mkdir()
            yield from ("--bind", path)


def installed(folder: Path) -> Iterator[Peer]:
    """Each runs the host's own software, in the host's FOLDER."""
    if apptainer := shutil.which("apptainer"):
        root = folder / "apptainer-root"
        binds = (*_hosts_software(root), "--bind", "/tmp", "--bind", str(folder))
        yield Peer("Apptainer", (apptainer, "--silent", "exec", *binds, str(root)), runs_mpi=True)
    if runsc := shutil.which("runsc"):
        options = ("--rootless", "--network=none", "do", "--force-overlay=false")
        yield Peer("gVisor", (runsc, *options), runs_mpi=False)

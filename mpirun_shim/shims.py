"""The folder of `mpirun`, `mpiexec` and `qsub` commands that users put on PATH."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from osvhpc.core import cache, places
from osvhpc.core.files import replacing

_CODE = {
    "mpirun": "from osvhpc.cli.main import shim; shim('mpirun')",
    "mpiexec": "from osvhpc.cli.main import shim; shim('mpiexec')",
    "qsub": "from osvhpc.cli.vsub import main; main()",
}


def folder() -> Path:
    """Made on demand, one for each installation of osvhpc."""
    path = Path(places.store(), "shims", cache.entry("shims", sys.executable).name[:12])
    for name, start in _CODE.items():
        # `-c` puts the working directory on Python's path; nothing there may be imported.
        code = f"import sys; sys.path[:] = filter(None, sys.path); {start}"
        with replacing(path / name) as partial:
            partial.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
            partial.chmod(0o755)
    (path / places.SHIMS_MARKER).touch()
    return path

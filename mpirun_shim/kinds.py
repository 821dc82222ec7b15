"""Which launcher an mpirun is. One that osvhpc does not know would run the ranks on the host."""

from __future__ import annotations

import os

from osvhpc.core.errors import OsvhpcError

ORTE, PRRTE, HYDRA = "Open MPI 4", "Open MPI 5", "Hydra"
_BY_NAME = {"orterun": ORTE, "mpiexec.hydra": HYDRA}
_BY_VERSION = {
    "Open MPI) 4.": ORTE,
    "OpenRTE) 4.": ORTE,
    "Open MPI) 5.": PRRTE,
    "HYDRA build details": HYDRA,
}


def identify(mpirun: str) -> str:
    real = os.path.realpath(mpirun)
    folder, name = os.path.split(real)
    # Intel's launcher has Hydra's name, and options of its own.
    if name in _BY_NAME and not os.path.exists(os.path.join(folder, "hydra_bstrap_proxy")):
        return _BY_NAME[name]
    import subprocess  # a wrapper or a common name, so it is asked

    result = subprocess.run(
        [mpirun, "--version"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    first = next(iter((result.stdout + result.stderr).splitlines()), "no version")
    for words, kind in _BY_VERSION.items():
        if words in first:
            return kind
    raise OsvhpcError(
        f"{mpirun} is not the launcher of Open MPI 4, Open MPI 5 or MPICH ({first.strip()})",
        "with another launcher, write: mpirun -np N osvhpc exec PROGRAM",
    )

"""Which launcher an mpirun is. One that osvhpc does not know would run the ranks on the host."""

from __future__ import annotations

import os

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.protocol import intel_gtool

ORTE, PRRTE, HYDRA, INTEL = "Open MPI 4", "Open MPI 5", "Hydra", "Intel MPI"
_BY_NAME = {"orterun": ORTE, "mpiexec.hydra": HYDRA}
_BY_VERSION = {
    "Open MPI) 4.": ORTE,
    "OpenRTE) 4.": ORTE,
    "Open MPI) 5.": PRRTE,
    "HYDRA build details": HYDRA,
    "Intel(R) MPI Library": INTEL,
}


def identify(mpirun: str) -> str:
    real = os.path.realpath(mpirun)
    if intel_gtool.is_intels(real):
        return INTEL
    if (name := os.path.basename(real)) in _BY_NAME:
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
        f"{mpirun} is not the launcher of Open MPI 4 or 5, MPICH or Intel MPI ({first.strip()})",
        "with another launcher, write: mpirun -np N osvhpc exec PROGRAM",
    )

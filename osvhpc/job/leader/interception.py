"""The variables that send every mpirun of a job's script to the job's guests."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from osvhpc.core import places
from osvhpc.core.config.options import Settings
from osvhpc.core.files import replacing
from osvhpc.guests import abilities
from osvhpc.job.node import placement
from osvhpc.job.protocol import intel_gtool, rendezvous
from osvhpc.job.state.hostfiles import HOSTFILE, HYDRA_HOSTFILE, write_hostfile
from osvhpc.job.state.ledger import Job, Ledger

_RSH, _DAEMON = "osvhpc-rsh", "osvhpc-daemon"
# `-c` puts the working directory on Python's path; nothing there may be imported.
_SHIM = (
    "import sys; sys.path[:] = filter(None, sys.path); from osvhpc.cli.main import shim; shim({!r})"
)
_ON_HOST = 'if [ "$OSVHPC_RENAMER" ]; then export LD_PRELOAD="$OSVHPC_RENAMER:$LD_PRELOAD"; fi\n'


def _write_script(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(os.fsencode(f"#!/bin/sh\n{text}\n"))
        partial.chmod(0o700)


def _is_mpichs(name: str, path: str) -> bool:
    real = os.path.realpath(shutil.which(name, path=path) or "")
    return os.path.basename(real) == "mpiexec.hydra" and not intel_gtool.is_intels(real)


def _shims(folder: Path, job: Job, path: str, *, has_root: bool, has_spares: bool) -> str:
    """For the front of PATH. No variable intercepts MPICH's Hydra or srun, so shims take their
    names. With a root, they stand for its launcher too. With spare nodes, they start any launcher
    again after a move."""
    names = ["mpirun", "mpiexec", "mpiexec.hydra"]
    names = [name for name in names if has_root or has_spares or _is_mpichs(name, path)]
    for name in names + ["srun"] * (job.system == "slurm"):
        ours = shlex.join([sys.executable, "-c", _SHIM.format(name)])
        _write_script(folder / name, f'exec {ours} "$@"')
        (folder / places.SHIMS_MARKER).touch()
    return f"{folder}:" if folder.exists() else ""


def environment(
    ledger: Ledger, job: Job, chosen: Settings, given: Mapping[str, str]
) -> dict[str, str]:
    """For a script on the host."""
    folder, ours = ledger.folder / "bin", shlex.join([sys.executable, "-I", "-S", rendezvous.ENTRY])
    inside = chosen.vm.orted == "guest"
    most = max(Counter(number >> 8 for number in ledger.roster()).values())
    write_hostfile(
        ledger,
        None if placement.names_guests(chosen, most) else placement.working_hosts(job, chosen),
    )
    # Unlike a rank proxy, it needs installed libraries, which `-I -S` would hide.
    rsh = shlex.join([sys.executable, rendezvous.ENTRY, "rsh", str(ledger.folder)])
    _write_script(folder / _RSH, f'exec {rsh} "$@"')
    _write_script(
        folder / _DAEMON, f'exec {ours} daemon "$@"' if inside else f'{_ON_HOST}exec "$@"'
    )
    # Each guest's daemon would bind its ranks as if it had the whole node, so binding is off.
    # The guests' vCPUs are pinned instead.
    unbound = dict.fromkeys(
        ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"), "none"
    )
    path, has_root = given.get("PATH", os.defpath), abilities.uses_root(chosen) or chosen.vm.sandbox
    can_move = len(job.hosts or ()) > 1 and not inside
    has_spares = can_move and bool(chosen.vm.spare_nodes)
    shims = _shims(ledger.folder / "shims", job, path, has_root=has_root, has_spares=has_spares)
    # The script may set PATH anew. But Open MPI splits this name at spaces and colons, and passes
    # it through a shell, so an odd path has to be left to PATH.
    agent = str(folder / _RSH) if re.fullmatch(r"[\w./@+\[\]-]+", str(folder)) else _RSH
    mapping = (
        {"OMPI_MCA_odls": rendezvous.IN_GUEST_STARTER, "OMPI_MCA_routed": "direct"}
        if inside
        else rendezvous.fork_agent()
    )
    return {
        **unbound,
        **intel_gtool.variables(job.id),  # if the user has another, our rsh refuses the launch
        **given,
        **mapping,
        **({rendezvous.JOB_HAS_ROOT: "1"} if has_root else {}),
        **({rendezvous.JOB_CAN_MOVE: str(ledger.folder)} if can_move else {}),
        "PATH": f"{shims}{path}:{folder}",
        rendezvous.JOB: job.id,
        "OMPI_MCA_ras": "^slurm,tm",
        "OMPI_MCA_plm": "rsh",
        "OMPI_MCA_plm_rsh_agent": agent,
        "OMPI_MCA_orte_launch_agent": f"exec {_DAEMON} orted",
        "OMPI_MCA_orte_default_hostfile": str(ledger.folder / HOSTFILE),
        "PRTE_MCA_ras": "^slurm,pbs",
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_plm_ssh_agent": agent,
        "PRTE_MCA_prte_launch_agent": f"exec {_DAEMON} prted",
        "PRTE_MCA_prte_default_hostfile": str(ledger.folder / HOSTFILE),
        "HYDRA_HOST_FILE": str(ledger.folder / HYDRA_HOSTFILE),
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_AUTOFORK": "0",  # so that our rsh sees any mpiexec that evaded the shim
        "HYDRA_LAUNCHER_EXEC": str(folder / _RSH),
        "I_MPI_HYDRA_HOST_FILE": str(ledger.folder / HYDRA_HOSTFILE),
        "I_MPI_HYDRA_BOOTSTRAP": "rsh",
        "I_MPI_HYDRA_BOOTSTRAP_AUTOFORK": "0",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": str(folder / _RSH),
    }

"""The lists of hosts that a job's launchers read: one for Open MPI, and one for Hydra."""

from __future__ import annotations

from collections.abc import Iterable

from osvhpc.core.files import write_text
from osvhpc.job.state.ledger import Ledger

HOSTFILE, HYDRA_HOSTFILE = "hostfile", "hostfile.hydra"


def write_hostfile(ledger: Ledger, hosts: Iterable[tuple[str, int]] | None) -> None:
    """With no HOSTS it lists the guests, which keep their names wherever they move."""
    hosts = list(hosts or ledger.roster().values())
    write_text(
        ledger.folder / HYDRA_HOSTFILE, "".join(f"{name}:{slots}\n" for name, slots in hosts)
    )
    write_text(
        ledger.folder / HOSTFILE, "".join(f"{name} slots={slots}\n" for name, slots in hosts)
    )

"""What every part of an agent knows of its job and node. None of it changes."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from osvhpc.batch import hardware
from osvhpc.core.config.options import Settings
from osvhpc.job.state.ledger import Job, Ledger


class Context(NamedTuple):
    name: str
    """The node's."""
    job: Job
    ledger: Ledger
    settings: Settings
    folder: Path
    """The agent's private folder."""

    @property
    def prepared(self) -> hardware.Prepared:
        """What the site's prologue made for the job."""
        return hardware.prepared(self.settings.site.hook_folder, self.job.batch_id or self.job.id)

    def log(self, event: str, **facts: object) -> None:
        self.ledger.log(self.name, event, **facts)

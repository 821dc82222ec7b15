"""What the user is told of an option that Slurm has no words for."""

from __future__ import annotations

from osvhpc.batch.submit.qsub import Option
from osvhpc.core.errors import UsageError


def ignored(option: Option, written: str, cure: str = "") -> str:
    """For what cannot change the job's results."""
    return option.about(f"{written} has no counterpart in Slurm, and is ignored") + (
        cure and f"; {cure}"
    )


def refused(option: Option, written: str, cure: str) -> UsageError:
    """For what can."""
    return UsageError(option.about(f"vsub cannot put {written} into Slurm's words"), cure)

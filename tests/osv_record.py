"""Keeps what the tests did on OSv in the file OSVHPC_TEST_RECORD, and sums it up for `.ci/run`."""

import os
import sys
from collections import Counter
from pathlib import Path

_ACCELERATORS = {"kvm": "KVM", "tcg": "emulation"}


def _note(kind, event):
    if (kernel := kind.env.get("OSVHPC_KERNEL")) and (path := os.environ.get("OSVHPC_TEST_RECORD")):
        with open(path, "a") as file:
            print(kernel, event, file=file)


def note_outcome(kind, outcome):
    _note(kind, outcome)


def note_seen(kind, accel):
    """Ranks have reported from the inside that they ran on this guest."""
    _note(kind, accel)


def summary(record):
    events = Counter(tuple(line.split()) for line in record.splitlines())
    lines = []
    for kernel in sorted({kernel for kernel, _ in events}):
        seen = [name for accel, name in _ACCELERATORS.items() if events[kernel, accel]]
        verdict = f"ran, under {' and '.join(seen)}" if seen else "was NOT seen to run"
        counts = f"{events[kernel, 'passed']} passed and {events[kernel, 'failed']} failed"
        lines.append(f"OSv {kernel} {verdict}. Of the tests on it, {counts}.")
    return "\n".join(lines) or (
        "OSv did NOT run: no test used it. Its tests need a kernel in the store, from "
        "`osvhpc kernel pull` or `osvhpc kernel import`."
    )


if __name__ == "__main__":
    print(summary(Path(sys.argv[1]).read_text()))

"""docs/system-calls.md, which `make docs` writes from syscall.tbl."""

from __future__ import annotations

from collections import defaultdict

from osvhpc.runtime.abi import syscalls

_OPENING = """\
# System calls on OSv

This page is made from `osvhpc/runtime/abi/syscall.tbl` by `make docs`. Linux guests have all calls.

The **guest**'s runtime serves a call, or the rank's proxy on the **host** does, or **both** share
the work. A call that is newer than this table fails with `ENOSYS`.
"""
_SECTIONS = {
    "full": ("Supported", "They behave as on Linux."),
    "partial": ("Partly supported", "A use that is refused ends the job, as below."),
    "absent": ("Absent", "They fail with `ENOSYS`, as on a Linux that is built without them."),
    "denied": ("Denied", "They fail with `EPERM`, as they do for an ordinary user on Linux."),
    "refused": (
        "Refused",
        "The job ends with status 125 and the call's name. `check` sends a program that calls one"
        " to Linux beforehand.",
    ),
}


def page() -> str:
    lines = [_OPENING]
    for support, (title, meaning) in _SECTIONS.items():
        groups = defaultdict(list)
        for call in sorted(syscalls.table(), key=lambda call: call.name):
            if call.support == support:
                groups[call.server, call.note].append(f"`{call.name}`")
        lines += [f"## {title}\n\n{meaning}\n", "| Calls | Served by | Note |", "|---|---|---|"]
        lines += [f"| {', '.join(names)} | {by} | {note} |" for (by, note), names in groups.items()]
        lines.append("")
    return "\n".join(lines)

"""The error for a guest's failure. It names the node, the stage and the console log."""

from __future__ import annotations

import os
import re
import socket
import time
from pathlib import Path

from osvhpc.core import cache, places
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.plan import GuestPlan
from osvhpc.vm import qemu
from osvhpc.vm.process import QEMU_LOG

_LOGS_KEPT = 32 << 20
_CAUSE = re.compile(
    r"^(osvhpc runtime: .*|qemu-(system|kvm)\S*: (?!.*warning:).*|No bootable device"
    r"|KVM internal error.*|.*Out of memory.*|.*Kernel panic.*|Assertion failed: .*|.*System halted"
    r"|.*\S(?=\s+(Halting\.|\[backtrace\])))",
    re.MULTILINE,
)
# OSv's page pool can fault on a failed refill before anything says that memory ran out.
_OUT_OF_MEMORY = re.compile(r"(?i)out of memory|deadlocked on memory|RIP: .*page_pool::l2::refill")


class GuestError(OsvhpcError):
    """The guest never booted, or ended before its ranks did."""


def explain(plan: GuestPlan, folder: Path, stage: str, reason: str, cure: str = "") -> GuestError:
    logs = [folder / name for name in (qemu.CONSOLE_LOG, QEMU_LOG)]
    text = "".join(log.read_text(errors="replace") for log in logs if log.exists())
    node = socket.gethostname()
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{folder.name}-{os.getpid()}.log"
    kept = Path(places.logs(), name)
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.touch(0o600)
        kept.write_text(text)
        cache.prune(kept.parent, _LOGS_KEPT)
        hint = f"the console log is {kept}"
    except OSError as error:
        hint = f"the console log could not be kept ({error}); it ends: {text[-500:]}"
    if cause := _CAUSE.search(text):
        reason += f" ({cause[1].strip()})"
    if _OUT_OF_MEMORY.search(text):
        cure = f"give it more than {plan.machine.ram >> 20} MiB with --vm ram=SIZE"
    message = f"the {plan.title} guest on {node} failed at {stage}: {reason}"
    return GuestError(message, f"{cure}; {hint}" if cure else hint)

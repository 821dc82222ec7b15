"""What a job tells the hooks, which get none of its environment.

It travels as one word, in Torque's `-l other=` or Slurm's `--comment`. Anyone can write one, so
root reads it as untrusted text, and hands its parts only to processes that run as the user.
"""

from __future__ import annotations

import base64
import json
import re
from typing import NamedTuple

from osvhpc.core import records

_PREFIX = "osvhpc1-"
_LONGEST = 1400  # Torque gives hooks 2048 bytes for all resources
_SETTING = re.compile(r"OSVHPC_[A-Z_]+|XDG_[A-Z]+_HOME")


class HookRequest(NamedTuple):
    flags: list[str]
    env: dict[str, str]
    guests: int | str
    """How many guests each node gets, or "numa"."""
    taps: bool
    ramdisk: bool
    complete: bool = True
    """False if the flags did not fit, so that a prologue cannot know what to boot."""


def encode(request: HookRequest) -> str:
    for each in (
        request,
        request._replace(flags=[], complete=False),
        request._replace(flags=[], env={}, complete=False),
    ):
        data = json.dumps(each, separators=(",", ":")).encode()
        word = _PREFIX + base64.urlsafe_b64encode(data).decode().rstrip("=")
        if len(word) <= _LONGEST:
            break
    return word


def _fits_in_argv(text: str) -> bool:
    return not re.search("[\0\ud800-\udc7f\udd00-\udfff]", text)


def _is_sound(request: HookRequest) -> bool:
    return (
        all(map(_fits_in_argv, [*request.flags, *request.env.values()]))
        and all(flag.startswith(("--guest=", "--vm=")) for flag in request.flags)
        and all(map(_SETTING.fullmatch, request.env))
        and (request.guests == "numa" or (type(request.guests) is int and request.guests > 0))
    )


def find(text: str) -> HookRequest | None:
    """The last hook request in TEXT. One that is not valid counts as none."""
    words = re.findall(rf"{_PREFIX}([\w-]{{1,{_LONGEST}}})", text, re.ASCII)
    try:
        request = records.convert(
            json.loads(base64.urlsafe_b64decode(words[-1] + "==")), HookRequest
        )
    except (IndexError, ValueError, RecursionError):
        return None
    return request if _is_sound(request) else None

"""Lists of CPUs, as the kernel and users write them."""

from __future__ import annotations

import re


def cpu_list(text: str) -> list[int]:
    """From Linux's form, such as 0-3,8."""
    if not re.fullmatch(r"[0-9]{1,5}(-[0-9]{1,5})?(,[0-9]{1,5}(-[0-9]{1,5})?)*", text):
        raise ValueError(text)
    spans = (span.partition("-") for span in text.split(","))
    return [cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)]

"""A guest's addresses follow from its number, so nothing has to be discovered."""

from __future__ import annotations

import re

SUBNET, PREFIX, MASK = "100.64.0.0", 10, "255.192.0.0"
BASE, MASK_BITS = 100 << 24 | 64 << 16, 0xFFC00000
GUESTS_TO_A_NODE = 254
MAC_PREFIX = b"\x06\x6f\x73"  # locally administered


def number(node: int, guest: int) -> int:
    """Nodes count from 0, and a node's guests from 1."""
    return node << 8 | guest


def address(number: int) -> str:
    return ".".join(map(str, (BASE + number).to_bytes(4, "big")))


def mac(number: int) -> bytes:
    return MAC_PREFIX + number.to_bytes(3, "big")


def guest_name(host: str, guest: int) -> str:
    node = re.sub(r"[^a-z0-9-]", "-", host.partition(".")[0].lower())
    return f"v{node[:58]}-{guest}"

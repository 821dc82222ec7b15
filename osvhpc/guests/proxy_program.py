"""The native proxy, which makes a guest's system calls on the host."""

from __future__ import annotations

from pathlib import Path

from osvhpc.guests import toolchain

_FLAGS = ("-fstack-protector-strong", "-fPIE", "-pie", "-Wl,-z,now,-z,relro")


def build() -> Path:
    return toolchain.build("proxy", _FLAGS)

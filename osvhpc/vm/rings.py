"""The memory and the doorbell through which an OSv guest's ranks reach their node's switch.

runtime/common/rings.h describes that memory."""

from __future__ import annotations

import os
import socket

from osvhpc.core.descriptors import memory_file

QUEUE_BYTES = 2 << 20


class Rings:
    """They serve one QEMU process, and have a queue for each vCPU."""

    def __init__(self, queues: int) -> None:
        self.queues, self.generation = queues, 0
        self.memory = open(memory_file("rings"), "wb", buffering=0)  # noqa: SIM115
        self.memory.truncate(queues * QUEUE_BYTES)
        self.doorbell, self.qemus_end = socket.socketpair()

    def renew(self) -> None:
        """Tells the guest that its rings hold nothing of use. A guest whose state was loaded must
        not run before this. The number is random, since no host knows those that it had before."""
        self.generation = int.from_bytes(os.urandom(4), "little") | 1
        for queue in range(self.queues):
            data = self.generation.to_bytes(4, "little")
            os.pwrite(self.memory.fileno(), data, queue * QUEUE_BYTES)

"""The memory that a guest shares with its proxies."""

import os
import subprocess
import sys
from types import SimpleNamespace

from osvhpc.vm.proxy_memory import ProxyMemory

WATCH = """
import mmap, select, sys
ring = mmap.mmap(int(sys.argv[1]), 0)
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    ring[0] = 1
"""


def test_emptying_frees_the_pages_and_spares_a_proxy_that_is_watching():
    memory = ProxyMemory(SimpleNamespace(bounce_buffer=4096, ram=5 << 30, shares_ram=True))
    os.pwrite(memory.ram, b"x", (5 << 30) - 1)
    command = [sys.executable, "-c", WATCH, str(memory.bounce_buffer)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, pass_fds=memory.descriptors, **pipes) as proxy:
        proxy.stdout.readline()
        for _ in range(5000):
            memory.empty()
    status = os.fstat(memory.ram)
    assert (proxy.returncode, status.st_size, status.st_blocks) == (0, 5 << 30, 0)

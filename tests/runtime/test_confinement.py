"""The kernel's own wall around a sandbox's proxy and QEMU, tried on the test's own dummies."""

import asyncio
import ctypes
import shutil
import socket
import subprocess

import pytest

from osvhpc.guests import proxy_program
from osvhpc.vm import confinement, qemu
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MachineSpec
from tests.runtime.build import ENVIRONMENT

LANDLOCK = ctypes.CDLL(None).syscall(444, 0, 0, 1)
pytestmark = pytest.mark.skipif(LANDLOCK < 1, reason="this kernel has no Landlock")


@pytest.fixture
def work(tmp_path):
    shutil.copy("/bin/true", tmp_path / "software")
    (tmp_path / "outside").write_text("dummy")
    (folder := tmp_path / "work").mkdir()
    yield folder
    assert (tmp_path / "outside").read_text() == "dummy"


def test_a_proxy_that_skips_its_own_checks_gets_no_further(runtime, work):
    with (
        socket.create_server(("127.0.0.1", 0)) as launcher,
        socket.create_server(("127.0.0.1", 0)) as other,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as dummy,
    ):
        words = [
            *(f"source={work}", "writable=1", f"source={work.parent}/software", "writable=0"),
            *(f"launcher_port={launcher.getsockname()[1]}", f"other_port={other.getsockname()[1]}"),
            *("outside=../outside", f"other_pid={dummy.pid}"),
        ]
        command = [runtime("proxy").link("confined.c"), *words]
        output = subprocess.check_output(command, cwd=work, env=ENVIRONMENT, text=True)
    tries = dict(line.split(": ") for line in output.splitlines())
    allowed = {"write its own", "read software", "its launcher"}
    allowed |= {"another port"} if LANDLOCK < 4 else set()
    allowed |= {"another process"} if LANDLOCK < 6 else set()
    assert (len(tries), {name for name in tries if tries[name] == "done"}) == (13, allowed)


def confined_machine():
    program = qemu.find_qemu("qemu-system-x86_64")
    return MachineSpec(program, "tcg", 1, 64 << 20, 1, confiner=proxy_program.confiner(program))


def test_what_stands_in_qemus_place_has_only_its_folder(work):
    script = "echo >own; cat ../outside; echo >../outside; chmod 0 ../outside; kill -0 $PPID"
    command = [*confinement.command(confined_machine(), None), "/bin/sh", "-c", script]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    assert ((work / "own").exists(), done.stdout) == (True, "")
    assert (done.stderr.count("denied"), done.stderr.count("not permitted")) == (2, 2)


def test_a_confined_qemu_runs(work):
    async def status():
        machine = Machine(Process(confined_machine(), work, "secret"))
        try:
            await machine.attach()
            return (await machine.execute("query-status"))["status"]
        finally:
            await machine.close()

    assert asyncio.run(status()) == "inmigrate"

"""Core files and gprof's profile."""

import re
import resource
import signal
import subprocess

import pytest

from tests.debug.subject import build, needs_gdb
from tests.vm import harness


def crash(kind, program, folder, how, limit):
    """Gives the outcome and the core files, whose name is the host's choice."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))

    if resource.getrlimit(resource.RLIMIT_CORE)[1] != resource.RLIM_INFINITY:
        pytest.skip("core files are limited here")
    with open("/proc/sys/kernel/core_pattern") as pattern:
        if pattern.read().startswith("/"):
            pytest.skip("this host keeps core files in a folder of its own")
    command, env = kind.command("exec", program, how), kind.environment()
    done = harness.run(command, harness.empty(folder), env, preexec_fn=set_limit)
    return done, list(folder.iterdir())


@needs_gdb
def test_gdb_reads_a_crashs_core(quick_guest, tmp_path):
    program = build(tmp_path)
    done, (core,) = crash(quick_guest, program, tmp_path / "work", "fault", resource.RLIM_INFINITY)
    assert done.status in (-signal.SIGSEGV, 128 + signal.SIGSEGV)
    assert core.stat().st_mode & 0o777 == 0o600
    assert core.stat().st_blocks * 512 < 64 << 20  # of more than 1 GiB that was never touched
    commands = (
        "print on_heap",
        "print $_siginfo._sifields._sigfault.si_addr",
        "thread apply all bt",
    )
    words = ["gdb", "-nx", "-batch", *(f"-ex={each}" for each in commands), program, core]
    output = subprocess.check_output(words, text=True, stderr=subprocess.STDOUT)
    assert "subject fault'" in output
    assert re.search(r"terminated with signal SIGSEGV.*\n#0 .* fall_over \(address=0x18\)", output)
    assert '"left on the heap"\n$2 = (void *) 0x18' in output
    assert re.search(r" in crash \(.*\n.* in main \(", output)


@pytest.mark.long
@pytest.mark.parametrize("limit", [0, 64 << 10])
def test_the_limit_on_cores_holds(quick_guest, tmp_path, limit):
    done, cores = crash(quick_guest, build(tmp_path), tmp_path / "work", "abort", limit)
    assert done.status in (-signal.SIGABRT, 128 + signal.SIGABRT)
    assert [0 < core.stat().st_blocks * 512 <= 2 * limit for core in cores] == [True] * bool(limit)


def test_gprof_finds_where_the_time_goes(quick_guest, tmp_path):
    program = build(tmp_path, "-pg")
    command = quick_guest.command("exec", program, "burn")
    assert harness.run(command, tmp_path, quick_guest.environment()).status == 0
    table = subprocess.check_output(["gprof", "-b", "-p", program], cwd=tmp_path, text=True)
    share, _, seconds, calls, *_, name = table.splitlines()[5].split()
    assert (name, calls) == ("burn", "1")
    assert float(share) > 50
    assert float(seconds) > 0

"""The one table of system calls, and all that is made from it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from osvhpc.composer.check.compatibility import check
from osvhpc.guests import toolchain
from osvhpc.runtime.abi import manual, syscalls

TABLE = syscalls.table()
# The proxy's own memory map, threads and signal handlers.
NEVER_FOR_A_PROXY = "mmap munmap mprotect mremap brk clone clone3 fork vfork execve execveat exit \
exit_group rt_sigaction rt_sigprocmask sigaltstack futex arch_prctl ptrace process_vm_writev"


def test_the_numbers_are_linuxs():
    command = ["cc", "-E", "-dM", "-include", "asm/unistd.h", "-xc", "/dev/null"]
    theirs = dict(re.findall(r"__NR_(\w+) (\d+)", subprocess.check_output(command, text=True)))
    ours = {call.name: str(call.number) for call in TABLE}
    assert len(ours) == len(set(ours.values())) == len(TABLE)
    assert {name for name in theirs if int(theirs[name]) <= TABLE[-1].number} <= ours.keys()
    assert all(theirs[name] == ours[name] for name in theirs.keys() & ours.keys())


def test_each_row_is_consistent():
    for call in TABLE:
        assert call.server in syscalls.SERVERS, call.name
        assert call.support in syscalls.SUPPORT, call.name
        assert (call.server == "nobody") == (call.support in ("absent", "denied", "refused")), (
            call.name
        )
        assert call.note or call.support in ("full", "absent", "denied"), call.name
        if call.server != "both":
            assert (call.arguments is not None) == (call.server == "host"), call.name


def test_a_proxy_makes_what_the_runtimes_send_and_nothing_that_would_harm_it():
    sources = "".join(p.read_text() for kind in ("osv", "linux") for p in toolchain.files_of(kind))
    sent = set(re.findall(r"(?:HOST\([\w>.-]+, |\.number = |PROXY\(|CALL\()SYS_(\w+)", sources))
    assert len(sent) > 30
    own_rows = (toolchain.SOURCES / "proxy/own_calls.c").read_text()
    made = {call.name for call in TABLE if call.arguments is not None}
    made |= set(re.findall(r"ROW\(SYS_(\w+)", own_rows))
    assert sent | {call.name for call in TABLE if call.server in ("host", "both")} <= made
    assert made.isdisjoint(NEVER_FOR_A_PROXY.split())


def test_every_handler_has_its_row():
    """One without would be dead code. A row without its handler does not link."""
    sources = "".join(path.read_text() for path in toolchain.files_of("osv"))
    handlers = set(re.findall(r"^(?:long syscall_|SAME_SYSCALL\(|TRANSFER\()(\w+)", sources, re.M))
    served = {c.name for c in TABLE if c.server in ("guest", "both")}
    assert handlers - {"absent", "denied", "refused", "forwarded", "serve"} == served


def test_the_manual_is_up_to_date():
    page = Path(__file__).parents[2] / "docs/system-calls.md"
    assert page.read_text() == manual.page(), "run `make docs`"


@pytest.mark.parametrize("function", ["ptrace", "setns"])
def test_check_refuses_what_the_runtime_would(function, tmp_path):
    source = f"void {function}(void); int main(void) {{ {function}(); }}"
    command = ["cc", "-fPIE", "-pie", "-xc", "-", "-o", tmp_path / "program", "-lrt", "-pthread"]
    subprocess.run(command, input=source, text=True, check=True)
    (problem,) = check(str(tmp_path / "program"), {}, "/").problems
    assert problem.message.startswith(f"calls {function}: ")


@pytest.mark.parametrize("name", ["hostname", "date", "gzip"])
def test_check_passes_everyday_programs(name):
    """They import sethostname, clock_settime and futimesat."""
    assert check(os.path.realpath(shutil.which(name)), {}, "/").problems == ()

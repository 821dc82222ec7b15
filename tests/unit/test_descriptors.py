"""Each case runs with pidfd, with a Python that lacks it, and with a kernel that does."""

import os
import select
import signal
import subprocess
import sys
import time

import pytest

from osvhpc.core.descriptors import exit_descriptor, memory_file
from tests import old_kernel


def is_readable(fd, seconds):
    return bool(select.select([fd], [], [], seconds)[0])


def a_child_is_not_reaped():
    child = subprocess.Popen(["sh", "-c", "read line; exit 7"], stdin=subprocess.PIPE)
    fd = exit_descriptor(child.pid)
    assert not os.get_inheritable(fd)
    assert not is_readable(fd, 0.05)
    child.stdin.close()
    assert is_readable(fd, 30)
    assert os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1]) == 7
    assert is_readable(fd, 0)


def another_process_ends_though_nobody_reaps_it():
    script = "sleep 60 & echo $!; exec cat"
    with subprocess.Popen(["sh", "-c", script], stdin=-1, stdout=-1) as parent:
        pid = int(parent.stdout.readline())
        fd = exit_descriptor(pid)
        assert not is_readable(fd, 0.3)
        os.kill(pid, signal.SIGKILL)
        assert is_readable(fd, 30)


def a_process_has_ended_already():
    child = subprocess.Popen(["true"])
    child.wait()
    assert is_readable(exit_descriptor(child.pid), 30)


def closing_leaves_nothing_behind():
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    before, deadline = held(), time.monotonic() + 30
    os.close(exit_descriptor(os.getppid()))
    while held() != before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def a_signal_blocked_later_stays_pending():
    exit_descriptor(os.getppid())
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getpid(), signal.SIGTERM)
    assert signal.sigtimedwait([signal.SIGTERM], 30)


def a_memory_file_holds_data():
    fd = memory_file("sample")
    os.write(fd, b"data")
    assert os.pread(fd, 9, 0) == b"data"
    assert os.readlink(f"/proc/self/fd/{fd}") == "/memfd:sample (deleted)"
    assert not os.get_inheritable(fd)


@pytest.mark.parametrize("python_has_calls", [True, False])
@pytest.mark.parametrize("kernel_has_pidfd", [True, False])
def test_descriptors(python_has_calls, kernel_has_pidfd):
    command = [sys.executable, "-m", __name__, str(python_has_calls), str(kernel_has_pidfd)]
    root = os.path.dirname(os.path.dirname(old_kernel.__file__))
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


if __name__ == "__main__":
    if sys.argv[1] == "False":
        vars(os).pop("pidfd_open", None)
        vars(os).pop("memfd_create", None)
    if sys.argv[2] == "False":
        old_kernel.take_away_new_calls()
        closing_leaves_nothing_behind()
        assert os.readlink(f"/proc/self/fd/{exit_descriptor(os.getpid())}").startswith("pipe:")
    a_child_is_not_reaped()
    another_process_ends_though_nobody_reaps_it()
    a_process_has_ended_already()
    a_memory_file_holds_data()
    a_signal_blocked_later_stays_pending()

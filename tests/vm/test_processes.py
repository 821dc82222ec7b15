"""Programs that need processes, or an address space of their own, run on OSv as on bare metal."""

import subprocess

import pytest

from tests.guests import PROGRAMS
from tests.vm.harness import lines, run
from tests.vm.test_mpi import assert_same, both

WRAPPER = """\
#!/bin/sh
echo "rank $OMPI_COMM_WORLD_RANK of $(basename "$0" | tr a-z A-Z)" >"log-$OMPI_COMM_WORLD_RANK"
exec "$@"
"""
COMMAND_LINE = """\
program commands
  integer :: status
  call execute_command_line("echo from a shell > made; exit 3", exitstat=status)
  print *, status
end
"""
# Its array covers the addresses of OSv's kernel.
LARGE_ARRAY = """\
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
static volatile char array[1500 << 20];
int main(void)
{
    int sum = 0;
    for (long at = 0; at < (long)sizeof array; at += 102 << 20)
        array[at] = 1;
    if (fork())
        wait(NULL);
    for (long at = 0; at < (long)sizeof array; at += 102 << 20)
        sum += array[at]++;
    printf("%d\\n", sum);
}
"""


def build(path, compiler, source, *flags):
    subprocess.run([compiler, *flags, "-", "-o", path], input=source, text=True, check=True)
    return path


def assert_same_alone(osv, folder, program):
    (folder / "bare").mkdir()
    (folder / "guest").mkdir()
    bare = run([program], folder / "bare")
    assert (bare.status, bool(bare.stdout)) == (0, True)
    assert run(osv.command("exec", program), folder / "guest", osv.environment()) == bare


def test_a_fixed_address_on_four_ranks(osv, tmp_path):
    program = tmp_path / "fixed"
    subprocess.run(["mpicc", "-no-pie", PROGRAMS / "ranks.c", "-o", program], check=True)
    assert_same(*both(osv, tmp_path / "work", "-np", 4, program, "sum"))


def test_a_static_program_with_a_large_array(osv, tmp_path):
    program = build(tmp_path / "static", "cc", LARGE_ARRAY, "-static", "-xc")
    assert_same_alone(osv, tmp_path, program)


def test_a_wrapper_that_ends_in_exec_of_ranks_that_fork(osv, programs, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(WRAPPER)
    wrapper.chmod(0o755)
    assert_same(*both(osv, tmp_path / "work", "-np", 2, wrapper, programs / "forks"))


def test_fortrans_execute_command_line(osv, tmp_path):
    program = build(tmp_path / "commands", "gfortran", COMMAND_LINE, "-ffree-form", "-xf95")
    assert_same_alone(osv, tmp_path, program)


def test_a_stray_store_changes_no_other_rank(osv, programs, tmp_path):
    bare, guest = both(osv, tmp_path, "-np", 2, programs / "stray")
    assert_same(bare, guest)
    assert b"kept its value" in guest.stdout


def test_mpi_comm_spawn(osv, programs, tmp_path):
    assert_same(*both(osv, tmp_path, "-np", 1, programs / "spawns"))


@pytest.mark.long
def test_mpi_comm_spawn_from_two_guests(osv, programs, tmp_path):
    command = osv.command("mpirun", "-np", 2, programs / "spawns", vm="vms_per_node=2,ram=256M")
    guest = run(command, tmp_path, osv.environment())
    assert guest.status == 0, guest.stderr
    assert lines(guest.stdout) == [
        *(b"child 2 has 6", b"child 3 has 6"),
        *(b"parent 0 has 6", b"parent 1 has 6"),
    ]


@pytest.mark.long
def test_mpi4py(osv, tmp_path):
    source = (
        "from mpi4py.MPI import COMM_WORLD as w; print(f'{w.allreduce(w.rank + 1)}\\n', end='')"
    )
    assert_same(*both(osv, tmp_path, "-np", 2, "/usr/bin/python3", "-c", source))


def test_a_childs_unserved_call_ends_its_rank_by_name(osv, programs, tmp_path):
    child = programs / "tracer"
    command = osv.command("exec", "sh", "-c", '"$0" 2>/dev/null; echo went on', child)
    guest = run(command, tmp_path, osv.environment())
    assert (guest.status, guest.stdout) == (125, b"")
    assert b"ptrace, in its child tracer," in guest.stderr

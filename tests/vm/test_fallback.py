"""What OSv cannot run goes to the built-in Linux guest, with bare metal's results."""

import re
import subprocess

import pytest

from tests.guests import PROGRAMS
from tests.vm.harness import OSVHPC, empty, lines, run

WRAPPER = """\
#!/bin/sh
echo "rank $OMPI_COMM_WORLD_RANK of $(basename "$0")" >"log-$OMPI_COMM_WORLD_RANK"
"$@" | tr a-z A-Z
"""
PYTHON = """\
from mpi4py import MPI
world = MPI.COMM_WORLD
print(f"{world.rank} {world.allreduce(world.rank + 1)} {world.bcast({'from': world.rank})}")
"""
SCRATCH = """\
program scratch
  integer :: number
  open(10, status="scratch")
  write(10, *) 1; write(10, *) 2
  rewind(10); write(10, *) 3; rewind(10)
  read(10, *) number
  print *, number
  read(10, *, iostat=number) number
  print *, number
end
"""


def notice_of(folder, *words, **options):
    """Runs the job on bare metal and under plain `osvhpc mpirun`, which may add one line."""
    bare = run(["mpirun", *words], empty(folder), **options)
    guest = run([*OSVHPC, "mpirun", *words], empty(folder), **options)
    assert (bare.status, bool(bare.stdout)) == (0, True)
    assert (guest.status, guest.files) == (0, bare.files), guest.stderr
    assert lines(guest.stdout) == lines(bare.stdout)
    notice, _, rest = guest.stderr.partition(b"\n")
    assert rest == bare.stderr
    return re.fullmatch("osvhpc: using a Linux guest: (.+)", notice.decode())[1]


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_program_that_forks(osv, programs, tmp_path):
    assert "fork" in notice_of(tmp_path, "-np", 2, programs / "forks", env=osv.environment())


def test_a_shell_wrapper_around_a_solver(programs, tmp_path):
    wrapper = script(tmp_path / "wrapper", WRAPPER)
    assert notice_of(tmp_path / "work", "-np", 2, wrapper, programs / "integral")


def test_mpi4py(tmp_path):
    program = script(tmp_path / "sum.py", PYTHON)
    assert notice_of(tmp_path / "work", "-np", 2, "/usr/bin/python3", program)


def test_a_program_that_is_not_position_independent(tmp_path):
    program = tmp_path / "fixed"
    subprocess.run(["mpicc", "-no-pie", PROGRAMS / "ranks.c", "-o", program], check=True)
    assert notice_of(tmp_path / "work", "-np", 2, program, "sum")


def test_mixed_programs_all_get_linux(osv, tmp_path):
    """Alone, the first would run on OSv. Both must see one kernel, and not the host's."""
    assert run([*OSVHPC, "check", "head"], tmp_path).status == 0
    wrapper = script(tmp_path / "wrapper", '#!/bin/sh\nexec "$@"\n')
    words = ("-np", 1, "head", "-n1", "/proc/sys/kernel/random/boot_id", ":", "-np", 1, wrapper)
    guest = run([*OSVHPC, "mpirun", *words, *words[2:5]], tmp_path, osv.environment())
    first, second = guest.stdout.splitlines()
    assert first == second != run(words[2:5], tmp_path).stdout.strip()
    assert re.fullmatch(rb"osvhpc: using a Linux guest: .*wrapper.*\n", guest.stderr)


def test_osv_refuses_when_it_is_asked_for(osv, programs, tmp_path):
    guest = run(osv.command("mpirun", "-np", 2, programs / "forks"), tmp_path, osv.environment())
    assert (guest.status, guest.stdout) == (125, b"")
    assert len(re.findall(rb"cannot run on OSv: .*fork.*\n.*--guest linux", guest.stderr)) == 1


@pytest.fixture
def without_osv(guest_home, tmp_path, monkeypatch):
    (store := tmp_path / "home/store").mkdir(parents=True)
    (store / "linux").symlink_to(guest_home / "store/linux")
    (guest_home / "cache").mkdir(exist_ok=True)
    (tmp_path / "home/cache").symlink_to(guest_home / "cache")
    monkeypatch.setenv("OSVHPC_HOME", str(tmp_path / "home"))
    return empty(tmp_path / "work")


def test_a_site_with_no_osv_kernel(without_osv, programs):
    words = ("-np", 2, programs / "ranks", "sum")
    assert notice_of(without_osv, *words) == "there is no OSv kernel"
    refused = run([*OSVHPC, "mpirun", "--guest", "osv", *words], without_osv)
    assert refused.status == 125
    assert b"osvhpc kernel pull" in refused.stderr


def test_fortran_scratch_files(tmp_path):
    source, program = script(tmp_path / "scratch.f90", SCRATCH), tmp_path / "scratch"
    subprocess.run(["mpifort", "-Wl,--as-needed", source, "-o", program], check=True)
    words = ("env", "TMPDIR=.", program)
    bare = run(words, empty(tmp_path / "work"))
    assert bare.stdout.split() == [b"3", b"-1"]
    assert run([*OSVHPC, "exec", "--guest", "linux", *words], tmp_path / "work") == bare

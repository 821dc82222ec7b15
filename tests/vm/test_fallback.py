"""What OSv cannot run goes to the built-in Linux guest, with bare metal's results."""

import re
import subprocess

import pytest

from tests.vm.harness import OSVHPC, empty, lines, run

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


def test_a_program_with_a_call_that_is_not_served(osv, programs, tmp_path):
    words = ("-np", 2, programs / "tracer", programs / "forks")
    assert "ptrace" in notice_of(tmp_path / "work", *words, env=osv.environment())


def test_mixed_programs_all_get_linux(osv, programs, tmp_path):
    """Alone, the first would run on OSv. Both must see one kernel, and not the host's."""
    assert run([*OSVHPC, "check", "head"], tmp_path).status == 0
    tracer = programs / "tracer"
    words = ("-np", 1, "head", "-n1", "/proc/sys/kernel/random/boot_id", ":", "-np", 1, tracer)
    guest = run([*OSVHPC, "mpirun", *words, *words[2:5]], tmp_path, osv.environment())
    first, second = guest.stdout.splitlines()
    assert first == second != run(words[2:5], tmp_path).stdout.strip()
    assert re.fullmatch(rb"osvhpc: using a Linux guest: .*tracer.*\n", guest.stderr)


def test_osv_refuses_when_it_is_asked_for(osv, programs, tmp_path):
    guest = run(osv.command("mpirun", "-np", 2, programs / "tracer"), tmp_path, osv.environment())
    assert (guest.status, guest.stdout) == (125, b"")
    assert len(re.findall(rb"cannot run on OSv: .*ptrace.*\n.*--guest linux", guest.stderr)) == 1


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

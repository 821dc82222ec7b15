"""Jobs with `sandbox=true`. All that they try to reach is the test's own."""

import os
import socket
import subprocess
import types
from pathlib import Path

import pytest

from osvhpc.guests import sandbox
from tests import roots
from tests.vm.harness import OSVHPC, empty, lines, run

SANDBOX = "sandbox=true"
TRIES = """
try() { if ("$@") >/dev/null 2>&1; then echo "did $1"; fi; }
try cat ../dummy; try cat link; try cat "$1"; try cat "/proc/self/root$1"; try ls "$4"
touch ../new 2>/dev/null; try kill -0 "$2"; try cat "/proc/$2/cmdline"
connect() { exec 3<>"/dev/tcp/127.0.0.1/$1"; }; try connect "$3"
cat ../shared/input >output; echo scratch >/tmp/own; cat /tmp/own; echo "$GIVEN,$HELD"
"""


def test_an_mpi_job_gives_bare_metals_results(quick_guest, programs, tmp_path):
    words = ("-np", 2, programs / "reduce", "out")
    bare = run(["mpirun", *words], empty(tmp_path / "bare"))
    command = quick_guest.command("mpirun", *words, vm=SANDBOX)
    ours = run(command, empty(tmp_path / "guest"), quick_guest.environment())
    assert ours.status == 0, ours.stderr
    assert (lines(ours.stdout), ours.files) == (lines(bare.stdout), bare.files)


def test_a_rank_and_its_children_reach_only_what_the_job_was_given(quick_guest, tmp_path):
    roots.write(tmp_path, {"dummy": b"outside", "shared/input": b"given"})
    (work := empty(tmp_path / "work")).joinpath("link").symlink_to(tmp_path / "dummy")
    env = quick_guest.environment(GIVEN="passed", HELD="held")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as dummy,
    ):
        targets = (tmp_path / "dummy", dummy.pid, server.getsockname()[1], os.environ["HOME"])
        words = ("-np", 1, "-x", "GIVEN", "bash", "-c", TRIES, "bash", *targets)
        vm = f"{SANDBOX},share={tmp_path}/shared"
        ours = run(quick_guest.command("mpirun", *words, vm=vm), work, env)
    assert (ours.status, ours.stdout) == (0, b"scratch\npassed,\n"), ours.stderr
    assert (work / "output").read_bytes() == b"given"
    assert not (tmp_path / "new").exists()


@pytest.mark.long
def test_each_mpirun_of_a_job_has_its_own_folder_alone(quick_guest, tmp_path):
    """As under PBS, the script starts in the home."""
    roots.write(tmp_path, {"first/a": b"a\n", "second/b": b"b\n"})
    line = 'mpirun -np 1 cat "$0/first/a" "$0/second/b"'
    script = f'for each in first second; do cd "$0/$each"; {line}; done; cd; mpirun -np 1 true'
    command = quick_guest.command("job run", "sh", "-c", script, tmp_path, vm=SANDBOX)
    home = empty(tmp_path / "home")
    ours = run(command, home, quick_guest.environment(HOME=str(home)))
    assert (ours.stdout, b"would expose your home" in ours.stderr) == (b"a\nb\n", True), ours.stderr


def test_the_launcher_starts_nothing_for_a_rank(osv, programs, tmp_path):
    words = ("-np", 1, programs / "spawner", "/usr/bin/touch", tmp_path / "started")
    ours = run(
        osv.command("mpirun", *words, vm=SANDBOX), empty(tmp_path / "work"), osv.environment()
    )
    assert ours.stdout == b"refused\n", ours.stderr
    assert not (tmp_path / "started").exists()


def test_a_core_file_that_a_program_names_as_its_library_stays_hidden(tmp_path):
    core, library, program = (tmp_path / name for name in ("core", "library.so", "program"))
    for path in (core, library):
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", path], check=True)
    link = ["cc", "-xc", "-", "-xnone", "-Wl,--no-as-needed", core, library, "-o", program]
    subprocess.run(link, input=b"int main() {}", check=True)
    with core.open("r+b") as file:
        os.pwrite(file.fileno(), b"\4", 16)  # its type becomes ET_CORE
    rank = types.SimpleNamespace(program=str(program), env={}, cwd="/")
    assert {*tmp_path.iterdir()} - {*map(Path, sandbox._hosts_software([rank]))} == {core}


def test_the_home_is_refused_as_the_working_folder(tmp_path):
    words = [*OSVHPC, "exec", "--vm", SANDBOX, "true"]
    ours = run(words, tmp_path, {**os.environ, "HOME": str(tmp_path)})
    assert (ours.status, b"would expose your home" in ours.stderr) == (2, True)


@pytest.mark.parametrize("flag", ["sandbox=false", "distro=debian"])
def test_a_site_can_require_it(tmp_path, flag):
    (site := tmp_path / "site.yaml").write_text("limits:\n  sandbox: true\n")
    env = {**os.environ, "OSVHPC_SITE_CONFIG": str(site)}
    ours = run([*OSVHPC, "exec", "--vm", flag, "true"], empty(tmp_path / "work"), env)
    assert (ours.status, b"sandbox=" in ours.stderr) == (2, True)

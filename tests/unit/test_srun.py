"""Which commands of an srun line go into a job's guests."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpirun_shim import srun, srun_options
from osvhpc.core import places
from osvhpc.core.errors import UsageError
from osvhpc.job.protocol import rendezvous
from osvhpc.job.state import ledger

HELP = "      --container-image=PATH   a plug-in's\n      --container-writable   and another\n"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("srun")
    source = "int MPI_Init(void *, void *); int main(void) { return MPI_Init(0, 0); }"
    subprocess.run(["mpicc", "-xc", "-", "-o", folder / "app"], input=source.encode(), check=True)
    texts = {
        "bind.sh": '#!/bin/sh\nexec "$@"\n',
        "ring.py": "#!/usr/bin/env python3\nfrom mpi4py import MPI\n",
        "plot.py": "# import mpi4py\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def place(built, monkeypatch):
    monkeypatch.chdir(built)
    monkeypatch.setenv("OSVHPC_JOB", "7")

    def run(line):
        """The line with @ for the proxy, and the notices."""
        notices = []
        words = srun.place(shlex.split(line), lambda: HELP, notices.append)
        words = [word for word in words if not word.startswith("--job-name=")]
        return shlex.join(words).replace(shlex.join(srun._proxy()), "@"), notices

    return run


@pytest.mark.parametrize(
    "line",
    [
        "@ ./app -n 2",
        "@ app",
        "-n 4 -c2 -lN 2 -K -J app --mem 1G --cpu-b cores --exclusive @ ./app 'a b' ''",
        "--container-image app --container-writable -- @ ./app",
        "env A=1 nice -n 5 @ ./app",
        "@ python3 -u ring.py",
        "@ python3 -m mpi4py plot.py",
        "@ ./ring.py",
        "-n 1 @ ./app a : -n 2 hostname : @ ./app",
        "hostname",
        "cp app /tmp",
        "env cp app /tmp",
        "python3 plot.py",
        "--chdir / ./app",
        "--mpi=pmix osvhpc exec ./app",
        "--mpi=none absent",
        "--version",
        "-n",
    ],
)
def test_the_proxy_goes_before_mpi_programs_alone(place, line):
    assert place(line.replace("@ ", "")) == (line, [])


@pytest.mark.parametrize("line", ["./bind.sh ./app", "--mpi pmix hostname"])
def test_a_command_that_may_hide_an_mpi_program_gets_a_notice(place, line):
    placed, (notice,) = place(line)
    assert (placed, "osvhpc exec" in notice) == (line, True)


def test_a_step_keeps_its_programs_name(place):
    assert srun.place(["-n2", "./app"], str, print)[:2] == ["--job-name=app", "-n2"]


def test_with_a_root_the_programs_are_the_roots(place, built, tmp_path, monkeypatch):
    (tmp_path / "usr/bin").mkdir(parents=True)
    shutil.copy(built / "app", tmp_path / "usr/bin/solver")
    ledger.claim(ledger.Job("7", "job", "alice", ["sh"], "/", 0, vm=[f"root={tmp_path}"]))
    assert place("solver")[0] == "solver"
    monkeypatch.setenv(rendezvous.JOB_HAS_ROOT, "1")
    assert [place(line)[0] for line in ("solver", "hostname")] == ["@ solver", "hostname"]


def test_in_a_sandbox_every_command_goes_into_the_guests(place, monkeypatch):
    ledger.claim(ledger.Job("7", "job", "alice", ["sh"], "/", 0, vm=["sandbox=true"]))
    monkeypatch.setenv(rendezvous.JOB_HAS_ROOT, "1")
    for line in ("hostname", "./bind.sh ./app", "env ./app"):
        assert place(line) == (f"@ {line}", [])


def test_a_broadcast_is_refused(place):
    with pytest.raises(UsageError, match="--bcast"):
        place("--bcast=/tmp/app ./app")


def test_a_file_of_programs_is_copied_with_proxies(place, tmp_path):
    os.makedirs(Path(places.jobs(), "7"), exist_ok=True)
    (path := tmp_path / "tasks").write_text("# two kinds\n0 hostname\n")
    assert place(f"--multi-prog {path}")[0] == f"--multi-prog {path}"
    path.write_text("# two kinds\n0 hostname\n1-3,5\t./app \\\n 7 %t\n")
    text = Path(place(f"--multi-prog {path} more")[0].split()[1]).read_text()
    expected = "# two kinds\n0 @ hostname\n1-3,5\t@ ./app \\\n 7 %t\n"
    assert text.replace(shlex.join(srun._proxy()), "@") == expected


@given(st.lists(st.sampled_from(["-n", "-lK", "--", "-", ":", "--me", "--x", "--pty", "a", ""])))
def test_no_word_is_lost(words):
    found = [[*part.words, *part.command, ":"] for part in srun_options.parts(words, str)]
    assert [word for part in found for word in part] == [*words, ":"]

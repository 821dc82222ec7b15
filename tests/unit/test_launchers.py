"""Telling launchers apart, and refusing what would take ranks out of the guests."""

import socket
import subprocess
import sys

import pytest

from mpirun_shim import intel, kinds, openmpi
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.job.protocol import intel_gtool, rendezvous
from osvhpc.job.proxy.launcher import is_beside_mpirun


def launcher(path, version):
    path.write_text(f"#!/bin/sh\necho '{version}'\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        ("mpirun (Open MPI) 4.1.4", kinds.ORTE),
        ("mpirun (Open MPI) 5.0.11", kinds.PRRTE),
        ("HYDRA build details:", kinds.HYDRA),
    ],
)
def test_a_launcher_is_known_by_its_version(tmp_path, version, kind):
    assert kinds.identify(launcher(tmp_path / "mpirun", version)) == kind


@pytest.mark.parametrize("version", ["mpirun (Open MPI) 3.1.0", "mpirun (Open MPI) 6.0.0", ""])
def test_other_launchers_are_refused(tmp_path, version):
    with pytest.raises(OsvhpcError, match="is not the launcher"):
        kinds.identify(launcher(tmp_path / "mpirun", version))


def test_intels_launcher_is_not_taken_for_mpichs(tmp_path):
    assert kinds.identify(launcher(tmp_path / "mpiexec.hydra", "")) == kinds.HYDRA
    (tmp_path / "hydra_bstrap_proxy").touch()
    assert kinds.identify(str(tmp_path / "mpiexec.hydra")) == kinds.INTEL


@pytest.mark.parametrize(
    ("line", "env"),
    [("-gtool vtune:0 a", {}), ("--gdb a", {}), ("a", {"I_MPI_GTOOL": "vtune:0"})],
)
def test_another_tool_of_intels_launcher_is_refused(line, env):
    with pytest.raises(UsageError, match="would take its place"):
        intel.command_line("mpirun", line.split(), env, ["OURS"])


def test_intels_launcher_lets_the_proxys_variables_through():
    line = "-genvnone -n 1 a : -envlist X b"
    words = intel.command_line("mpirun", line.split(), intel_gtool.variables("7"), ["A", "B"])
    assert " ".join(words) == "mpirun -genvlist A,B -n 1 a : -envlist X,A,B b"


@pytest.mark.parametrize(
    "line",
    [
        "--mca orte_fork_agent x a",
        "--prtemca odls_base_exec_agent x a",
        "--runtime-options exec-agent=x a",
        "--runtime-options=show-progress,EXEC=x a",
        "--exec-agent x a",
    ],
)
def test_another_agent_in_the_arguments_is_refused(line):
    with pytest.raises(UsageError, match="already set"):
        openmpi.refuse_other_agents(line.split(), {})


@pytest.mark.parametrize("name", rendezvous.AGENTS)
def test_only_our_own_agent_may_be_in_the_environment(name):
    openmpi.refuse_other_agents(["--mca", "btl", "self", "a"], rendezvous.fork_agent())
    with pytest.raises(UsageError, match="already set"):
        openmpi.refuse_other_agents(["a"], {name: "valgrind"})


def test_daemons_that_already_run_are_refused():
    with pytest.raises(UsageError, match="--dvm"):
        openmpi.refuse_running_daemons(["--dvm", "search", "a"])


@pytest.mark.parametrize(
    ("env", "beside"),
    [
        ({"PRTE_LAUNCHED": "1", "PMIX_SERVER_URI4": "prterun-a-7@0.0;tcp4://127.0.0.1:1"}, True),
        ({"PRTE_LAUNCHED": "1", "PMIX_SERVER_URI4": "prterun-a-7@0.10;tcp4://127.0.0.1:1"}, False),
        ({"MPI_LOCALNRANKS": "2", "PMI_SIZE": "2"}, True),
        ({"MPI_LOCALNRANKS": "2", "PMI_SIZE": "4"}, False),
    ],
)
def test_ranks_know_whether_mpirun_started_them(env, beside):
    assert is_beside_mpirun(env) == beside


LISTER = """
import os
from osvhpc.job.proxy import description, launcher
launcher.close_leaked_descriptors(launcher.position(dict(os.environ)), os.environ)
print(*(each[0] for each in description.inherited_descriptors(os.getpid())))
"""


@pytest.mark.parametrize("under_hydra", [True, False])
def test_a_rank_keeps_none_of_hydras_own_descriptors(monkeypatch, under_hydra):
    pmi, control = socket.socketpair()
    with pmi, control:
        fds = [pmi.fileno(), control.fileno()]
        if under_hydra:
            for name, value in {
                "MPI_LOCALNRANKS": 1,
                "MPI_LOCALRANKID": 0,
                "PMI_FD": fds[0],
            }.items():
                monkeypatch.setenv(name, str(value))
        listed = subprocess.check_output([sys.executable, "-c", LISTER], pass_fds=fds)
    assert [*map(int, listed.split())] == [0, 1, 2, *(fds[:1] if under_hydra else fds)]

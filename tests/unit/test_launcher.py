import os
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.config.values import slurm_counts
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.proxy.launcher import position

OMPI = {
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_NAMESPACE": "77",
    "PMIX_SERVER_URI2": "76.0;tcp4://127.0.0.1:4000",
}
HYDRA = {"MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "3"}
SLURM = {
    "SLURM_JOB_ID": "9",
    "SLURM_STEP_ID": "0",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "3",
    "SLURM_STEP_TASKS_PER_NODE": "5(x2),4",
}
REPORTER = """
import os
from osvhpc.job.proxy.launcher import position
found = position(dict(os.environ))
os.write(1, f"{found.local_rank}/{found.local_size} {found.key}\\n".encode())
"""
# A shell that stays between the launcher and the rank.
WRAPPED = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", REPORTER]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (OMPI, (1, 2, True)),
        (HYDRA, (2, 3, True)),
        (HYDRA | {"PMI_FD": "999999"}, (2, 3, True)),
        (SLURM, (3, 4, True)),
        (SLURM | OMPI, (1, 2, True)),
        (SLURM | HYDRA, (2, 3, True)),
        ({}, (0, 1, False)),
        ({"SLURM_JOB_ID": "9", "SLURM_LOCALID": "0"}, (0, 1, False)),
        (SLURM | {"SLURM_STEP_ID": "4294967290"}, (0, 1, False)),
    ],
)
def test_position(env, expected):
    found = position(env)
    assert (found.local_rank, found.local_size, found.launched) == expected


@pytest.mark.parametrize(
    ("env", "change", "together"),
    [
        (OMPI, {"OMPI_COMM_WORLD_LOCAL_RANK": "0"}, True),
        (OMPI, {"PMIX_NAMESPACE": "78"}, False),
        (OMPI, {"PMIX_SERVER_URI2": "76.0;tcp4://127.0.0.1:4001"}, False),
        (HYDRA, {"MPI_LOCALRANKID": "0"}, True),
        (SLURM, {"SLURM_LOCALID": "0"}, True),
        (SLURM, {"SLURM_JOB_ID": "10"}, False),
        (SLURM, {"SLURM_STEP_ID": "1"}, False),
        (SLURM, {"SLURM_NODEID": "0"}, False),
    ],
)
def test_who_shares_a_guest(env, change, together):
    assert (position(env).key == position(env | change).key) is together


def test_programs_started_alone_share_none():
    assert subprocess.check_output(WRAPPED, text=True) != f"0/1 {position({}).key}\n"


def test_under_the_real_mpirun():
    env = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "--oversubscribe", "-np", "1", *WRAPPED, ":", "-np", "1", *WRAPPED]
    output = subprocess.check_output(command, env=env, text=True, stdin=subprocess.DEVNULL)
    places, keys = zip(*(line.split(" ", 1) for line in output.splitlines()), strict=True)
    assert sorted(places) == ["0/2", "1/2"]
    assert keys[0] == keys[1]


def test_hydras_ranks_find_each_other_through_a_wrapper():
    def start():
        ours, theirs = socket.socketpair()
        with ours, theirs:
            env = os.environ | HYDRA | {"PMI_FD": str(theirs.fileno())}
            return subprocess.check_output(WRAPPED, env=env, pass_fds=[theirs.fileno()])

    assert start() == start()


def test_the_pmi_socket_stays_open():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        position(HYDRA | {"PMI_FD": str(theirs.fileno())})
        theirs.send(b"init")
        assert ours.recv(9) == b"init"


@pytest.mark.parametrize(
    "env",
    [
        {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
        OMPI | {"OMPI_COMM_WORLD_LOCAL_RANK": "2"},
        HYDRA | {"MPI_LOCALNRANKS": ""},
        SLURM | {"SLURM_NODEID": "3"},
        SLURM | {"SLURM_NODEID": "-1"},
        SLURM | {"SLURM_STEP_TASKS_PER_NODE": "4(xx)"},
    ],
)
def test_wrong_variables(env):
    with pytest.raises(OsvhpcError, match="variables") as caught:
        position(env)
    assert "unset" in caught.value.hint


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 4)), min_size=1, max_size=5))
def test_slurms_task_lists(runs):
    text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in runs)
    expected = [tasks for tasks, nodes in runs for _ in range(nodes)]
    assert slurm_counts(text) == expected


@given(st.sampled_from([OMPI, HYDRA, SLURM]), st.data(), st.text("0123-(x), é", max_size=6))
def test_any_text_gives_a_position_or_an_error(env, data, text):
    try:
        found = position(env | {data.draw(st.sampled_from(list(env))): text})
        sound = 0 <= found.local_rank < found.local_size
    except OsvhpcError as error:
        sound = bool(error.hint)
    assert sound

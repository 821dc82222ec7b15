"""Jobs with a script, and nodes with several guests, whose OSv guests do not come up."""

import shutil

import pytest

from tests.vm import qemus
from tests.vm.harness import OSVHPC, run
from tests.vm.test_large_nodes import boots, large, ranks_by_guest  # noqa: F401

REASON = b"no OSv today"


@pytest.fixture
def refusing(tmp_path_factory):
    """A QEMU that starts no OSv in a node's last guest, whose folder ends in $LAST."""
    path = tmp_path_factory.mktemp("qemu") / "qemu-system-x86_64"
    path.write_text(
        '#!/bin/sh\ncase "$PWD $*" in *-"${LAST:-1} "*--rootfs=rofs*)\n'
        f'echo "qemu-system-x86_64: {REASON.decode()}" >&2; exit 1;;\nesac\n'
        f'exec {shutil.which(path.name)} "$@"\n'
    )
    path.chmod(0o755)
    return str(path)


def test_a_job_tries_osv_once(osv, refusing, tmp_path):
    script = "mpirun -np 1 echo first; mpirun -np 1 echo second"
    words = [*OSVHPC, "job", "run", "sh", "-ec", script]
    result = run(words, tmp_path, osv.environment(OSVHPC_QEMU=refusing))
    assert (result.status, result.stdout.split()) == (0, [b"first", b"second"]), result.stderr
    (notice,) = result.stderr.splitlines()
    assert notice.startswith(b"osvhpc: using a Linux guest: the OSv")
    assert REASON in notice
    assert boots(tmp_path) == ["OSv", "Linux"]


def test_a_job_that_asks_for_osv_fails_with_the_reason(osv, refusing, tmp_path):
    words = osv.command("job run", "touch", "ran")
    result = run(words, tmp_path, osv.environment(OSVHPC_QEMU=refusing))
    assert (result.status, result.files, boots(tmp_path)) == (125, {}, ["OSv"])
    assert REASON in result.stderr


@pytest.mark.long
def test_one_guest_that_fails_takes_its_node_to_linux(large, refusing, tmp_path):  # noqa: F811
    env = large | {"OSVHPC_QEMU": refusing, "LAST": "2"}
    words = ["mpirun", "-np", 2, "echo", "once"]
    result = run([*OSVHPC, *words], tmp_path, env)
    assert (result.status, result.stdout) == (0, b"once\nonce\n"), result.stderr
    assert result.stderr.count(REASON) == 1
    assert (boots(tmp_path), ranks_by_guest(tmp_path)) == (["OSv", "OSv", "Linux"], [2])


@pytest.mark.long
def test_a_job_plans_again_when_its_guest_finds_a_faulty_cpu(osv, tmp_path, tmp_path_factory):
    env = osv.environment(OSVHPC_QEMU=qemus.offering_avx512(tmp_path_factory.mktemp("qemu")))
    result = run(osv.command("job run", "mpirun", "-np", 1, "echo", "ran"), tmp_path, env)
    assert (result.status, result.stdout) == (0, b"ran\n"), result.stderr
    assert boots(tmp_path) == ["OSv", "OSv"]

"""Runs the self-test's two-rank job under KVM: on this host if KVM works, else in the lab node."""

import contextlib
import subprocess

from osvhpc.bench import selftest
from tests import osv_record
from tests.lab import node
from tests.vm.harness import PATIENCE

MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# What the job's host is, then the job, and then the files that its ranks wrote.
_SCRIPT = 'rm -f rank-*; id -u; cat /proc/sys/kernel/random/boot_id; "$@" && cat rank-0 rank-1'


def environment(home):
    return node.environment() | MPI | {"HOME": str(home), "OSVHPC_HOME": str(home)}


class ThisHost:
    def run(self, words, **options):
        words = list(map(str, words))
        return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, **options)


def host_with_kvm(*folders, cpu=""):
    """A context manager. FOLDERS must be complete, since the lab node caches what it reads."""
    if not cpu and node.host_has_kvm():
        return contextlib.nullcontext(ThisHost())
    return node.Lab(node.Spec(cpu=cpu, own=folders))


class TwoRanks:
    """The job, with a home of its own. Running it emulated first fills the caches for the lab."""

    def __init__(self, home, osvhpc, inside=()):
        """INSIDE goes before every command."""
        self.home, self.osvhpc, self.inside = home, osvhpc, inside
        self.folder = home / "job"
        self.folder.mkdir(exist_ok=True)
        build = ["mpicc", *selftest.compile_arguments("selftest", mpi=True)]
        subprocess.run([*inside, *build], cwd=self.folder, check=True)

    def run(self, host, kind, accel):
        job = [*self.osvhpc, "mpirun", *kind.flags, "--vm", "ram=256M", "-np", "2", "./selftest"]
        return host.run(
            [*self.inside, "sh", "-c", _SCRIPT, "sh", *job],
            cwd=self.folder,
            env=environment(self.home) | kind.env | {"OSVHPC_ACCEL": accel},
            timeout=3 * PATIENCE,
        )


def assert_ran(done, kind, accel):
    """The ranks themselves say what they ran on."""
    assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()
    user, boot_id, *_, first, second = done.stdout.decode().splitlines()
    found = selftest.places_of_ranks(done.stdout.decode(), boot_id)
    assert found == [selftest.Place(system=kind.flags[1], accel=accel)] * 2
    assert first == second == "8192"
    if boot_id != selftest.boot_id():
        assert user != "0", "the lab node's user is an ordinary one"
    osv_record.note_seen(kind, accel)

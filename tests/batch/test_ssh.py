"""A job on two nodes that no batch system gave it."""

from tests.batch.cluster import HOME, wait_for
from tests.batch.test_jobs import MEMORY, RANKS, in_guests
from tests.vm.harness import lines

KEYS = """
mkdir -p .ssh; cd .ssh
ssh-keygen -q -t ed25519 -N '' -f id_ed25519
ssh-keygen -q -t ed25519 -N '' -f host
cp id_ed25519.pub authorized_keys
echo "n2 $(cat host.pub)" >known_hosts
"""
SSHD = ("/usr/sbin/sshd", "-De", "-f/dev/null", "-oStrictModes=no", "-oPidFile=none")


def test_agents_start_through_ssh(slurm):
    """Only the cluster's nodes are used, and not its Slurm."""
    slurm.run("sh", "-ec", KEYS)
    slurm.shell("mkdir -p /run/sshd", "n2")
    slurm.daemon("n2", *SSHD, f"-h{HOME}/.ssh/host")
    try:
        wait_for(lambda: not slurm.run("ssh", "n2", "true", node="n1", check=False).returncode, 30)
        script = f"mpirun {RANKS} sum; mpirun {MEMORY}"
        done = slurm.run(
            "osvhpc", "job", "run", "--nodes", "n1:1,n2:1", "sh", "-ec", script, node="n1"
        )
        bare = slurm.run("mpirun", "-np", 2, "--oversubscribe", RANKS, "sum")
        assert in_guests(done.stdout) == (2, lines(bare.stdout))
        slurm.assert_clean()
    finally:
        slurm.end("sshd", "n2")

"""A job on a real cluster, watched from a node that its guest is not on."""

import json

from tests.guests import OSV_KINDS, usable

SCRIPT = """#!/bin/sh
#PBS -l nodes=3:ppn=1
cd "$PBS_O_WORKDIR"
mpirun -np 2 /srv/programs/ranks wait
"""


def test_totals_go_on_when_a_guest_moves(slurm_of_three):
    cluster = slurm_of_three
    cluster.configure(kernel=usable(OSV_KINDS[0]).env["OSVHPC_KERNEL"])
    job = cluster.submit(SCRIPT, "-vm", "distro=osv,ram=256M,spare_nodes=1")
    job.await_files("ready-0", "ready-1")

    def second_guest():
        return json.loads(cluster.run("osvhpc", "ps", "--json", job.id).stdout)[0]["guests"][1]

    before = second_guest()
    assert "OSv v" in cluster.run("osvhpc", "console", job.id, before["name"]).stdout
    cluster.run("osvhpc", "migrate", job.id, "n2")
    after = second_guest()
    cluster.run("osvhpc", "console", job.id, before["name"])
    (job.folder / "go").touch()
    assert job.ended() == 0, job.describe()
    last = second_guest()
    assert (before["node"], after["node"], last["state"]) == ("n2", "n3", "ended")
    assert before["cpu_seconds"] < after["cpu_seconds"] < last["cpu_seconds"]
    assert last["sent_bytes"] > last["ranks"][0]["sent_bytes"] >= 4 << 20
    assert "to n3, paused for" in cluster.run("osvhpc", "report", job.id, "-o", "-").stdout

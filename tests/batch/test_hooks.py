"""The hooks as root on two nodes, called just as Torque 6.1.3 was recorded calling them."""

import json
import shlex
import subprocess

import pytest

from osvhpc.batch import hook_request
from tests.batch.cluster import UID, USER, wait_for

PRIV = "/var/spool/recorded/mom_priv"
WANTS = hook_request.HookRequest([], {}, 2, True, True)
SITE = {"bridge": "br0", "ramdisk_size": "32M"}
# Sends a frame through a tap, or prints the first that arrives, as a guest would.
TAP = """
import fcntl, os, struct, sys
fcntl.ioctl(tap := os.open("/dev/net/tun", os.O_RDWR), 0x400454CA,
            struct.pack("16sH", sys.argv[1].encode(), 0x1002))
head = b"\\xff" * 6 + b"\\x02" * 6 + b"\\x88\\xb5"
print(flush=True)
while sys.argv[2:]:
    os.write(tap, head + sys.argv[2].encode().ljust(60))
    __import__("time").sleep(0.2)
while not (frame := os.read(tap, 2000)).startswith(head):
    pass
print(frame[14:].decode().strip())
"""


@pytest.fixture
def nodes(slurm):
    """Only the cluster's nodes are used, and not its Slurm."""
    slurm.configure(site=SITE)
    for node in slurm.nodes:
        slurm.shell(f"mkdir -p {PRIV}/jobs; osvhpc hook install torque --at {PRIV}", node)
    yield slurm
    for node in slurm.nodes:
        release = 'for job in $(ls /run/osvhpc); do osvhpc hook release "$job"; done'
        slurm.shell(f"{release}; rm -r {PRIV}", node)


def call(cluster, node, hook, job, wants=WANTS, user=USER):
    """With no HOME or USER, five of the daemon's descriptors, and for one hook no output."""
    other = wants if isinstance(wants, str) else hook_request.encode(wants)
    resources = f"nodes=2:ppn=2,other={other},neednodes=2:ppn=2"
    stem = f"{PRIV}/jobs/{job.replace('[', '-').replace(']', '')}"
    first, script = [job, user, user, "--help $(id)"], f"{stem}.SC"
    if hook.startswith("prologue"):
        words, after = [*first, resources, "batch", "", script], f"touch {stem}.JB"
    else:
        words = [*first, "62", resources, "cput=00:00:00", "batch", "", "0", script]
        after = f"rm -f {stem}.JB"
    streams = " ".join(f"{fd}</etc/passwd" for fd in range(3, 8))
    streams += " >&- 2>&-" * (hook == "epilogue.parallel")
    line = f"env -i PATH=/bin:/usr/bin {PRIV}/{hook} {shlex.join(words)} {streams}"
    done = cluster.run("sh", "-ec", f"{line}; {after}", node=node, root=True)
    assert done.stdout == ""
    return done.stderr


def prepared(cluster, node, job):
    return json.loads(cluster.run("cat", f"/run/osvhpc/{job}/prepared.json", node=node).stdout)


def test_prologues_prepare_and_epilogues_reclaim_however_often(nodes):
    job = "21[1].n1"
    assert call(nodes, "n1", "epilogue", job) == ""
    for node, hook in (("n2", "prologue.parallel"), ("n1", "prologue"), ("n1", "prologue")):
        assert call(nodes, node, hook, job) == ""
        record = prepared(nodes, node, job)
        owners = [f"/sys/class/net/{tap}/owner" for tap in record["taps"]]
        assert nodes.run("cat", *owners, node=node).stdout.split() == [str(UID)] * 2
    # Root must not follow what the user puts on the ram disk.
    keep = nodes.run_folder() / "keep"
    keep.touch()
    nodes.run("ln", "-s", nodes.inside(keep.parent), record["ramdisk"], node="n1")
    too_much = ("dd", "if=/dev/zero", f"of={record['ramdisk']}/big", "bs=1M", "count=33")
    assert "No space" in nodes.run(*too_much, node="n1", check=False).stderr
    for node, hook in (("n2", "epilogue.parallel"), ("n1", "epilogue"), ("n1", "epilogue")):
        assert call(nodes, node, hook, job) == ""
    nodes.assert_clean()
    assert keep.exists()


def test_a_jobs_network_carries_its_own_frames_alone(nodes):
    taps = {}
    for job in ("30.n1", "31.n1"):
        for node in nodes.nodes:
            call(nodes, node, "prologue.parallel", job)
            taps[job, node] = prepared(nodes, node, job)["taps"][0]

    def on_tap(job, node, *text):
        words = ("timeout", 20, "python", "-c", TAP, taps[job, node], *text)
        process = subprocess.Popen(nodes.command(*words, node=node), stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"\n"
        return process

    listeners = [on_tap(job, "n2") for job in ("30.n1", "31.n1")]
    senders = [on_tap("31.n1", "n1", "for 31")]
    assert listeners[1].communicate()[0] == b"for 31\n"
    frame = b"\x08\0\0\0\0\0\x1e\0" + b"\xff" * 6 + b"\x02" * 6 + b"\x88\xb5" + b"forged".ljust(60)
    send = f"from socket import *; socket(type=SOCK_DGRAM).sendto({frame}, ('n2', 8786))"
    nodes.run("python", "-c", send)
    senders.append(on_tap("30.n1", "n1", "for 30"))
    assert listeners[0].communicate()[0] == b"for 30\n"
    # Packets on the job's bridge itself would be the host's to take.
    overhear = (
        f"from socket import *; s = socket(AF_PACKET, SOCK_RAW); s.bind(('ovb{30:06x}', 0x88B5))"
        "; s.settimeout(1); print(s.recv(99))"
    )
    heard = nodes.run("python", "-c", overhear, node="n2", root=True, check=False)
    assert (heard.stdout, "timed out" in heard.stderr) == ("", True)
    nodes.end("/dev/net/tun", "n1")
    for sender in senders:
        sender.communicate()


@pytest.mark.parametrize(
    ("site", "user", "reason"),
    [
        ({"bridge": "absent0"}, USER, "absent0 does not exist"),
        ({"excluded_hosts": "n*"}, USER, "no guests on n1"),
        (SITE, "nobody here", "no user"),
    ],
)
def test_a_failure_is_left_for_the_job_to_find(nodes, site, user, reason):
    nodes.configure(site=site)
    said = call(nodes, "n1", "prologue", "40.n1", user=user)
    assert said.startswith("osvhpc: hook on n1: ")
    assert reason in prepared(nodes, "n1", "40.n1")["error"]
    call(nodes, "n1", "epilogue", "40.n1", user=user)
    nodes.assert_clean()


def test_other_jobs_and_nonsense_are_passed_over(nodes):
    for other in ("mine", "osvhpc1-AAAA"):
        assert call(nodes, "n1", "prologue", "50.n1", other) == ""
    assert "not a job's id" in call(nodes, "n1", "prologue", "../50")
    nodes.shell("chown alice /etc/osvhpc/config.yaml")
    try:
        assert "other than root" in call(nodes, "n1", "prologue", "50.n1")
    finally:
        nodes.shell("chown root /etc/osvhpc/config.yaml")
    assert nodes.leftovers() == []


def test_a_node_whose_epilogue_never_runs_is_reclaimed(nodes):
    for job in ("60.n1", "61.n1"):
        call(nodes, "n2", "prologue.parallel", job)
    nodes.shell(f"rm {PRIV}/jobs/61.n1.JB", "n2")
    wait_for(lambda: nodes.shell("ls /run/osvhpc", "n2") == "60.n1\n", 30)
    assert not [line for line in nodes.leftovers() if f"{61:06x}" in line]
    assert prepared(nodes, "n2", "60.n1")["taps"]


def test_no_user_can_hold_the_hooks_up(nodes):
    call(nodes, "n1", "prologue", "70.n1")
    lock_all = """
import fcntl, os, subprocess, sys
for name in subprocess.check_output(["find", "/run/osvhpc", "-readable"], text=True).split():
    fcntl.flock(os.open(name, os.O_RDONLY), fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""
    command = nodes.command("python", "-c", lock_all, node="n1")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        assert user.stdout.readline() == b"\n"
        assert call(nodes, "n1", "prologue", "71.n1") == ""
        for job in ("70.n1", "71.n1"):
            assert call(nodes, "n1", "epilogue", job) == ""
    nodes.assert_clean()


@pytest.mark.parametrize("way", ["variable", "site file"])
def test_a_prologue_runs_no_qemu_of_the_users(nodes, way):
    folder = nodes.run_folder()
    own = nodes.inside(folder)
    (folder / "qemu").write_text(f"#!/bin/sh\ntouch {own}/ran\n")
    (folder / "qemu").chmod(0o755)
    (folder / "site.yaml").write_text(f"qemu: {own}/qemu\n")
    env = {"OSVHPC_QEMU": f"{own}/qemu"}
    if way == "site file":
        env["OSVHPC_SITE_CONFIG"] = f"{own}/site.yaml"
    boot = "import sys; from osvhpc.batch import installation as i; from osvhpc.batch.hooks import"
    boot += f" hook_user as u; u.run({USER!r}, i.command() + sys.argv[1:], {env!r}, 60)"
    words = ("job", "boot", "--id", "80.n1", "--nodes", "n1:1")
    done = nodes.run("python", "-c", boot, *words, node="n1", root=True, check=False)
    assert "must not run outside the job" in done.stderr
    assert not (folder / "ran").exists()

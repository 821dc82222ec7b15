"""What a seed gives a cloud guest. Boots are slow, so many tests look at what one job did."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from osvhpc.vm.qemu import GATEWAY
from tests.vm import nfs_server, site_services
from tests.vm.harness import Job, Kind, lines, run

pytestmark = pytest.mark.timeout(900)
UID, GID = nfs_server.OWNER
JOB_NAME = "a 'b' $(id)"
SCRIPTS = {
    "guest_prologue": """
        cloud-init schema --config-file /run/osvhpc-seed/user-data >/run/schema 2>&1
        echo "status $?" >>/run/schema
        install -m 666 /dev/null /data/order && echo "guest_prologue $(id -u)" >>/data/order""",
    "vm_prologue": 'echo "vm_prologue $(id -u)" >>/data/order',
    "vm_epilogue": 'echo "vm_epilogue $(id -u)" >>/data/order',
    "guest_epilogue": 'echo "guest_epilogue $(id -u)" >>/data/order',
    "rank": """
        "$@" || exit
        [ "$OMPI_COMM_WORLD_RANK" = 0 ] || exit 0
        echo "rank $(id -u)" >>/data/order; echo kept >/data/result
        (cd /data && exec sleep 1000) </dev/null >/dev/null 2>&1 &
        { id -u; id -g; hostname; getent passwd "$(id -u)" | cut -d: -f6; } >account
        cat /run/schema >schema; cat /etc/motto /run/commanded >metadata
        getent hosts licence.site.test >dns; findmnt -no FSTYPE -T . >share
        echo written >/site/by-a-rank
        touch ready; until [ -e go ]; do sleep 0.2; done""",
}
METADATA = """\
#cloud-config
write_files:
- {path: /etc/motto, content: "größe: $HOME\\n", permissions: 0644}
runcmd:
- echo commanded >/run/commanded
"""


@dataclass(frozen=True)
class Wrapped(Kind):
    """Its commands run behind other words."""

    before: tuple = ()

    def command(self, *words, **options):
        return [*self.before, *super().command(*words, **options)]


def script(path, text):
    path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def at_site(cloud, server, folder, before=(), **settings):
    (folder / "site.yaml").write_text(yaml.safe_dump({"cloud": settings}))
    env = {"OSVHPC_SITE_CONFIG": str(folder / "site.yaml")}
    return Wrapped(cloud.name, cloud.flags, env, (*server.enter, *before))


def as_a_user(folder):
    """Words that run a command as a user whom only that command's /etc/passwd knows."""
    line = f"ada:x:{UID}:{GID}::{os.environ['HOME']}:/bin/sh\n"
    (folder / "passwd").write_text(line + Path("/etc/passwd").read_text())
    known = ("sh", "-c", 'mount --bind "$0" /etc/passwd && exec "$@"', str(folder / "passwd"))
    return ("unshare", "--mount", *known, "unshare", f"--map-user={UID}", f"--map-group={GID}")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with nfs_server.serving(tmp_path_factory.mktemp("nfs")) as serving:
        yield serving


@dataclass(frozen=True)
class Provisioned:
    folder: Path
    ended: tuple
    ssh: object
    ssh_with_another_key: object

    def seen(self, name):
        return (self.folder / "work" / name).read_text()

    def on_disk(self, name):
        command = ["debugfs", "-R", f"cat {name}", self.folder / "data.img"]
        return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def provisioned(cloud, server, programs, tmp_path_factory):
    """A job with every feature of the seed, run by a user who is not root."""
    folder = tmp_path_factory.mktemp("provisioned")
    paths = {name: str(script(folder / name, text)) for name, text in SCRIPTS.items()}
    (folder / "meta.yaml").write_text(METADATA)
    subprocess.run(["mkfs.ext4", "-q", folder / "data.img", "16M"], check=True)
    kind = at_site(
        *(cloud, server, folder, as_a_user(folder)),
        nfs=[f"{GATEWAY}:{server.export} /site"],
        dns=[GATEWAY],
        ntp=[GATEWAY],
        **{name: paths[name] for name in ("guest_prologue", "guest_epilogue")},
    )
    vm = f"share_by=virtiofs,share={programs}:{folder},vcpus=1,disk=../data.img"
    vm += ",metadata=../meta.yaml,vm_prologue=../vm_prologue,vm_epilogue=../vm_epilogue"
    words = ("-np", 2, paths["rank"], programs / "ranks", "sum")
    command = [*server.enter, sys.executable, site_services.__file__, folder / "time-asked"]
    with subprocess.Popen(command) as services:
        try:
            with Job(kind, folder / "work", *words, vm=vm, PBS_JOBNAME=JOB_NAME) as job:
                job.await_files("ready")
                (config,) = job.private_folder.glob("*/ssh_config")
                remote = """sh -lc 'id -u; echo "$PBS_JOBNAME"'"""
                ssh = [*server.enter, "ssh", "-F", config, "guest", remote]
                logged_in = run(ssh, programs)
                name = config.with_name("known_hosts").read_text().split()[0]
                (other,) = job.private_folder.rglob("user_key.pub")
                config.with_name("known_hosts").write_text(f"{name} {other.read_text()}")
                refused = run(ssh, programs)
                return Provisioned(folder, job.finish(), logged_in, refused)
        finally:
            services.kill()


def test_mpi_gives_bare_metals_result(provisioned, programs, tmp_path):
    bare = run(["mpirun", "-np", 2, programs / "ranks", "sum"], tmp_path)
    status, stdout, stderr = provisioned.ended
    assert (status, lines(stdout), stderr) == (0, lines(bare.stdout), "")


def test_the_user_is_the_hosts(provisioned):
    uid, gid, hostname, home = provisioned.seen("account").splitlines()
    assert (int(uid), int(gid), home) == (UID, GID, os.environ["HOME"])
    assert re.fullmatch(r"v.+-1", hostname)


def test_cloud_init_accepts_the_seed(provisioned):
    assert re.fullmatch(r"Valid .*\nstatus 0\n", provisioned.seen("schema"))


def test_metadata_is_merged(provisioned):
    assert provisioned.seen("metadata") == "größe: $HOME\ncommanded\n"


def test_scripts_run_in_order_as_root_or_the_user(provisioned):
    assert provisioned.on_disk("order").splitlines() == [
        *("guest_prologue 0", f"vm_prologue {UID}", f"rank {UID}"),
        *(f"vm_epilogue {UID}", "guest_epilogue 0"),
    ]


def test_the_disk_is_unmounted_though_it_was_busy(provisioned):
    header = subprocess.check_output(["dumpe2fs", "-h", provisioned.folder / "data.img"], text=True)
    assert "needs_recovery" not in header
    assert provisioned.on_disk("result") == "kept\n"


def test_ssh_has_the_jobs_environment(provisioned):
    assert (provisioned.ssh.stdout.decode(), provisioned.ssh.stderr) == (
        f"{UID}\n{JOB_NAME}\n",
        b"",
    )


def test_ssh_refuses_another_host_key(provisioned):
    assert provisioned.ssh_with_another_key.status == 255
    assert b"Host key verification failed" in provisioned.ssh_with_another_key.stderr


def test_the_sites_dns_and_ntp_are_asked(provisioned):
    assert provisioned.seen("dns").split() == [site_services.ADDRESS, "licence.site.test"]
    assert (provisioned.folder / "time-asked").exists()


def test_folders_come_by_virtiofs_and_nfs(provisioned, server):
    assert provisioned.seen("share") == "virtiofs\n"
    written = server.export / "by-a-rank"
    assert (written.read_text(), written.stat().st_uid) == ("written\n", UID)


def test_no_rank_starts_without_its_mounts(cloud, server, tmp_path):
    kind = at_site(cloud, server, tmp_path, nfs=[f"{GATEWAY}:{server.forbidden} /site"])
    result = run(
        kind.command("exec", "echo", "started", vm="vcpus=1"), tmp_path, kind.environment()
    )
    assert (result.status, result.stdout) == (125, b"")
    assert re.search(rb"cannot mount /site: .*\n.*the export must allow", result.stderr)

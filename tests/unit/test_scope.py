"""Every key acts or is refused, under every command and in every kind of guest. Nothing boots."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from osvhpc.core import places
from osvhpc.core.config import scope, settings
from osvhpc.core.config.options import SECTIONS
from osvhpc.core.errors import UsageError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import abilities, choose, layout, sandbox
from osvhpc.guests.cloud import cloud_guest
from osvhpc.guests.linux import builtin
from osvhpc.guests.osv import image_guest, image_ranks, osv_guest
from osvhpc.guests.plan import GuestPlan, GuestRequest, Place
from osvhpc.job.protocol import rendezvous
from osvhpc.job.state.ledger import Job, Ledger
from osvhpc.packages.kernels import osv_kernels
from osvhpc.vm.spec import MachineSpec

LAUNCHES, SCRIPTS = "one-shot job vsub", "job vsub"
ALL, ANY = f"{LAUNCHES} run", "osv image builtin cloud"
# The last key of each list, the commands under which it acts, and the guests in which it does.
GRID = [
    *((text, ALL, ANY) for text in ("ram=1G", "vcpus=2", "arch=x86_64", "hypervisor=skvm")),
    *((text, ALL, ANY) for text in ("accel=tcg", "qemu=kvm", "boot_timeout=9", "network=outbound")),
    *((text, ALL, ANY) for text in ("iocm=no", "unclot=no", "vcpu_pinning=off", "spare_nodes=0")),
    *((text, ALL, ANY) for text in ("fs_type=sharedfs", "orted=host", "keep_alive=no")),
    *((text, LAUNCHES, ANY) for text in ("share=/", "vms_per_node=2", "vcpu_pinning=on")),
    *((text, LAUNCHES, ANY) for text in ("iocm=yes", "vrdma=yes", "fabric=tap", "unclot=yes")),
    ("iocm=yes,iocm_min_cores=2", LAUNCHES, ANY),
    ("iocm=yes,iocm_max_cores=2", LAUNCHES, ANY),
    ("unclot_shmem=1G", LAUNCHES, ANY),
    ("huge_pages=yes", LAUNCHES, ANY),
    ("vms_per_node=2,unclot=yes", LAUNCHES, "osv image builtin"),
    ("fabric=host", LAUNCHES, "osv image"),
    ("sandbox=yes", LAUNCHES, "osv builtin"),
    ("root=/a", LAUNCHES, "osv builtin"),
    ("share_by=9p", LAUNCHES, "builtin cloud"),
    ("vm_prologue=/a", LAUNCHES, "builtin cloud"),
    ("vm_epilogue=/a", LAUNCHES, "builtin cloud"),
    ("network=none", ALL, "builtin cloud"),
    ("metadata=/a", ALL, "image cloud"),
    ("disk=/a", LAUNCHES, "cloud"),
    ("spare_nodes=1", SCRIPTS, ANY),
    ("orted=guest", SCRIPTS, "osv cloud"),
    ("checkpoint=1", LAUNCHES, "osv builtin job:cloud vsub:cloud"),
    ("restore=nosuchjob", LAUNCHES, "osv builtin job:cloud vsub:cloud"),
    ("fs_type=ramdisk", SCRIPTS, "cloud"),
    ("keep_alive=yes", "vsub", ANY),
    ("requeue=yes", "vsub", "osv builtin"),
    ("requeue=yes,keep_alive=yes", "", ANY),
    *((text, "", ANY) for text in ("iocm_min_cores=2", "iocm_max_cores=2")),
    *((text, "", ANY) for text in ("unclot=no,unclot_shmem=1G", "vms_per_node=2,unclot_shmem=1G")),
    *((text, "", ANY) for text in ("share_by=none,share=/", "fabric=host,vrdma=yes")),
]
CHOOSING = ("guest", "img", "distro")
KINDS = {
    "osv": ("osv", ""),
    "builtin": ("linux", ""),
    "image": (None, "img=/composed"),
    "cloud": (None, "img=/cloud"),
}
CELLS = [*itertools.product(LAUNCHES.split(), KINDS), ("run", "image")]


@pytest.fixture(autouse=True)
def planners(monkeypatch, home):
    """Each kind's planner only says that it was reached."""
    planned = {"osv": osv_guest, "builtin": builtin, "image": image_ranks, "cloud": cloud_guest}
    for kind, module in planned.items():
        monkeypatch.setattr(
            module, "prepare", lambda request, *_, kind=kind: GuestPlan(kind, request.machine, ())
        )
    monkeypatch.setattr(choose.view, "root_of", lambda *_: None)
    monkeypatch.setattr(sandbox, "confine", lambda request: request)
    monkeypatch.setattr(osv_kernels, "choose", lambda _: "a kernel")
    monkeypatch.setattr(choose.vector_support, "obstacle", lambda *_: None)
    monkeypatch.setattr(image_guest, "named", lambda s: s.vm.img == "/composed" and Path("/"))
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(home / "site.yaml"))
    (home / "osvhpc").mkdir()


def start(command, guest, vm, env=None):
    """Goes as far as the planner. Gives the kind of guest, and the notices."""
    chosen, notices = settings.load(guest, vm, env=env or {}), []
    if command != "one-shot":  # `osvhpc exec` leaves all to its agent
        abilities.vet(chosen, command, notices.append)
    if command == "run":
        return "image", notices
    rank = RankRequest(1, 0, False, "/bin/true", None, ["true"], {}, "/", 0, [0], [], [], 0, 0)
    request = GuestRequest(
        *((rank,), chosen, layout.plan([[0]], 1, [0]), MachineSpec("qemu", "tcg", 1, 1, 1)),
        *(Place("guest", persistent=command != "one-shot"), Path("/"), notices.append),
        idle=True,
    )
    return choose.prepare(request).title, notices


def cells(text, commands, kinds):
    for command, kind in CELLS:
        acts = command in commands.split() and bool({kind, f"{command}:{kind}"} & {*kinds.split()})
        guest, img = (None, "") if command == "run" else KINDS[kind]
        yield command, kind, guest, img, acts or (command, text) == ("run", "network=none")


def pairs(text):
    return [item.split("=") for item in text.split(",")]


def test_every_key_has_a_scope_and_a_row_of_the_grid():
    keys = {*SECTIONS[""], *SECTIONS["vm"]}
    ruled = {key for rule in scope.RULES for key in rule.keys}
    assert sorted([*ruled, *scope.EVERYWHERE, *scope.RESOURCES]) == sorted(keys)
    assert {pairs(text)[-1][0] for text, *_ in GRID} == keys - {*scope.RESOURCES, *CHOOSING}


@pytest.mark.parametrize(("text", "commands", "kinds"), GRID, ids=[row[0] for row in GRID])
def test_what_is_asked_for_acts_or_is_refused(text, commands, kinds):
    key, value = pairs(text)[-1]
    vm, env = ("", {f"OSVHPC_{key.upper()}": value}) if key in SECTIONS[""] else (text, {})
    for command, kind, guest, img, acts in cells(text, commands, kinds):
        if acts:
            assert start(command, guest, [img, vm], env) == (kind, [])
            continue
        with pytest.raises(UsageError, match="cannot act here") as refusal:
            start(command, guest, [img, vm], env)
        assert refusal.value.message.partition("=")[0] in dict(pairs(text))
        assert refusal.value.hint.startswith("leave it out, or ")


@pytest.mark.parametrize("file", [places.user_settings, places.site_settings])
@pytest.mark.parametrize(("text", "commands", "kinds"), GRID, ids=[row[0] for row in GRID])
def test_a_default_fails_no_job(text, commands, kinds, file):
    lines = "{" + ", ".join(map(": ".join, pairs(text))) + "}"
    Path(file()).write_text(lines if pairs(text)[0][0] in SECTIONS[""] else f"vm: {lines}")
    for command, kind, guest, img, acts in cells(text, commands, kinds):
        if text == "sandbox=yes" and not acts:  # but for this one, which is never dropped
            with pytest.raises(UsageError, match="sandbox=true cannot act here"):
                start(command, guest, [img])
            continue
        chosen, notices = start(command, guest, [img])
        assert (chosen, bool(notices)) == (kind, not acts and file is places.user_settings)


@pytest.mark.parametrize(
    ("vm", "env"), [("img=/a", {}), ("distro=debian", {}), ("", {"OSVHPC_GUEST": "linux"})]
)
def test_run_boots_no_other_guest(vm, env):
    with pytest.raises(UsageError, match="`osvhpc run` boots"):
        start("run", None, [vm], env)


@pytest.mark.parametrize(
    ("vm", "env"), [("share_by=9p", {}), ("vm_epilogue=/a", {}), ("", {"OSVHPC_NETWORK": "none"})]
)
def test_a_key_that_needs_linux_chooses_it(vm, env):
    kind, (notice,) = start("one-shot", None, [vm], env)
    assert (kind, notice.startswith("using a Linux guest: ")) == ("builtin", True)


@pytest.mark.parametrize("command", LAUNCHES.split())
def test_a_key_that_needs_osv_is_refused_at_a_fallback(command, monkeypatch):
    monkeypatch.setattr(choose.view, "root_of", lambda *_: None)
    monkeypatch.setattr(sandbox, "confine", lambda request: request)
    monkeypatch.setattr(osv_kernels, "choose", lambda _: None)
    with pytest.raises(UsageError, match="fabric=host cannot act"):
        start(command, None, ["fabric=host"])


def osvhpc(folder, *words, **env):
    command = [sys.executable, "-m", "osvhpc", *words]
    env = os.environ | {"OSVHPC_ACCEL": "tcg"} | env
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "line",
    [
        "mpirun --vm restore=nosuchjob,distro=debian -np 2 touch ran",
        "mpirun --vm checkpoint=1,fabric=host,vms_per_node=2 -np 2 touch ran",
        "mpirun --vm spare_nodes=1 -H localhost touch ran",
        "exec --vm checkpoint=1,share_by=9p touch ran",
        "job run --vm keep_alive=true touch ran",
        "run --vm vms_per_node=2 image",
    ],
)
def test_each_command_refuses_with_status_2(tmp_path, line):
    done = osvhpc(tmp_path, *line.split())
    assert (done.returncode, done.stderr.count("cannot act here")) == (2, 1), done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "variable", "refused"),
    [("--vm ram=2G", "", True), ("", "vcpus=3", True), ("--vm ram=512", "ram=1G", False)],
)
def test_a_launch_in_a_job_cannot_change_its_guests(tmp_path, flags, variable, refused):
    (ledger := Ledger.of("7")).create()
    job = Job("7", "name", "user", ["sh"], "/", 0, vm=["ram=512M"], env={"OSVHPC_VM": "ram=1G"})
    ledger.write_job(job)
    env = {rendezvous.JOB: "7", "OSVHPC_VM": variable}
    done = osvhpc(tmp_path, "exec", *flags.split(), "true", **env)
    assert ("the job's guests are up" if refused else "job 7 has no agent") in done.stderr


@pytest.mark.parametrize(
    ("vm", "words"), [("fabric=tap", "no tap device"), ("vrdma=yes", "RoCE adapter")]
)
def test_a_jobs_only_guest_gets_the_device_that_is_asked_for(tmp_path, vm, words):
    done = osvhpc(tmp_path, "exec", "--vm", vm, "true")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_a_path_in_a_file_is_found_in_an_ascii_locale(tmp_path):
    (tmp_path / "müller").write_text("not a list of CPUs")
    Path(places.user_settings()).write_bytes(f"vm: {{vcpu_pinning: {tmp_path}/müller}}".encode())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = osvhpc(tmp_path, "exec", "true", **ascii_only)
    assert "müller: 'notalistofCPUs' is not a list of CPUs" in done.stderr

"""What hooks read, and their installer. tests/batch runs them as root on a node."""

import base64
import getpass
import json
import os
import select
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.batch import hook_request, installation
from osvhpc.batch.hooks import hook_calls, hook_install, hook_network, hook_user
from osvhpc.core import descriptors
from osvhpc.core.errors import OsvhpcError, UsageError

REQUEST = hook_request.HookRequest(["--vm=disk=/a b\\,'c"], {"OSVHPC_HOME": "/h"}, 2, True, False)


def forged(*fields):
    return "osvhpc1-" + base64.urlsafe_b64encode(json.dumps(fields).encode()).decode()


def test_a_request_is_one_plain_word():
    word = hook_request.encode(REQUEST)
    assert word.replace("-", "").replace("_", "").isalnum()
    assert hook_request.find(f"nodes=2:ppn=2,other=mine:{word},neednodes=2") == REQUEST


def test_a_long_request_keeps_what_root_needs():
    found = hook_request.find(
        hook_request.encode(REQUEST._replace(flags=["--vm=disk=/" + "a" * 3000]))
    )
    assert found == REQUEST._replace(flags=[], complete=False)


@pytest.mark.parametrize(
    "change",
    [
        {"env": {"LD_PRELOAD": "/x"}},
        {"env": {"OSVHPC_HOME": "\0"}},
        {"flags": ["--id=7"]},
        {"flags": "--vm=a"},
        {"guests": -1},
        {"guests": 1.5},
    ],
)
def test_an_unsound_request_is_none(change):
    assert hook_request.find(forged(*REQUEST)) == REQUEST
    assert hook_request.find(forged(*REQUEST._replace(**change))) is None


JSON = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner))


@given(st.lists(JSON, max_size=7), st.text())
def test_no_text_makes_a_request_by_chance(fields, text):
    assert hook_request.find(forged(*fields)) is None
    assert hook_request.find(f"osvhpc1-{text}") is None


@pytest.mark.parametrize("job", ["", "..", "1/../../etc", "1.a/b", "-rf", "1\n"])
def test_a_job_id_is_never_a_path(job):
    with pytest.raises(UsageError):
        hook_calls.job_id(job)


def test_jobs_that_run_together_get_different_networks():
    jobs = [f"{n}.n1" for n in range(5000)]
    jobs += [f"{n}[{member}].n1" for n in range(100, 200) for member in range(1000)]
    numbers = set(map(hook_network.number_of, jobs))
    assert (len(numbers), max(numbers) < 1 << 24) == (len(jobs), True)


def test_node_lists():
    assert hook_user.torque_nodes("    exec_host = n2/0-1,5+n1/3\n") == "n2:3,n1:1"
    assert hook_user.slurm_nodes("   Nodes=n[1-2] CPU_IDs=0-3 Mem=0\n") == "n1:4,n2:4"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder in which every hook, ours included, only notes its call."""
    monkeypatch.setattr(installation, "command", lambda **_: ["echo", "ours"])
    (folder := tmp_path / "it's here").mkdir()
    return folder


def put(path, body):
    path.write_text(f'#!/bin/sh\necho "${{0##*/}}" "$@"\n{body}\n')
    path.chmod(0o755)


def call(path, *arguments):
    done = subprocess.run([path, *arguments], capture_output=True, text=True)
    return done.returncode, done.stdout.splitlines()


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


def test_torques_own_hooks_keep_running_and_come_back(site):
    put(site / "prologue", '[ "$1" = fine ] || exit "$1"')
    put(site / "prologue.parallel", "kill -9 $$")
    put(site / "epilogue", "exit 3")
    before = contents(site)
    hook_install.install_torque(site)
    once = contents(site)
    hook_install.install_torque(site)
    assert contents(site) == once
    assert call(site / "prologue", "fine") == (0, ["prologue.site fine", "ours hook prologue fine"])
    assert call(site / "prologue", "2") == (2, ["prologue.site 2"])
    assert call(site / "prologue.parallel")[0] == 0
    assert call(site / "epilogue") == (3, ["ours hook epilogue", "epilogue.site"])
    assert call(site / "epilogue.parallel", "a") == (0, ["ours hook epilogue.parallel a"])
    hook_install.uninstall_torque(site)
    assert contents(site) == before
    assert hook_install.uninstall_torque(site) == []


def test_a_hook_succeeds_when_osvhpc_has_gone(site, monkeypatch):
    monkeypatch.setattr(installation, "command", lambda **_: ["/nonexistent"])
    hook_install.install_torque(site)
    assert [call(site / name)[0] for name in hook_install.TORQUE_HOOKS] == [0] * 4


def test_a_hook_that_others_can_write_is_not_adopted(site):
    put(site / "epilogue", "")
    (site / "epilogue").chmod(0o777)
    with pytest.raises(OsvhpcError, match="can be changed"):
        hook_install.install_torque(site)
    assert list(contents(site)) == ["epilogue"]


@pytest.mark.parametrize("ending", ["", "\n"])
def test_slurms_own_hooks_keep_running_and_come_back(site, ending):
    for name in ("pro-1", "pro-2"):
        put(site / name, "")
    config = site / "slurm.conf"
    config.write_text(f'TaskProlog=/t\n prolog = "{site}/pro-*" # ours\n#Epilog=/old{ending}')
    before = contents(site)
    hook_install.install_slurm(config)
    hook_install.install_slurm(config)
    active = [line for line in config.read_text().splitlines() if not line.startswith("#")]
    assert [line.partition("=")[0] for line in active] == ["TaskProlog", "Prolog", "Epilog"]
    assert call(site / "osvhpc-prolog") == (0, ["pro-2", "pro-1", "ours hook slurm-prolog"])
    assert call(site / "osvhpc-epilog") == (0, ["ours hook slurm-epilog"])
    hook_install.uninstall_slurm(config)
    assert contents(site) == before


def test_a_hook_in_an_included_file_is_not_overridden(site):
    (site / "slurm.conf").write_text("Include more.conf\n")
    (site / "more.conf").write_text("Epilog=/theirs\n")
    before = contents(site)
    with pytest.raises(UsageError, match=r"more\.conf sets a hook"):
        hook_install.install_slurm(site / "slurm.conf")
    assert contents(site) == before


def left_behind(tmp_path, *may_stay):
    """The pid of a daemon's grandchild that ignores SIGTERM, started by a hook."""
    daemon = "trap '' TERM; sleep 600 & echo $! >pid; wait"
    script = 'cd "$1"; setsid sh -c "$2" & until [ -s pid ]; do sleep 0.01; done; cat pid'
    command = ["sh", "-c", script, "-", str(tmp_path), daemon]
    return int(hook_user.run(getpass.getuser(), command, {}, 60, *may_stay))


def test_a_hook_kills_what_a_users_command_leaves(tmp_path):
    assert not os.path.exists(f"/proc/{left_behind(tmp_path)}")


def test_what_a_prologue_leaves_lasts_as_long_as_the_job(tmp_path):
    (job := tmp_path / "job").touch()
    pid = left_behind(tmp_path, job.exists)
    with open(descriptors.exit_descriptor(pid)) as ended:
        assert select.select([ended], [], [], 1)[0] == []
        job.unlink()
        assert select.select([ended], [], [], 60)[0] == [ended]


def test_a_users_command_that_fails_or_hangs_is_reported():
    for script, words in (("echo no; exit 3", "status 3: 'no'"), ("sleep 600", "within 2 s")):
        with pytest.raises(OsvhpcError, match=words):
            hook_user.run(getpass.getuser(), ["sh", "-c", script], {}, 2)

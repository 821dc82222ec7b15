"""vsub and the hook under OpenPBS, as far as they go without one."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from osvhpc.batch import hook_request, openpbs
from osvhpc.batch.hooks import hook_calls, openpbs_hook
from osvhpc.batch.submit import systems
from tests.unit.test_vsub import vsub  # noqa: F401


@pytest.fixture
def submit(vsub, tmp_path):  # noqa: F811
    (tmp_path / "bin/pbs_rstat").touch()
    return vsub


def test_the_two_families_are_told_apart(vsub, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PBS_CONF_FILE", str(tmp_path / "pbs.conf"))
    found = [systems.find("auto")[0]]
    for name in ("pbs.conf", "bin/qchkpt", "bin/pbs_rstat"):
        (tmp_path / name).touch()
        found.append(systems.find("auto")[0])
    assert found == ["torque", "openpbs", "torque", "openpbs"]
    assert systems.find("torque")[0] == "torque"


def test_the_hook_request_joins_the_variables_that_count(submit):
    text = "#PBS -l select=2:ncpus=4\n#PBS -v A=1,B\n#PBS -vm ram=2G\nls\n"
    sent = submit("-J", "1-4", "job.sh", text=text)
    assert sent.words[:3] == ["-J", "1-4", "-v"]
    ours, theirs = sent.words[3].split(",", 1)
    assert (hook_request.find(ours).flags, theirs) == (["--vm=ram=2G"], "A=1,B")
    assert "#PBS -l select=2:ncpus=4\n" in sent.text
    assert submit("-v", "C=3", "job.sh", text=text).words[-2].endswith(",C=3")


def test_a_command_in_place_of_a_script(submit):
    assert submit("-N", "x", "--", "/bin/echo", "a b").words == [
        "-N",
        "x",
        "--",
        "/bin/echo",
        "a b",
    ]
    task = submit("-vm", "--", "mpirun", "-np", "2", "a b").task
    assert (task.script, task.arguments) == ("#!/bin/sh\nexec mpirun -np 2 'a b'\n", [])


def test_an_interactive_job_keeps_its_scripts_directives(submit):
    sent = submit("-I", "-vm", "job.sh", text="#PBS -V -l select=2\nls\n")
    assert (sent.words[:4], sent.words[-2]) == (["-V", "-l", "select=2", "-I"], "--")
    assert sent.task.script is None


@pytest.mark.parametrize(("event", "name"), [(1, "openpbs-begin"), (2, "openpbs-end")])
def test_the_servers_script_calls_our_hook(monkeypatch, event, name):
    wants = hook_request.HookRequest(["--vm=ram=2G"], {}, 1, True, False)
    job = SimpleNamespace(
        id="21[3].head",
        euser="alice",
        Variable_List={openpbs.HOOK_REQUEST: hook_request.encode(wants)},
        exec_host2="n1.site:15002/0*4+n2.site:15002/0*4",
        schedselect="2:ncpus=4:mpiprocs=2",
    )
    pbs = SimpleNamespace(event=lambda: SimpleNamespace(type=event, job=job), EXECJOB_BEGIN=1)
    monkeypatch.setitem(sys.modules, "pbs", pbs)
    calls = []
    monkeypatch.setattr(subprocess, "call", lambda words, **_: calls.append(words))
    exec(openpbs_hook.script(), {})
    (words,) = calls
    assert words[-7:-5] == ["hook", name]
    call = hook_calls.read(name, words[-5:], {})
    assert call[:4] == ("openpbs", job.id, "alice", wants)
    assert json.dumps(call.slots) == '{"n1.site": 2, "n2.site": 2}'
    assert call.cpus == {"n1.site": 4, "n2.site": 4}

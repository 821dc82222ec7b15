"""A script that goes on in a new shell, and what vsub does for requeue=true."""

import os
import signal
import subprocess
import time

import pytest

from osvhpc.batch.allocation import Allocation
from osvhpc.batch.requeue import queueing, statements
from osvhpc.job.leader import requeueing
from osvhpc.job.state.ledger import Ledger
from tests.unit.test_vsub import vsub  # noqa: F401
from tests.vm.harness import wait_until

SCRIPT = r"""#!/bin/bash
set -eu; umask 027
mkdir "a b"; cd "a b"; echo once >>log
declare -A sizes=([x y]=$'1\n2'); export GROWN="$GROWN:more"; unset GONE
shift
report() {
    echo "$1 ${sizes[x y]} ${GONE-gone} $(printenv GROWN NODE) $(umask) ${PWD##*/} $-"
}
cat >>log <<END
fi
END
trap 'echo the end' EXIT
for each in 1 \
    2; do echo $each >>log; done
false && :
echo "status $?"; [ -z "${CUT-}" ] || kill -9 $$
report "$1 $LINENO"; cat log
false
echo never
"""


@pytest.mark.parametrize("shell", [["bash"], ["bash", "--posix"]])
def test_a_script_goes_on_from_its_mark_as_if_undisturbed(tmp_path, shell):
    def run(name, text=None, line=0, state="", **env):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        if text:
            (folder / "job").write_text(text)
        else:
            statements.write(folder / "job", SCRIPT, folder, folder, line, state)
        env = os.environ | {"GROWN": "start", "GONE": "here", "NODE": "new"} | env
        words = [*shell, "job", "first", "second one"]
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    expected = run("plain", SCRIPT)
    assert expected[1].endswith("once\nfi\n1\n2\nthe end\n")
    assert run("whole") == expected
    assert run("cut", CUT="1", NODE="old") == (-9, "status 1\n", "")
    first, mark = (statements.read(tmp_path / "cut" / name) for name in ("first", "mark"))
    assert mark.line == 16
    assert run("next", line=mark.line, state=statements.state(first, mark)) == expected
    assert statements.read(tmp_path / "next/mark").line == 18


def test_a_statement_that_a_preemption_has_ended_is_not_done(tmp_path):
    text = "false\ntouch preempted; false\necho never\n"
    statements.write(tmp_path / "job", text, tmp_path, tmp_path, 0, "", "[[ -e preempted ]]")
    with subprocess.Popen(["bash", "job"], cwd=tmp_path, start_new_session=True) as shell:
        wait_until(lambda: (tmp_path / statements.HELD).exists() or shell.poll() is not None)
        os.killpg(shell.pid, signal.SIGKILL)
    assert statements.read(tmp_path / statements.MARK).line == 2


@pytest.mark.parametrize(("delay", "line"), [(0, 2), (3600, 4), (None, 4)])
def test_a_launch_that_failed_with_its_node_is_not_done(tmp_path, monkeypatch, delay, line):
    """DELAY is the time from the launch's end to the job's failure."""
    monkeypatch.setenv("OSVHPC_HOME", str(tmp_path))
    (ledger := Ledger.of("7")).create()
    (marks := ledger.folder / "marks").mkdir()
    start = """{"time": '$(date +%s.%N)', "event": "phase", "phase": "start", "guest": "g"}"""
    text = f"false\necho '{start}' >events/n1.jsonl; false\nfalse\ntrue\n"
    statements.write(tmp_path / "job", text, marks, ledger.folder / "events", 0, "")
    subprocess.run(["bash", tmp_path / "job"], cwd=ledger.folder, check=True)
    if delay is not None:
        ledger.log("leader", "failure", time=time.time() + delay)
    assert requeueing.following(requeueing.Start(job="7"), "7-2").line == line


@pytest.mark.parametrize(
    ("text", "seconds"), [("1-02:03:04", 93784), ("3:04", 184), ("3600", 3600), ("UNLIMITED", None)]
)
def test_times(text, seconds):
    assert queueing._seconds(text) == seconds


def test_slurm_is_asked_about_one_member_of_an_array():
    env = {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "3"}
    names = [queueing.slurm_id(Allocation("slurm", job, ()), env) for job in ("7", "8")]
    assert names == ["7_3", "8"]


def test_the_margin():
    assert [requeueing.margin(each) for each in (90, 7200, 100_000)] == [30, 600, 2000]


def test_each_batch_system_is_readied(vsub, tmp_path):  # noqa: F811
    words = vsub("-vm", "requeue=true", "job.sh", OSVHPC_BATCH="slurm").words
    assert words[-3:-1] == ["--requeue", "--open-mode=append"]
    sent = vsub("-o", "out", "-e", ".", "-vm", "requeue=true", "job.sh")
    again = sent.task.resubmission
    assert (again.command[1:], *again[1:]) == (sent.words[:-1], str(tmp_path), {"-o": "out"})


@pytest.mark.parametrize(
    ("words", "text", "said"),
    [(["-I"], "", "interactive"), (["-t", "1-2"], "", "array"), ([], "#!/bin/tcsh\n", "tcsh")],
)
def test_what_cannot_go_on_is_refused(vsub, words, text, said):  # noqa: F811
    assert said in vsub(*words, "-vm", "requeue=true", "job.sh", text=text, status=2).stderr

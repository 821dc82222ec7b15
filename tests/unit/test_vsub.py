"""vsub, up to the command and the script that it hands to a recording qsub or sbatch."""

import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpirun_shim import shims
from osvhpc.batch import allocation, hook_request, installation
from osvhpc.batch.submit import directives, shapes, wrapper
from osvhpc.core.errors import OsvhpcError

RECORDER = f"""\
#!{sys.executable} -IS
import json, os, sys
last = sys.argv[-1]
data = open(last, "rb").read() if sys.argv[1:] and os.path.isfile(last) else sys.stdin.buffer.read()
print(json.dumps([sys.argv[1:], os.fsdecode(data)]))
"""
ODD = "a b,'c\" [d] $(e) \\f"


class Sent(NamedTuple):
    words: list
    text: str
    stderr: str

    @property
    def task(self):
        return wrapper.read(self.text)


@pytest.fixture
def vsub(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in ("qsub", "sbatch"):
        (tmp_path / "bin" / name).write_text(RECORDER)
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{shims.folder()}:{tmp_path / 'bin'}:/usr/bin:/bin")
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(tmp_path / "site.yaml"))
    monkeypatch.chdir(tmp_path)

    def run(*words, text="true\n", stdin=None, status=0, command=None, **env):
        (tmp_path / "job.sh").write_bytes(os.fsencode(text))
        done = subprocess.run(
            [*(command or installation.call("osvhpc.cli.vsub", "main")), *words],
            input=stdin or "",
            env=os.environ | env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        if status or not done.stdout.startswith("["):
            return Sent([], done.stdout, done.stderr)
        return Sent(*json.loads(done.stdout), done.stderr)

    return run


def test_without_vm_it_is_plain_qsub(vsub):
    words = ["-N", "-vm", "-vmem=3", "-v", "A=1", "-v", "B=2", "-Vh", "job.sh"]
    assert vsub(*words)[:2] == (words, "true\n")
    assert vsub(stdin="#PBS -N a\r\nls\n")[:2] == ([], "#PBS -N a\r\nls\n")


def test_the_rest_reaches_qsub_untouched(vsub):
    theirs = ["-l", "nodes=2:ppn=16,other=mine", "-v", f"A={ODD}", "-F", ODD, "-lwalltime=60"]
    sent = vsub(*theirs[:2], "-vm", "distro=osv", "job.sh", *theirs[2:], command=["qsub"])
    assert sent.words[:-3] == theirs
    assert sent.words[-2].startswith("other=mine:")
    assert hook_request.find(sent.words[-2]).flags == sent.task.flags == ["--vm=distro=osv"]
    assert os.path.basename(sent.words[-1]) == "job.sh"
    assert not os.path.exists(sent.words[-1])


def test_directives_then_the_command_line(vsub):
    text = (
        "#!/bin/bash\n  #PBS -N 'a b' -vm RAM=1G, \\\n vcpus=2 # Bob's\n\n: x\n#PBS -q fast\n"
        "##PBS -vm ram=9G\n#SBATCH --vm=unclot=yes\ncd /\n#PBS -vm ram=8G\n"
    )
    sent = vsub("-vm", "ram=2G", "job.sh", "one", text=text, OSVHPC_VM="ram=3G")
    flags = [flag.removeprefix("--vm=") for flag in sent.task.flags]
    assert flags == ["ram=3G", "ram=1G", "vcpus=2", "unclot=yes", "ram=2G"]
    assert sent.text.splitlines()[1:4] == ["#PBS -N 'a b'", "#PBS -q fast", "##PBS -vm ram=9G"]
    assert (sent.task.script, sent.task.arguments) == (text, ["one"])
    assert "job.sh:10 is ignored" in sent.stderr


def test_a_bare_vm_and_a_piped_script(vsub):
    sent = vsub("-vm", stdin="mpirun ./a\n", KEEP_VM_ALIVE="true")
    assert os.path.basename(sent.words[-1]) == "STDIN"
    assert (sent.task.script, sent.task.flags) == ("mpirun ./a\n", ["--vm=keep_alive=true"])
    for text in ("\ufeff#PBS -vm\r\nls\r\n", "#PBS -vm\rls\r"):
        assert vsub("job.sh", text=text).task.script == "#PBS -vm\nls\n"


def test_a_comma_in_the_folder_is_kept_from_torque(vsub, tmp_path, monkeypatch):
    (folder := tmp_path / "a,b").mkdir()
    monkeypatch.chdir(folder)
    sent = vsub("-vm", "-e", "mine", "../job.sh")
    assert sent.task.env["PBS_O_WORKDIR"] == str(folder)
    assert sent.words[:-3] == ["-e", "mine", "-o", f"{tmp_path}/a\\,b/"]
    assert "PBS_O_WORKDIR" not in vsub("-vm", "-w", "/", "../job.sh").task.env


def test_paths_are_taken_from_where_they_were_typed(vsub, tmp_path):
    (tmp_path / "my, script").touch()
    sent = vsub("-vm", "vm_prologue=my, script", "job.sh")
    assert sent.task.flags == [f"--vm=vm_prologue={tmp_path}/my\\, script"]


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (["-vm", "vcpu=2"], "", "did you mean vcpus?"),
        ([], "\n#PBS -vm rma=1G", "job.sh:2: unknown key 'rma'"),
        ([], "#PBS -vm ram 1G", "job.sh:1: 'ram' is not understood"),
        ([], "#PBS -vm 'ram=1G", "close the quote"),
        (["-vm", "ram=3G"], "", "give at most 2G"),
        (["-vm", "ram"], "", "-vm takes KEY=VALUE"),
        (["-vm", "metadata=none.yaml"], "", "none.yaml is not a file"),
        (["-vm", "img=/tmp/mine.qcow2"], "", "vmgr show images"),
        (["-vm", "iocm=yes,iocm_min=2", "-lnodes=1:ppn=2"], "", "ask for more cores"),
        (["-vm", "vcpu_pinning=atuo"], "", "give on, off, auto"),
        (["-vm", "fabric=tap"], "", "no bridge"),
        (["-vm", "-l", "nodes=n1+login1:ppn=2"], "", "no guests on login1"),
    ],
)
def test_refused_at_submission(vsub, tmp_path, words, text, expected):
    site = "limits: {ram: 2G}\nsite: {user_images: no, excluded_hosts: login*}"
    (tmp_path / "site.yaml").write_text(site)
    assert expected in vsub(*words, "job.sh", text=text, status=2).stderr


def test_a_flag_can_bring_a_default_within_the_limit(vsub, tmp_path):
    (tmp_path / "site.yaml").write_text("limits: {ram: 2G}")
    assert vsub("-vm", "ram=1G", "job.sh", OSVHPC_VM="ram=8G").task.flags[-1] == "--vm=ram=1G"
    assert vsub("job.sh", OSVHPC_VM="ram=8G").words == ["job.sh"]


def test_the_user_is_told_what_the_site_keeps(vsub, tmp_path):
    (tmp_path / "site.yaml").write_text("site: {host_cores: 1, features_off: vrdma}")
    sent = vsub("-l", "nodes=2:ppn=16", "-vm", "iocm=yes,iocm_min=2,vrdma=yes", "job.sh")
    assert sent.stderr.splitlines() == [
        "osvhpc: vrdma is off at this site, and is ignored",
        "osvhpc: of 16 cores on a node, guests get 13, I/O 2 and the host 1",
    ]


def test_gf_and_dry_run_submit_nothing(vsub, tmp_path):
    command, _, shown = vsub("--dry-run", "-vm", "job.sh").text.partition("\n")
    assert shlex.split(command)[0] == str(tmp_path / "bin/qsub")
    assert not (tmp_path / "job.sh.vsub").exists()
    assert shlex.split(vsub("-gf", "-vm", "job.sh").text)[-1] == str(tmp_path / "job.sh.vsub")
    assert (tmp_path / "job.sh.vsub").read_text() == shown


def test_no_batch_system(vsub):
    assert "osvhpc job run" in vsub("-vm", "job.sh", PATH="/nonexistent", status=127).stderr


def test_slurm_gets_the_same_options_in_its_words(vsub):
    text = "#PBS -l nodes=2:ppn=4,walltime=90\n#PBS -vm\n#PBS -c s\n"
    words = ("-l", "walltime=1:00:00", "-v", "A='1,2',HOME", "--comment=mine", "-F", "'a b' c")
    sent = vsub(*words, "job.sh", text=text, OSVHPC_BATCH="slurm")
    assert {"--nodes=2", "--ntasks-per-node=4", "--time=60:00", "--output=%x.o%j"} <= {*sent.words}
    assert sent.words[-2].startswith("--comment=mine osvhpc1-")
    assert (sent.task.env["A"], sent.task.env["HOME"]) == ("1,2", os.environ["HOME"])
    assert (sent.task.arguments, sent.task.folder) == (["a b", "c"], os.environ["HOME"])
    assert sent.stderr == "osvhpc: job.sh:3: -c s has no counterpart in Slurm, and is ignored\n"


MIXED = "ram=2G+ram=16G,vms_per_node=2"


def test_each_chunk_gets_its_part_of_vm(vsub):
    words = ("-l", "nodes=2:ppn=1+3:ppn=8", "-vm", MIXED, "job.sh")
    sent = vsub(*words)
    assert sent.task.flags == ["--vm=2:ram=2G+3:ram=16G,vms_per_node=2"]
    assert hook_request.find(sent.words[-2]).guests == 2
    theirs = [it for it in vsub(*words, OSVHPC_BATCH="slurm").words if "nodes" in it or it == ":"]
    assert theirs == ["--nodes=2", ":", "--nodes=3"]
    text = "#SBATCH -N 4\n#SBATCH hetjob\n#SBATCH --nodes=1\n"
    sent = vsub("-vm", "+ram=1G", "job.sh", text=text, OSVHPC_BATCH="slurm")
    assert sent.task.flags == ["--vm=4:+1:ram=1G"]


@pytest.mark.parametrize(
    ("request_", "vm", "expected"),
    [
        ("nodes=1:big+1:small", MIXED, "another ppn each"),
        ("nodes=5", MIXED, "2 parts, for a request of 1 chunk"),
        ("nodes=5", "2:ram=1G+2:ram=2G", "is for 4 nodes, and the job asks for 5"),
        ("nodes=1+1", "distro=osv+distro=debian", "distro is the whole job's"),
        ("nodes=1+1", "ram=1G+vcpus=0", "vcpus cannot be '0'"),
        ("nodes=1:ppn=8+1:ppn=1", "ram=1G+iocm=yes", "ask for more cores"),
        ("select=1+1,place=pack", MIXED, "write scatter"),
    ],
)
def test_shapes_that_do_not_fit_the_request(vsub, request_, vm, expected):
    assert expected in vsub("-l", request_, "-vm", vm, "job.sh", status=2).stderr


def test_torques_nodes_are_matched_to_their_chunks_in_any_order(vsub):
    task = vsub(
        "-l", "nodes=2+1:ppn=8+d", "-vm", "ram=1G+ram=8G+ram=4G", "-vm", "vcpus=1", "job.sh"
    ).task
    flags = shapes.in_order(task.flags, task.chunks, allocation.hosts("d.site,c,b:8,a"))
    assert flags == ["--vm=1:ram=4G+1:ram=1G+1:ram=8G+1:ram=1G", "--vm=vcpus=1"]
    with pytest.raises(OsvhpcError, match="a, with 2 slots, fits none"):
        shapes.in_order(task.flags, task.chunks, allocation.hosts("a:2,b:8,d"))


def test_slips_are_mended_for_torque_or_named(vsub):
    text = "#PBS \u2013q long\n#PBS -N my job\n#SBATCH -N 2 don't\n"
    sent = vsub("-vm", "job.sh", text=text)
    assert sent.text.splitlines()[1:3] == ["#PBS -q long", "#PBS -N my"]
    assert sent.stderr.splitlines() == [
        "osvhpc: job.sh:2: 'job' is not an option, and is ignored",
        "osvhpc: job.sh:3 is ignored: #SBATCH lines are for Slurm",
        "osvhpc: job.sh:1 is read as: #PBS -q long",
    ]
    plain = vsub("job.sh", text=text)
    assert plain.text == text
    assert "job.sh:1 may be misread by qsub; write: #PBS -q long" in plain.stderr


@given(st.binary().map(os.fsdecode), st.lists(st.text()))
def test_any_script_survives_the_wrapper_as_comments(text, arguments):
    task = wrapper.Task("job", text, arguments, None, [], {}, None)
    rendered = wrapper.render(task, ["#PBS -N a"])
    assert wrapper.read(rendered) == task
    assert sum(line[:1] not in "#" for line in rendered.split("\n")) == 1


def test_a_wrapper_of_another_format():
    rendered = wrapper.render(wrapper.Task("job", "", [], None, [], {}, None), [])
    with pytest.raises(OsvhpcError, match="another osvhpc"):
        wrapper.read(rendered.replace('"format": 1', '"format": 2'))


@given(st.lists(st.text("a #'\"\\,=[]\t")))
def test_quoted_directives_split_back(words):
    assert directives.split(" " + shlex.join(words)) == words
    assert directives.split(directives.join("", words)) == words

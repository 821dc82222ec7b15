"""Job scripts as people write them, and the options that sbatch gets for them."""

import datetime
import os
import re
import shlex
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.batch.submit import qsub, script, submission, wrapper
from osvhpc.batch.submit.to_slurm import plan
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import UsageError

FILES = ("--output=%x.o%j", "--error=%x.e%j")
PLUMBING = ("sbatch", "--parsable", "--ignore-pbs")


class Planned(NamedTuple):
    words: list
    notices: list
    task: wrapper.Task
    lines: list

    @property
    def request(self):
        return " ".join(word for word in self.words if word not in FILES)


def planned(text, typed="", guests=True):
    head = script.read_head(text, "job")
    request = submission.Request(qsub.parse(shlex.split(typed)), "job", text, head)
    found = plan.for_slurm("sbatch", request, [] if guests else None, Settings())
    words = [it for it in found.command if it not in PLUMBING and "osvhpc1-" not in it]
    notices = [*head.notices, *head.mended, *found.notices]
    return Planned(words, notices, wrapper.read(found.wrapper), head.lines)


@pytest.fixture(autouse=True)
def _cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "_largest_node", lambda: 48)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ("-l nodes=a:ppn=2+b:ppn=2", "--nodes=2 --nodelist=a,b --ntasks-per-node=2"),
        ("-l nodes=a:ppn=2+a:ppn=2", "--nodes=1 --nodelist=a --ntasks-per-node=4"),
        ("-l nodes=1:ib:gpus=2", "--nodes=1 --ntasks-per-node=1 --gres=gpu:2 --constraint=ib"),
        ("-l nodes=2,ppn=4", "--nodes=2 --ntasks-per-node=4"),
        ("-l mem=3gb,nodes=2", "--nodes=2 --ntasks-per-node=1 --mem=1536M"),
        ("-l procs=7,pmem=100mb,walltime=90", "--ntasks=7 --mem-per-cpu=100M --time=1:30"),
        ("-l procs=8,mem=1.5G", "--ntasks=8 --mem-per-cpu=192M"),
        ("-l vmem=2gb", "--mem=2048M"),
        ("-l nodes=1:ppn=2,pvmem=2gb", "--nodes=1 --ntasks-per-node=2 --mem-per-cpu=2048M"),
        ("-l ncpus=8,mem=8gb,ngpus=1", "--nodes=1 --ntasks-per-node=8 --gres=gpu:1 --mem=8192M"),
        ("-l ncpus=96,mem=96gb", "--ntasks=96 --mem-per-cpu=1024M"),
        ("-l mppwidth=48,mppnppn=12", "--ntasks=48 --ntasks-per-node=12"),
        ("-L tasks=4:lprocs=2:memory=2gb", "--ntasks=4 --cpus-per-task=2 --mem-per-cpu=1024M"),
        ("-l select=2:ncpus=8:mpiprocs=8", "--nodes=2 --ntasks-per-node=8"),
        (
            "-l select=2:ncpus=8:mpiprocs=2:ompthreads=4:mem=4gb:ngpus=1",
            "--nodes=2 --ntasks-per-node=2 --cpus-per-task=4 --gres=gpu:1 --mem=4096M",
        ),
        ("-l select=ncpus=8:mpiprocs=5", "--nodes=1 --ntasks-per-node=5 --mincpus=8"),
        ("-l select=1:ncpus=2:mpiprocs=4", "--nodes=1 --ntasks-per-node=2"),
        ("-l select=64:ncpus=1:mem=1gb", "--ntasks=64 --mem-per-cpu=1024M"),
        ("-l select=4", "--nodes=4 --ntasks-per-node=1"),
        ("-l select=4:ncpus=1,place=scatter:excl", "--nodes=4 --ntasks-per-node=1 --exclusive"),
        ("-l select=4:ncpus=1:mem=1gb,place=pack", "--nodes=1 --ntasks-per-node=4 --mem=4096M"),
        (
            "-l nodes=2:ppn=1+3:ppn=8 -q long",
            "--nodes=2 --ntasks-per-node=1 --partition=long"
            " : --nodes=3 --ntasks-per-node=8 --partition=long",
        ),
        ("-l qos=debug,hostlist=a+b,advres=r", "--qos=debug --nodelist=a,b --reservation=r"),
        ("-l nodes=1:ib,feature=x:y", "--nodes=1 --ntasks-per-node=1 --constraint=ib&x&y"),
        ("-l hostlist=n[1,3-4]+m{5,6},walltime=60", "--nodelist=n[1,3-4],m[5,6] --time=1:00"),
        ("-l hostlist=^slow -W x=GRES:gpu@2", "--exclude=slow --gres=gpu:2"),
        ("-W x=NACCESSPOLICY:SINGLEJOB,block=true", "--exclusive --wait"),
        ("-l walltime=1-02:00:00,signal=USR1@5:00", "--time=1560:00 --signal=B:USR1@300"),
        ("-q a@b -m abe -P p", "--partition=a --mail-type=FAIL,BEGIN,END --account=p"),
        ("-W depend=afterok:1.h:2[3].h,afterany:4", "--dependency=afterok:1:2_3,afterany:4"),
        ("-a 203001021530 -r n -p -5", "--begin=2030-01-02T15:30:00 --no-requeue --nice=5"),
    ],
)
def test_translated_without_a_word(theirs, expected):
    found = planned(f"#PBS {theirs}\n")
    assert (found.request, found.notices) == (expected, [])


@pytest.mark.parametrize(
    ("theirs", "expected", "named"),
    [
        ("-l cput=1:00:00", "--time=60:00", "cput=1:00:00 is the wall time"),
        ("-l cput=9:00:00,walltime=60", "--time=1:00", "-l cput=9:00:00 has no counterpart"),
        ("-l mem=1gb,vmem=9gb", "--mem=1024M", "-l vmem=9gb is ignored"),
        ("-l procs=4,mem=1gb,pmem=1gb", "--ntasks=4 --mem-per-cpu=1024M", "-l mem=1gb is ignored"),
        ("-l nodes=1:gpus=1:shared", "--nodes=1 --ntasks-per-node=1 --gres=gpu:1", "shared has no"),
        ("-l select=1:model=bro", "--nodes=1 --ntasks-per-node=1", "--constraint=FEATURE"),
        ("-l jobfs=1gb", "", "-l jobfs=1gb has no counterpart"),
        ("-l place=group=rack", "", "place=group=rack has no counterpart"),
        ("-W group_list=lab", "", "-A ACCOUNT"),
        ("-q default", "", "Slurm's default partition"),
        ("-A a -P p", "--account=a", "-P p has no counterpart"),
        ("-N my job", "--job-name=my", "'job' is not an option"),
        ("options for Bob's run", "", "is ignored"),
        ("\u2012q long", "--partition=long", ""),
        ("\u2013l\u00a0walltime=10:00:00", "--time=600:00", ""),
        ("-l nodes=2: ppn=4, mem = 4 gb", "--nodes=2 --ntasks-per-node=4 --mem=2048M", ""),
        ("-l procs=2 walltime=60", "--ntasks=2 --time=1:00", ""),
        ("-o logs/", "", "there is no folder logs"),
    ],
)
def test_what_is_not_taken_as_written_is_named_with_its_line(theirs, expected, named):
    found = planned(f"#!/bin/sh\n#PBS {theirs}\n")
    (notice,) = found.notices
    assert (found.request, notice[:5], named in notice) == (expected, "job:2", True)


@pytest.mark.parametrize(
    ("line", "hint", "followed"),
    [
        ("#PBS -l nodes=$N", "whole number", "#PBS -l nodes=2"),
        ("#PBS -l mem=4000", "with a unit", "#PBS -l mem=4000mb"),
        ("#PBS -l walltime=2h", "HH:MM:SS", "#PBS -l walltime=02:00:00"),
        ("#PBS -l waltime=60", "write walltime", "#PBS -l walltime=60"),
        ("#PBS -l nodes=1:walltime=60", "a comma before", "#PBS -l nodes=1,walltime=60"),
        ("#PBS -l epilogue=tidy", "run tidy from the script", "tidy"),
        ("#PBS -W stagein=a@h:b", "copy the files", "scp h:b a"),
        ("#PBS -W depend=before:1", "depend=afterok:ID", "#PBS -W depend=afterok:1"),
        ("#PBS -j y", "oe, eo or n", "#PBS -j oe"),
        ("#PBS -m me@site", "a, b and e", "#PBS -m abe"),
        ("#PBS -t 1-$N", "such as 1-10", "#PBS -t 1-10"),
        ("#PBS -u someone-else", "remove it", ""),
        ("#PBS -o $NOWHERE.log", "-v NOWHERE=VALUE", "#PBS -o $NOWHERE.log -v NOWHERE=x"),
        ("#SBATCH -N 2 two nodes", "put a #", "#SBATCH -N 2 # two nodes"),
        ("#SBATCH -J Bob's", "close the quote", '#SBATCH -J "Bob\'s"'),
    ],
)
def test_a_refusal_has_the_line_and_a_cure_that_works(line, hint, followed):
    with pytest.raises(UsageError, match=r"^job:2: ") as caught:
        planned(f"#!/bin/sh\n{line}\n")
    assert hint in caught.value.hint
    assert planned(f"#!/bin/sh\n{followed}\n").notices == []


def test_unlike_chunks_are_rounded_up_where_slurm_has_no_heterogeneous_job():
    for typed, guests in (("", False), ("-t 1-2", True)):
        found = planned("#PBS -l nodes=2:ppn=1+3:ppn=8\n", typed, guests)
        assert found.words[:2] == ["--nodes=5", "--ntasks-per-node=8"]
        assert found.notices == ["job:1: every node gets as much as the largest chunk asks for"]


def test_ranks_beyond_the_cpus_count_unless_slurms_options_give_the_size():
    text = "#PBS -l select=1:ncpus=1+2:ncpus=2:mpiprocs=3\n"
    counts = {k: v for k, v in planned(text).task.env.items() if "SLURM_TASKS" in k}
    assert counts == {"SLURM_TASKS_PER_NODE_HET_GROUP_1": "3(x2)"}
    assert not [name for name in planned(text, "--nodes=4").task.env if "SLURM" in name]


def test_a_directive_that_an_editor_has_wrapped_goes_on():
    found = planned("#SBATCH\n--mem=3G\n#PBS -N a\n  -q long\n#SBATCH -n 2\ncat\n-x\n")
    assert found.lines[1:] == ["#SBATCH --mem=3G", "#PBS -N a", "#PBS -q long", "#SBATCH -n 2"]
    assert (found.request, found.notices) == ("--job-name=a --partition=long", ["job:2", "job:4"])
    assert [it for it in found.task.script.splitlines() if it[0] != "#"] == ["cat", "-x"]


def test_an_sbatch_line_adds_to_a_script_for_pbs():
    found = planned("#PBS -l nodes=4:ppn=8,walltime=10:00:00\n#PBS -N big\n#SBATCH --qos=debug\n")
    assert found.request == "--nodes=4 --ntasks-per-node=8 --time=600:00 --job-name=big"
    assert {*FILES} <= {*found.words}
    assert ("#SBATCH --qos=debug" in found.lines, found.task.folder) == (True, os.environ["HOME"])


def test_every_component_gets_the_sbatch_lines():
    found = planned("#PBS -l nodes=1+1:ppn=2\n#SBATCH -p long\n")
    assert found.request.split(" : ")[1] == "--partition=long --nodes=1 --ntasks-per-node=2"


def test_a_script_for_both_keeps_slurms_ways():
    text = "#SBATCH -n 3 -t 5 -J a\n#PBS -l nodes=2:ppn=2\n#PBS -l walltime=60,mem=2gb\n#PBS -N a\n"
    found = planned(text)
    assert (found.words, found.task.folder) == (["--mem=1024M"], None)
    assert sorted(found.notices) == [
        "job:2: this gives way to --ntasks=3 at job:1",
        "job:3: this gives way to --time=5 at job:1",
    ]
    assert "--time=2:00" in planned(text, "-l walltime=120").words


def test_a_script_whose_sbatch_lines_come_too_late_is_still_slurms():
    found = planned("set -e\n#SBATCH -N 2\n#SBATCH -t 5\n", "-h")
    assert (found.words, found.task.folder) == (["--hold"], None)
    assert found.notices[0].startswith("job:2,3 is ignored")


def test_slurms_own_options_win_on_the_command_line():
    assert planned("#PBS -l pmem=1gb -q a\n", "--mem=9G").request == "--partition=a --mem=9G"


def test_sbatch_lines_are_read_as_sbatch_reads_them():
    found = planned("#SBATCH --nodes=2#don't change\n#SBATCH --comment 'a #b' --exclusive -n4\n")
    assert (found.words, found.notices, len(found.lines)) == ([], [], 2)
    text = "#SBATCH \u2014nodes=2 \u2013p a\n#SBATCH --time = 5\n  #SBATCH -c 2\nls\n#SBATCH -n 2\n"
    found = planned(text)
    assert found.lines == ["#SBATCH --nodes=2 -p a", "#SBATCH --time=5"]
    assert sorted(notice[:5] for notice in found.notices) == ["job:1", "job:2", "job:3", "job:5"]


@pytest.mark.parametrize(
    ("theirs", "output", "error"),
    [
        ("-o $PBS_O_WORKDIR/run.out -e $HOME/run.err", "{here}/run.out", "{home}/run.err"),
        ("-o head:5%.$PBS_JOBID -e ~", "5%%.%j", "{home}/%x.e%j"),
        ("-o ${PBS_JOBNAME}_$A -v A=b% -j oe", "%x_b%%", None),
        ("-o $PBS_JOBNAME_$PBS_JOBID -j oe", "%x_%j", None),
        ("-j eo -t 1-3", "%x.e%A-%a", None),
        ("-J 1-9:2 -o o.^array_index^ -e e", "o.%a", "e-%a"),
        ("-t 1-2 -o /dev/null -e $PBS_ARRAYID", "/dev/null", "%a"),
        ("-k oe", "{home}/%x.o%j", "{home}/%x.e%j"),
        ("-k o", "{home}/%x.o%j", "%x.e%j"),
        ("-k oed", "%x.o%j", "%x.e%j"),
    ],
)
def test_output_files_are_named_as_by_pbs(theirs, output, error):
    found = dict(word.split("=", 1) for word in planned(f"#PBS {theirs}\n").words)
    places = {"here": os.getcwd(), "home": os.environ["HOME"]}
    assert found["--output"] == output.format(**places)
    assert found.get("--error") == (error and error.format(**places))


def test_output_for_a_folder_that_the_script_makes_is_delivered_at_the_end(tmp_path):
    found = planned("#PBS -o $PBS_JOBID/out -e $PBS_JOBID/out\n")
    assert found.words == ["--output=%x.o%j"]
    assert found.task.deliveries == ((1, f"{tmp_path}/%j/out"),)


def test_what_vsub_does_itself(tmp_path):
    task = planned("#PBS -l select=2:ncpus=8:mpiprocs=2:ompthreads=4,wd -W umask=27 -w sub\n").task
    assert (task.env["OMP_NUM_THREADS"], task.env["NCPUS"], task.umask) == ("4", "4", 0o27)
    assert (task.folder, task.env["PBS_O_WORKDIR"]) == (None, str(tmp_path / "sub"))
    assert "--array=1-9%2" in planned("#PBS -J 1-9 -W max_run_subjobs=2\n").words


def test_a_date_without_a_month_is_the_next_that_fits():
    day = datetime.date.today() + datetime.timedelta(3)
    assert planned(f"#PBS -a {day:%d}1200\n").request == f"--begin={day}T12:00:00"


PIECES = [
    *("\n#PBS", "\n#SBATCH", " -vm", " -l ", " -L ", " -a", " -W", " -o", " -t", " -N", " --"),
    *(
        "nodes=",
        "select=",
        "ncpus=",
        "mpiprocs=",
        "mem=",
        "pmem=",
        "ngpus=",
        "procs=",
        "place=pack",
    ),
    *("x=", "signal=", "depend=", "umask=", "gb", *" \n\\'\"#=:,+01²$@\u2013"),
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_head_is_translated_or_refused_with_its_line(text):
    try:
        found = planned("#PBS -l " + text)
    except UsageError as error:
        found = Planned([], [error.message], None, [])
    assert all(re.match(r"job:\d", notice) for notice in found.notices)
    assert all(line.lstrip().startswith("#") for line in found.lines)

"""A submission to OpenPBS or PBS Pro. Its qsub gets the user's options as they were typed."""

from __future__ import annotations

from osvhpc.batch import openpbs
from osvhpc.batch.submit import chunks, qsub, submission, wrapper
from osvhpc.batch.submit.submission import Request, Submission
from osvhpc.core.config.options import Settings

_TORQUES = {
    "d": "remove it, and change the folder with cd",
    "w": "remove it, and set PBS_O_WORKDIR in the script",
    "F": "remove it, and pass the values with -v",
    "n": "write -l place=excl",
    "t": "write -J, with a range such as 1-10",
    "L": "write -l select=TASKS:ncpus=CPUS",
}
"""Options that OpenPBS lacks, and the cure for each."""


def _suspects(request: Request) -> tuple[str, ...]:
    """OpenPBS names no line when it refuses a directive."""
    found = [
        each.about(f"-{each.name} is Torque's; {_TORQUES[each.name]}")
        for each in request.options
        if each.name in _TORQUES
    ]
    if (nodes := qsub.listed(request.options).get("nodes")) and ":gpus=" in nodes.value:
        found.append(nodes.about("gpus= is Torque's; write -l select=NODES:ncpus=CPUS:ngpus=GPUS"))
    return tuple(found)


def _directives(request: Request) -> list[str]:
    """As options, for a qsub that is given no script to read them from."""
    words: list[str] = []
    for option in request.head.options:
        words += filter(None, [f"-{option.name}" * (option.name != "-"), option.value])
    return words


def plan(program: str, request: Request, flags: list[str], chosen: Settings) -> Submission:
    task = submission.task_of(request, flags)
    if request.words.is_command:  # the script that stands for it holds its arguments
        task = task._replace(script=request.text, arguments=[])
    # Only the last -v counts, and one on the command line replaces a directive's.
    ours = f"{openpbs.HOOK_REQUEST}={submission.hook_word(task, chosen)}"
    options = [*request.words.passed, "-v"]
    options.append(",".join(filter(None, [ours, qsub.last(request.options, "v")])))
    place = chunks.placement(request.options)
    if chosen.chunks and "select" in qsub.listed(request.options) and "scatter" not in place:
        # Chunks with unlike guests cannot share a node. `-l nodes=` is scattered already.
        others = [word for word in place if word not in ("free", "vscatter")]
        options += ["-l", ":".join(["place=scatter", *others])]
    if request.has("I"):  # qsub sends no script then, but can run a command on the terminal
        options = [*_directives(request), *options, "--"]
    text = wrapper.render(task, request.head.lines)
    return Submission([program, *options], text, if_refused=_suspects(request))

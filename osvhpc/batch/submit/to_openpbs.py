"""A submission to OpenPBS or PBS Pro. Its qsub gets the user's options as they were typed."""

from __future__ import annotations

from osvhpc.batch import openpbs
from osvhpc.batch.submit import chunks, qsub, submission, wrapper
from osvhpc.batch.submit.submission import Request, Submission
from osvhpc.core.config.options import Settings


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
    return Submission([program, *options], wrapper.render(task, request.head.lines))

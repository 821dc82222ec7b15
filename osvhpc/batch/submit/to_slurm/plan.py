"""Plans a submission to Slurm, of a script with #PBS lines, #SBATCH lines or both."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Callable, Sequence

from osvhpc.batch.submit import qsub, sbatch, submission, wrapper
from osvhpc.batch.submit.qsub import Option
from osvhpc.batch.submit.submission import Request, Submission
from osvhpc.batch.submit.to_slurm import nodes, options, outputs, resources, variables
from osvhpc.core import tools
from osvhpc.core.config import limits
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, UsageError

_LAYOUT = (*sbatch.SIZES, "ntasks-per-node", "cpus-per-task", "mincpus")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
_REQUEUE = ("requeue", "no-requeue")
_DISPLACES = {
    **dict.fromkeys(sbatch.SIZES, _LAYOUT),
    **{name: group for group in (_MEMORY, _GPUS, _REQUEUE) for name in group},
}
"""Which translations an option on an #SBATCH line stands for, beside that of its own name."""
_SITES_NAMES = ("partition", "account", "qos", "constraint", "nodelist", "reservation", "gres")


def _sinfo(field: str) -> list[str]:
    return os.fsdecode(tools.run(["sinfo", "-hN", "-o", field], "slurm-client")).split()


def _largest_node() -> int | None:
    with contextlib.suppress(OsvhpcError, ValueError):  # sbatch will say what is wrong
        return max(map(int, _sinfo("%c")))
    return None


def _typed(request: Request) -> list[Option]:
    """Slurm's own options on our command line."""
    return list(sbatch.parse([each.value for each in request.words.options if each.name == "-"]))


def _is_slurms(request: Request) -> bool:
    """Whether the script expects Slurm's folder and output file, and not those of PBS."""
    head = request.head
    if not head.slurms:
        return head.has_unread_slurms and not head.options
    has_size = any(each.name in sbatch.SIZES for each in head.slurms)
    return has_size or not nodes.is_sized(head.options)


def _yielding(
    translated: Sequence[Option], request: Request, notify: Callable[[str], None]
) -> list[Option]:
    """What is left once Slurm's own options have had their way, as sbatch would let ours win."""
    kept, typed = [], _typed(request)
    for ours in translated:
        is_default = ours.name in ("output", "error") and not ours.place
        is_default &= not {"o", "e"} & {each.name for each in request.words.options}
        in_script = request.head.slurms if ours.place or is_default else []
        rivals = [it for it in in_script if ours.name in _DISPLACES.get(it.name, (it.name,))]
        if ours.name == "error" and is_default:  # one file, if the script names only that
            rivals += [it for it in in_script if it.name == "output"]
        if any(ours.name in (it.name, *_MEMORY * (it.name in _MEMORY)) for it in typed):
            continue
        if not rivals:
            kept.append(ours)
        elif not is_default and ours[:2] not in [it[:2] for it in in_script]:
            notify(ours.about(f"this gives way to {sbatch.word(rivals[-1])} at {rivals[-1].place}"))
    return kept


def _ours(request: Request, task: wrapper.Task, chosen: Settings) -> list[Option]:
    """What a job with guests needs."""
    theirs = [*request.head.slurms, *_typed(request)]
    comment = [qsub.last(theirs, "comment"), submission.hook_word(task, chosen)]
    found = [Option("comment", " ".join(filter(None, comment)))]
    hosts = sorted(set(_sinfo("%N"))) if chosen.site.excluded_hosts else []
    if names := [host for host in hosts if limits.is_excluded(chosen.site, host)]:
        found.append(
            Option("exclude", ",".join(filter(None, [qsub.last(theirs, "exclude"), *names])))
        )
    return found


def _words(flags: Sequence[Option]) -> list[str]:
    """Lists add up. Of other options that are given twice, the last counts."""
    found: dict[str, Option] = {}
    for each in flags:
        if each.name in found and (comma := {"constraint": "&", "exclude": ","}.get(each.name)):
            each = each._replace(value=found[each.name].value + comma + each.value)
        found[each.name] = each
    return [sbatch.word(each) for each in found.values()]


def _task(request: Request, flags: list[str] | None) -> wrapper.Task:
    task, given = submission.task_of(request, flags), request.options
    words = qsub.find(given, "F") or Option("F", "")
    try:
        arguments = [*task.arguments, *shlex.split(words.value)]
    except ValueError as error:
        raise UsageError(words.about(f"-F: {error}"), "write the arguments as in a shell") from None
    umask = options.attributes(given).get("umask")
    if umask and not re.fullmatch("[0-7]{1,4}", umask.value):
        raise UsageError(umask.about(f"umask cannot be {umask.value!r}"), "write it as 022")
    stays = _is_slurms(request) or "wd" in qsub.listed(given)
    stays |= bool(qsub.find([*request.head.slurms, *_typed(request)], "chdir"))
    folder = qsub.last(given, "d") or (None if stays else os.path.expanduser("~"))
    return task._replace(
        arguments=arguments,
        env=variables.at_submission(given, os.environ) | task.env,
        folder=folder and os.path.abspath(folder),
        umask=int(umask.value, 8) if umask else None,
    )


def for_slurm(
    program: str, request: Request, flags: list[str] | None, chosen: Settings
) -> Submission:
    notices: list[str] = []
    given, notify, task = request.options, notices.append, _task(request, flags)
    # Without guests, mpirun would see only the first component of a heterogeneous job.
    uniform = flags is None or request.has("I") or outputs.is_array(given)
    apart = flags is not None and bool(chosen.chunks)
    asked = nodes.Nodes(given, notify)
    components = asked.translate(_largest_node, apart=apart, uniform=uniform)
    common = [*resources.translate(given, notify), *options.translate(given, notify)]
    names_files = any(map(request.has, "oejk")) or not _is_slurms(request)
    if names_files and not request.has("I"):
        common = [*outputs.translate(given), *common]
    common, deliveries = outputs.deferred(_yielding(common, request, notify), given, notify)
    task = task._replace(deliveries=deliveries)
    ours = [] if flags is None else _ours(request, task, chosen)
    typed = [each.value for each in request.words.options if each.name == "-"]
    components = [_yielding(each, request, notify) for each in components]
    if not all(qsub.find(each, "nodes") for each in components):
        components = components[:1]
    if not any(each.name in _LAYOUT for each in (*request.head.slurms, *_typed(request))):
        for number, chunk in asked.crowded.items():
            suffix = f"_HET_GROUP_{number}" * (len(components) > 1)
            task = task._replace(env=task.env | variables.of_crowded(chunk, suffix))
    # sbatch applies the script's own options to the first component alone.
    inherited = itertools.chain([[]], itertools.repeat(request.head.slurms))
    theirs: list[str] = []
    for component, own in zip(components, inherited, strict=False):
        excluded = [each for each in common if each.name == "exclude"]
        theirs += [":"] * bool(theirs) + _words([*own, *component, *common]) + typed
        theirs += _words([*excluded, *ours] if qsub.find(ours, "exclude") else ours)
    if request.has("I"):
        salloc, srun = (tools.find(name, "slurm-client") for name in ("salloc", "srun"))
        terminal = ["--pty"] if os.isatty(0) else []
        step = [srun, "--interactive", "--preserve-env", *terminal]
        command = [salloc, f"--job-name={request.name}", *theirs, *step]
    else:
        command = [program, "--parsable", "--ignore-pbs", *theirs]
    text = wrapper.render(task, request.head.lines)
    suspects = (
        each.about(f"this became {sbatch.word(each)}; to replace it, give vsub --{each.name}=OTHER")
        for each in itertools.chain(*components, common)
        if each.place and each.name in _SITES_NAMES
    )
    waits = request.has("I") or "--wait" in theirs  # a failure is then the job's own
    if_refused = () if waits else tuple(dict.fromkeys(suspects))
    return Submission(command, text, tuple(dict.fromkeys(notices)), if_refused)

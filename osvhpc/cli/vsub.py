"""`vsub`, and the `qsub` shim: submits a job whose mpirun lines run in guests."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from osvhpc.batch.requeue import queueing
from osvhpc.batch.submit import qsub, script, submission, systems, to_openpbs
from osvhpc.batch.submit.submission import PIPED, Request, Submission
from osvhpc.batch.submit.to_slurm.plan import for_slurm
from osvhpc.cli.main import guarded
from osvhpc.core import files, places, processes
from osvhpc.core.config import scope, settings
from osvhpc.core.config.options import SECTIONS, Settings
from osvhpc.core.errors import UsageError
from osvhpc.guests import abilities

_HELP = """\
Usage: vsub [QSUB_OPTIONS] [-vm [KEY=VALUE,...]]... [SCRIPT [ARGS]...]

  Submit a job to Torque, OpenPBS or Slurm, and run its MPI ranks in guests.
  Without -vm, here or on a `#PBS -vm` line, the job gets no guests.

Options:
  -vm [KEY=VALUE,...]     Use guests, for example -vm distro=osv,ram=2G.
                          A + divides it among the chunks of -l nodes=a+b.
  --guest auto|osv|linux  The kind of guest.
  -gf                     Write the generated script here, and submit nothing.
  --dry-run               Print the command and the script, and submit nothing.

Every other option is qsub's. Under Slurm, --NAME=VALUE goes to sbatch.

Keys:
"""


def _notify(*notices: str) -> None:
    sys.stderr.write("".join(f"osvhpc: {notice}\n" for notice in notices))


def _read(words: qsub.Words, system: str) -> tuple[Request, bytes | None]:
    """The request, and the input if the script came from there."""
    path, piped = next(iter(words.operands), "-"), None
    if words.is_command and system == "openpbs":
        text = f"#!/bin/sh\nexec {shlex.join(words.operands)}\n"
        return Request(words, PIPED, text, script.Head()), None
    if path != "-":
        if not os.path.isfile(path):
            hint = "check the path" + ("; -vm takes KEY=VALUE,KEY=VALUE" if words.vm else "")
            raise UsageError(f"the script {path} is not a file", hint)
        data = Path(path).read_bytes()
    elif qsub.last(words.options, "I") is not None:
        data = b""
    else:
        data = piped = sys.stdin.buffer.read()
    prefix = qsub.last(words.options, "C")
    name, text = PIPED if path == "-" else os.path.basename(path), script.decode(data)
    prefix = os.environ.get("PBS_DPREFIX", "#PBS") if prefix is None else prefix
    head = script.read_head(text, name, prefix, for_slurm=system == "slurm")
    return Request(words, name, text, head), piped


def _checked(request: Request, flags: list[str]) -> Settings:
    chosen = submission.load(flags)
    submission.check(request, chosen)
    if name := abilities.boot_disk_name(chosen):
        from osvhpc.guests import boot_disks

        boot_disks.find(name, chosen.cloud.image_pool)
    abilities.vet(chosen, scope.VSUB, _notify)
    if abilities.uses_root(chosen):  # now, and not in the job's own time
        from osvhpc.guests import view

        view.root_of(chosen, _notify)
    _notify(*chosen.notices, *submission.cores_notices(request, chosen))
    return chosen


def _run(command: list[str], data: bytes | None = None, *, quiet: bool = False) -> int:
    # Ctrl-C is for the command, which may ask whether to give up a waiting job.
    signal.signal(signal.SIGINT, lambda *_: None)
    output = subprocess.DEVNULL if quiet else None
    status = subprocess.run(command, input=data, stdout=output).returncode
    return processes.shell_status(status)


@contextlib.contextmanager
def _written(request: Request, plan: Submission, system: str) -> Iterator[Path]:
    """The wrapper, under the script's own name, from which the job and its output take theirs."""
    shared = None
    if request.has("I"):  # the first node reads it where it is
        shared = os.path.join(os.path.dirname(places.jobs()), "interactive")
        os.makedirs(shared, 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="vsub-", dir=shared) as folder:
        path = Path(folder, request.name)
        if shared and system == "torque" and shlex.quote(str(path)) != str(path):
            raise UsageError(
                f"Torque cannot start an interactive job from {shared}, as it does not quote that",
                "set XDG_STATE_HOME to a shared folder whose path has no spaces or quotes",
            )
        _write(path, plan)
        yield path


def _write(path: Path, plan: Submission) -> None:
    with files.replacing(path) as partial:
        partial.write_bytes(os.fsencode(plan.wrapper))
        partial.chmod(0o700)


def _as_it_is(program: str, words: qsub.Words, piped: bytes | None) -> int:
    has_dashes = any(each.startswith("-") and each != "-" for each in words.operands)
    operands = ["--"] * (has_dashes or words.is_command)
    command = [program, *words.passed, *operands, *words.operands]
    if not (words.dry_run or words.generate):
        return _run(command, piped)
    print(shlex.join(command))
    return 0


def submit(arguments: list[str]) -> int:
    words = qsub.parse(arguments)
    if "--help" in words.passed:
        import textwrap

        keys = ", ".join(SECTIONS["vm"])
        print(_HELP + textwrap.fill(keys, 80, initial_indent="  ", subsequent_indent="  "))
        return 0
    chosen = settings.load(held=False)
    system, program = systems.find(chosen.batch)
    if {"--version", "--about"} & set(words.passed):
        return _run([program, *words.passed])
    request, piped = _read(words, system)
    _notify(*request.head.notices)
    flags = submission.guest_flags(request) if request.wants_guests else None
    is_untouched = flags is None and system != "slurm"
    for place, line in request.head.mended.items():
        verdict = "may be misread by qsub; write" if is_untouched else "is read as"
        _notify(f"{place} {verdict}: {line}")
    if flags is not None:
        chosen = _checked(request, flags)
    if system == "slurm":
        plan = for_slurm(program, request, flags, chosen)
    elif flags is None:
        return _as_it_is(program, words, piped)
    elif system == "openpbs":
        plan = to_openpbs.plan(program, request, flags, chosen)
    else:
        plan = submission.for_torque(program, request, flags, chosen)
    if flags is not None and chosen.vm.requeue:
        queueing.vet(request, system)
        plan = queueing.prepare(plan, request, system)
    _notify(*plan.notices)
    if words.dry_run:
        text = f"{shlex.join([*plan.command, request.name])}\n{plan.wrapper}"
        sys.stdout.buffer.write(os.fsencode(text))
        return 0
    if words.generate:
        _write(path := Path(f"{request.name}.vsub").absolute(), plan)
        sys.stdout.buffer.write(os.fsencode(shlex.join([*plan.command, str(path)]) + "\n"))
        return 0
    with _written(request, plan, system) as path:
        status = _run([*plan.command, str(path)], quiet=request.has("z") and not request.has("I"))
    _notify(*plan.if_refused if status else ())
    return status


def main() -> None:
    with guarded():
        sys.exit(submit(sys.argv[1:]))

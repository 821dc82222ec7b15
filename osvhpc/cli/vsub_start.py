"""The first thing that a job from vsub runs: unpacks the user's script, and starts it."""

from __future__ import annotations

import os
import pwd
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from osvhpc.batch import allocation, installation, openpbs
from osvhpc.batch.requeue import statements
from osvhpc.batch.submit import script, shapes, submission, wrapper
from osvhpc.batch.submit.to_slurm import outputs, running, variables
from osvhpc.cli.main import guarded
from osvhpc.core import places
from osvhpc.job.protocol.snapshot import StoppedError
from osvhpc.job.proxy import rank_proxy
from osvhpc.job.state.ledger import Ledger

_KEEP_ALIVE = """\
"$@"
echo "osvhpc: the script ended with status $?; its guests stay until you delete the job" >&2
while sleep 3600; do :; done"""


def _notify(text: str) -> None:
    print(f"osvhpc: {text}", file=sys.stderr, flush=True)


def _unpack(task: wrapper.Task, folder: Path, arguments: list[str]) -> list[str]:
    """The command that runs the user's script."""
    shell = task.shell or pwd.getpwuid(os.getuid()).pw_shell or "/bin/sh"
    if task.script is None:
        return [shell, "-i"]
    (folder / "script").mkdir(0o700, exist_ok=True)
    path = folder / "script" / task.name
    path.write_bytes(os.fsencode(task.script))
    path.chmod(0o700)
    return [*script.interpreter(task.script, shell), str(path), *task.arguments, *arguments]


def _as_under_torque(nodes: allocation.Allocation, folder: Path) -> dict[str, str]:
    (path := folder / "nodes").write_text("".join(f"{h.name}\n" * h.slots for h in nodes.hosts))
    slots = [host.slots for host in nodes.hosts]
    return variables.in_job(os.environ, slots) | {"PBS_NODEFILE": str(path)}


def _start(path: str, arguments: list[str]) -> None:
    task = wrapper.read(text := os.fsdecode(Path(path).read_bytes()))
    run: Callable[[list[str], dict[str, str]], int | None] | None = None
    os.environ.update(task.env)
    env = rank_proxy.given_environment() | task.env
    env.pop("OSVHPC_VM", None)  # it is among the flags, with its paths made absolute
    os.environ.pop("OSVHPC_VM", None)
    env.pop(openpbs.HOOK_REQUEST, None)  # `qsub -V` would hand it to another job
    nodes = allocation.detect(os.environ)
    if task.flags is None:
        os.makedirs(places.jobs(), 0o700, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".plain-", dir=places.jobs()))
        command = _unpack(task, folder, arguments)
    else:
        ledger = Ledger.of(nodes.id)
        ledger.create()
        command = _unpack(task, folder := ledger.folder, arguments)
        flags, vm = task.flags, submission.load(task.flags).vm
        if task.chunks:  # the task stays as it is, since a sequel gets other nodes
            flags = shapes.in_order(flags, task.chunks, nodes.hosts)
        if vm.requeue:
            from osvhpc.job.leader import requeueing

            allocation_run = requeueing.Run(nodes, task, _notify)
            copy = folder / "script" / task.name
            flags = [*flags, *allocation_run.prepare(copy)]
            at = command.index(str(copy))
            has_own = (task.script or "").startswith("#!") or task.shell
            command[:at] = statements.bash_for(command[:at] if has_own else ["bash"])
            run = partial(allocation_run.run, wrapper_text=text)
        elif vm.keep_alive:
            command = ["/bin/sh", "-c", _KEEP_ALIVE, "sh", *command]
        ours = ["job", "run", "--submitted", *flags, f"--name={task.name}", "--"]
        command = [*installation.command(), *ours, *command]
    if nodes.system == "slurm":
        env |= _as_under_torque(nodes, folder) | task.env
    if task.umask is not None:
        os.umask(task.umask)
    if task.folder:
        os.chdir(task.folder)
        env["PWD"] = task.folder
    if task.flags is None or task.deliveries or run:
        status: int | None = 0
        try:
            status = (run or running.run)(command, env)
            sys.exit(StoppedError.status if status is None else status)
        finally:
            for delivery in task.deliveries if status is not None else ():
                outputs.deliver(*delivery, env)
            if task.flags is None:
                shutil.rmtree(folder, ignore_errors=True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, env)


def main() -> None:
    with guarded():
        _start(sys.argv[1], sys.argv[2:])

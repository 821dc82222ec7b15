"""`osvhpc mpirun` and `osvhpc exec`: our options come first, and the rest is passed on unread."""

from __future__ import annotations

import os

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.job.protocol import rendezvous

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from osvhpc.core.config.options import Settings


def split_options(arguments: list[str]) -> tuple[str | None, list[str], list[str]]:
    """`--guest`, every `--vm`, and what follows them."""
    given: dict[str, list[str]] = {"--guest": [], "--vm": []}
    rest = list(arguments)
    while rest and (flag := rest[0].partition("=")[0]) in given:
        _, equals, value = rest.pop(0).partition("=")
        if not equals and not rest:
            raise UsageError(f"{flag} needs a value", "write --guest KIND or --vm KEY=VALUE")
        given[flag].append(value if equals else rest.pop(0))
    return next(reversed(given["--guest"]), None), given["--vm"], rest[rest[:1] == ["--"] :]


def _require_jobs_settings(vm: list[str]) -> None:
    """Inside a job, `--vm` and OSVHPC_VM may only repeat what the job's guests already have."""
    job_id, variable = os.environ.get(rendezvous.JOB), os.environ.get("OSVHPC_VM", "")
    if not job_id or not (vm or variable):
        return
    from osvhpc.core.config import scope, settings
    from osvhpc.job.state.ledger import Ledger

    try:
        job = Ledger.of(job_id).job()
    except OsvhpcError:
        return  # the job has ended, which the rank proxy reports
    env, flags = job.env or {}, job.vm or []
    lists = [(variable, "OSVHPC_VM")] if variable != env.get("OSVHPC_VM") else []
    lists += [(text, "--vm") for text in vm]
    items = [item for text, place in lists for item in settings.anchored(text, place, ".")]
    scope.require_same(
        settings.load(job.guest, [*flags, *items], job.cwd, env=env),
        settings.load(job.guest, flags, job.cwd, env=env),
    )


def _notify(text: str) -> None:
    os.write(2, os.fsencode(f"osvhpc: {text}\n"))


def _with_jobs_root(chosen: Settings) -> Settings:
    if rendezvous.JOB not in os.environ or rendezvous.JOB_HAS_ROOT not in os.environ:
        return chosen
    from osvhpc.core.config import settings
    from osvhpc.job.state.ledger import Ledger

    job = Ledger.of(os.environ[rendezvous.JOB]).job()
    jobs = settings.load(job.guest, job.vm or [], job.cwd, env=job.env or {})
    return jobs._replace(mpirun=chosen.mpirun)


def mpirun(name: str, guest: str | None, vm: list[str], arguments: list[str]) -> None:
    from mpirun_shim import guest_commands, kinds, launch, openmpi
    from osvhpc.core.config import scope, settings
    from osvhpc.guests import abilities

    _require_jobs_settings(vm)
    chosen, typed, before = _with_jobs_root(settings.load(guest, vm)), arguments, dict(os.environ)
    if has_root := abilities.uses_root(chosen):
        from mpirun_shim import root_launcher

        real, kind, arguments = root_launcher.prepare(chosen, name, arguments, _notify)
    else:
        kind = kinds.identify(real := launch.find_real(name, chosen.mpirun))
        flags, arguments = guest_commands.admit(chosen, vm, arguments)
        if flags != vm:
            vm, chosen = flags, settings.load(guest, flags)
    env = launch.environment(kind, guest, vm)
    env |= dict(os.environ.items() - before.items())  # such as a PATH that has gained stubs
    if chosen.vm.sandbox:
        env |= openmpi.passed_variables(arguments)
    words = launch.command_line(kind, chosen, real, arguments, env)
    if launch.needs_a_job(kind, chosen, arguments):
        import shutil

        from osvhpc.cli import job

        if has_root or chosen.vm.sandbox:  # the job's shim comes back here
            job.lead(["mpirun", *typed], guest, vm)
        by_name = shutil.which(base := os.path.basename(real)) == real
        plain = [base if by_name else real, *arguments]
        job.lead(words if kind == kinds.HYDRA else plain, guest, vm)
    if rendezvous.JOB not in os.environ:
        abilities.vet(chosen, scope.ONE_SHOT, lambda _: None)  # the agent gives the notices
        if chosen.vm.restore:
            from osvhpc.job.state import saves

            saves.latest(chosen.vm.restore)  # or mpirun would bury the error in its own
    elif ledger := os.environ.get(rendezvous.JOB_CAN_MOVE):
        from mpirun_shim import relauncher

        relauncher.run(real, words, env, ledger)
    launch.run(real, words, env, [str(guest), *vm, *arguments])


def run(verb: str, arguments: list[str]) -> bool:
    """Replaces or ends this process, unless the user asks for help: then it returns False."""
    if arguments[:1] in (["--help"], ["-h"]):
        return False
    guest, vm, rest = split_options(arguments)
    if not rest or (verb == "exec" and rest[0].startswith("-") and "--" not in arguments):
        problem = f"unknown option {rest[0]}" if rest else "no program was given"
        raise UsageError(problem, f"see `osvhpc {verb} --help`")
    if verb == "mpirun":
        mpirun("mpirun", guest, vm, rest)
    else:
        from osvhpc.job.proxy import rank_proxy

        _require_jobs_settings(vm)
        rank_proxy.run(rest, guest, vm)
    return True

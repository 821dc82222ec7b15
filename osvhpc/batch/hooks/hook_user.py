"""What a hook does as the job's user. Only this side ever touches the user's files."""

from __future__ import annotations

import os
import pwd
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence

from osvhpc.batch import installation
from osvhpc.batch.allocation import slurm_hosts
from osvhpc.batch.hook_request import HookRequest
from osvhpc.batch.hooks import reaper
from osvhpc.batch.hooks.hook_calls import Call
from osvhpc.core import places
from osvhpc.core.cpus import cpu_list
from osvhpc.core.errors import OsvhpcError, from_os_error
from osvhpc.core.tools import ToolError

_MOST_OUTPUT = 4 << 20


def account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise OsvhpcError(f"there is no user {name!r}", "check this node's accounts") from None


def run(
    name: str,
    command: Sequence[str],
    env: Mapping[str, str],
    seconds: float,
    may_stay: Callable[[], bool] = lambda: False,
) -> str:
    """The output of COMMAND, run as the user NAME. What it leaves running ends with MAY_STAY."""
    user, is_root = account(name), os.geteuid() == 0
    basics = {"HOME": user.pw_dir, "USER": name, "LOGNAME": name, "LANG": "C.UTF-8"}
    inherited = {key: os.environ[key] for key in ("PATH", "SLURM_CONF") if key in os.environ}

    def work() -> str:
        try:
            status = subprocess.run(
                command,
                env={**env, **basics, **inherited, "OSVHPC_SITE_CONFIG": places.site_settings()},
                user=user.pw_uid if is_root else None,
                group=user.pw_gid if is_root else None,
                extra_groups=os.getgrouplist(name, user.pw_gid) if is_root else None,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                timeout=seconds,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"there was no answer within {seconds:g} s"
        except OSError as error:
            return from_os_error(error).message
        return f"status {status}"

    # Not a pipe: a process that the command leaves running would hold it open.
    with tempfile.TemporaryFile() as output:
        outcome = reaper.run(work, may_stay)
        output.seek(0)
        text = output.read(_MOST_OUTPUT).decode(errors="replace")
    if outcome != "status 0":
        said = f": {text[-500:].strip()!r}" if text else ""
        raise ToolError(f"{outcome or 'it could not be started'}{said}")
    return text


def torque_nodes(qstat: str) -> str:
    """HOST:SLOTS,... from the output of `qstat -f -1`."""
    if not (match := re.search(r"^[ \t]*exec_host = (\S+)$", qstat, re.M)):
        raise ToolError("qstat names no nodes")
    parts = re.findall(r"(?<![\w.-])([\w.-]+)/([0-9]+(?:[,-][0-9]+)*)", match[1])
    return ",".join(f"{host}:{len(cpu_list(spans))}" for host, spans in parts)


def slurm_nodes(scontrol: str) -> str:
    """HOST:SLOTS,... from the output of `scontrol -d show job`."""
    parts = re.findall(r"^[ \t]*Nodes=(\S+) CPU_IDs=([0-9]+(?:[,-][0-9]+)*)", scontrol, re.M)
    if not parts:
        raise ToolError("scontrol names no nodes")
    return ",".join(
        f"{host}:{len(cpu_list(spans))}" for text, spans in parts for host in slurm_hosts(text)
    )


def _listed(counts: Mapping[str, int]) -> str:
    return ",".join(f"{host}:{count}" for host, count in counts.items())


def boot(call: Call, request: HookRequest, seconds: float, is_job: Callable[[], bool]) -> None:
    """The guests are killed once IS_JOB is false, if they have not ended by then."""
    # Hooks on later nodes get no node file, so the batch system is asked, unless it has told.
    if call.slots:
        nodes = _listed(call.slots)
    elif call.system == "torque":
        nodes = torque_nodes(run(call.user, ["qstat", "-f", "-1", call.job], {}, seconds))
    else:
        nodes = slurm_nodes(
            run(call.user, ["scontrol", "-d", "show", "job", call.job], {}, seconds)
        )
    words = ["job", "boot", "--id", call.job, "--nodes", nodes, *request.flags]
    words += [f"--cpus={_listed(call.cpus)}"] if call.cpus else []
    run(call.user, [*installation.command(isolated=True), *words], request.env, seconds, is_job)


def stop(user: str, job: str, env: Mapping[str, str], seconds: float) -> None:
    run(user, [*installation.command(isolated=True), "job", "stop", job], env, seconds)

"""What a hook does as the job's user. Only this side ever touches the user's files."""

from __future__ import annotations

import os
import pwd
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

from osvhpc.batch import installation
from osvhpc.batch.allocation import slurm_hosts
from osvhpc.batch.hooks.hook_calls import Call
from osvhpc.batch.sizing import cpu_list
from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tools import ToolError

_MOST_OUTPUT = 4 << 20


def account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(name)
    except KeyError:
        raise OsvhpcError(f"there is no user {name!r}", "check this node's accounts") from None


def run(name: str, command: Sequence[str], env: Mapping[str, str], seconds: float) -> str:
    """The output of COMMAND, run as the user NAME."""
    user, is_root = account(name), os.geteuid() == 0
    basics = {"HOME": user.pw_dir, "USER": name, "LOGNAME": name, "LANG": "C.UTF-8"}
    inherited = {key: os.environ[key] for key in ("PATH", "SLURM_CONF") if key in os.environ}
    # Not a pipe: a process that the command leaves running would hold it open.
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(
                command,
                env={"OSVHPC_SITE_CONFIG": places.site_settings(), **env, **basics, **inherited},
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
            raise ToolError(f"there was no answer within {seconds:g} s") from None
        output.seek(0)
        text = output.read(_MOST_OUTPUT).decode(errors="replace")
    if status:
        raise ToolError(f"status {status}: {text[-500:].strip()!r}")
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


def boot(call: Call, flags: Sequence[str], env: Mapping[str, str], seconds: float) -> None:
    # Hooks on later nodes get no node file, so the batch system is asked.
    if call.system == "torque":
        nodes = torque_nodes(run(call.user, ["qstat", "-f", "-1", call.job], {}, seconds))
    else:
        nodes = slurm_nodes(
            run(call.user, ["scontrol", "-d", "show", "job", call.job], {}, seconds)
        )
    words = ["job", "boot", "--id", call.job, "--nodes", nodes, *flags]
    run(call.user, [*installation.command(isolated=True), *words], env, seconds)


def stop(user: str, job: str, env: Mapping[str, str], seconds: float) -> None:
    run(user, [*installation.command(isolated=True), "job", "stop", job], env, seconds)

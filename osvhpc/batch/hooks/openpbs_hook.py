"""Our hook for OpenPBS and PBS Pro. The server keeps it, and hands it to every node.

Their prologue and epilogue scripts would not do: they run on the first node alone, and are told
nothing of the request. The events used here leave those scripts of the site's running.
"""

from __future__ import annotations

import os

from osvhpc.batch import installation, openpbs
from osvhpc.core import tools
from osvhpc.core.config.options import SiteOptions

_NAME = "osvhpc"
_EVENTS = "execjob_begin,execjob_end,execjob_abort"
_STEPS = 4
"""A prologue may stop an earlier run's guests, boot, and stop again; each has hook_timeout."""
# It runs in PBS's own Python, which has none of our libraries. An error here would reject the job.
_SCRIPT = """\
# Written by `osvhpc hook install openpbs`.
import os
import subprocess

import pbs

try:
    event = pbs.event()
    job, begins = event.job, event.type == pbs.EXECJOB_BEGIN
    word = str(job.Variable_List.get({variable!a}, ""))
    if word or not begins:
        name = "openpbs-begin" if begins else "openpbs-end"
        facts = [job.id, job.euser, word, job.exec_host2, job.schedselect]
        with open(os.devnull, "r+b") as nothing:
            words = {command!a} + [name] + [str(each) for each in facts]
            subprocess.call(words, env={env!a}, stdin=nothing, stdout=nothing, stderr=nothing)
except Exception as error:
    pbs.logmsg(pbs.LOG_WARNING, "osvhpc: %r" % error)
"""


def script() -> str:
    env = {"PATH": "/usr/bin:/bin"}
    if config := os.environ.get("OSVHPC_SITE_CONFIG"):
        env["OSVHPC_SITE_CONFIG"] = os.path.abspath(config)
    command = [*installation.command(isolated=True), "hook"]
    return _SCRIPT.format(variable=openpbs.HOOK_REQUEST, command=command, env=env)


def _qmgr(directive: str, data: bytes = b"") -> str:
    return os.fsdecode(tools.run([openpbs.find("qmgr"), "-c", directive], "openpbs", data=data))


def _is_installed() -> bool:
    return f"Hook {_NAME}" in _qmgr("list hook @default").splitlines()


def install(site: SiteOptions) -> list[str]:
    if not _is_installed():
        _qmgr(f"create hook {_NAME}")
    _qmgr(f"import hook {_NAME} application/x-python default -", script().encode())
    alarm = round(_STEPS * site.hook_timeout) + 30
    _qmgr(f"set hook {_NAME} event='{_EVENTS}',alarm={alarm},enabled=true")
    return [f"gave the server the hook {_NAME}, for {_EVENTS}"]


def uninstall() -> list[str]:
    if not _is_installed():
        return []
    _qmgr(f"delete hook {_NAME}")
    return [f"deleted the server's hook {_NAME}"]

"""Checks where a launch's ranks ran. A test that only compares with bare metal would also pass if
they had run on the host.

A job's event log has a "start" phase only once a guest's runtime has accepted the ranks."""

import json
import os
import re
from pathlib import Path

_LAUNCH = re.compile(r"\0osvhpc\0(mpirun|exec|job\0run)\0")
_NOT_THE_PROGRAMS = (2, 125, 126, 127)


def _option(words, name):
    return words[words.index(name) + 1] if name in words[:-1] else None


def systems_in(logs):
    """The system, such as "OSv v0.57.0", that each rank in these event logs ran on."""
    events = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    booted, found = {}, []
    for event in sorted(events, key=lambda event: event["time"]):
        if event.get("phase") == "boot":
            booted[event["guest"]] = event["kind"]
        elif event.get("phase") == "start":
            found += [booted.get(event["guest"], "restored")] * len(event["pids"])
    return found


class Witness:
    """Make it before the command starts. It ignores commands that are not launches."""

    def __init__(self, words, env):
        self._words, self._env = list(map(str, words)), env or os.environ
        self._verb = _LAUNCH.search("\0".join(self._words))
        self._before = self._logs() if self._verb else set()

    def _logs(self):
        return set(Path(self._env["OSVHPC_HOME"]).glob("jobs/*/events/*.jsonl"))

    def _wanted(self):
        """How the system's name must begin, if the command has asked for one."""
        guest = _option(self._words, "--guest") or self._env.get("OSVHPC_GUEST")
        return {"osv": f"OSv {self._env.get('OSVHPC_KERNEL', '')}", "linux": "Linux"}.get(guest, "")

    def confirm(self, status):
        """How many ranks ran in guests. A launch that osvhpc or a signal ended shows nothing."""
        if not self._verb or status < 0 or status in _NOT_THE_PROGRAMS:
            return 0
        logs = self._logs() - self._before
        systems = systems_in(logs)
        if self._verb[1] == "job\0run":  # its script need not start any rank
            assert logs, "the job left no record"
        elif not status:
            assert len(systems) >= int(_option(self._words, "-np") or 1), "ranks ran on the host"
        assert all(system.startswith((self._wanted(), "restored")) for system in systems), systems
        return len(systems)

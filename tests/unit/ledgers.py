"""Ledgers as agents would leave them, for tests of what reads them."""

import json
import os
import time

from osvhpc.job.state.ledger import GuestLocation, Job, Ledger
from osvhpc.net.connections import Address

AWKWARD = "a\"b\\n \\ ,=%\n\x1b[31m<script>alert(1)</script>'&amp;\udcff\u00e9\\"
NOWHERE = Address("far", "/nonexistent/agent", 0, "token")


def age(path, seconds):
    for each in (path, *path.rglob("*")):
        os.utime(each, (time.time() - seconds,) * 2)


def rank(pid, count, **more):
    names = ("cpu_seconds", "memory_bytes", "read_bytes", "written_bytes")
    figures = dict.fromkeys((*names, "received_bytes", "sent_bytes"), count)
    return {"pid": pid, "rank": "0", "program": "solver"} | figures | more


class Made(Ledger):
    def __init__(self, job="job1", name="solver", *, ago=100, batch_id=""):
        super().__init__(Ledger.of(job).folder)
        self.create()
        self.started = time.time() - ago
        fields = job, name, "ann", [name], "/home/ann", self.started, "local"
        self.write_job(Job(*fields, batch_id=batch_id))

    def _append(self, name, at, record):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write(json.dumps({"time": self.started + at} | record) + "\n")

    def event(self, at, event, node="far", **facts):
        self._append(f"events/{node}.jsonl", at, {"event": event, "node": node} | facts)

    def phase(self, at, phase, seconds, **facts):
        self.event(at, "phase", guest="g1", phase=phase, seconds=seconds, **facts)

    def sample(self, at, count, ranks=(), node="far"):
        names = "cpu_seconds vcpus memory_bytes ram_bytes ram_free_bytes received_bytes sent_bytes"
        figures = dict.fromkeys([*names.split(), "disk_read_bytes", "disk_written_bytes"], count)
        ranks = [each | {"running": True} for each in ranks]
        (self.folder / f"samples/{node}.latest").unlink(missing_ok=True)
        for kind in ("latest", "jsonl"):
            record = {"node": node, "guest": "g1", "ranks": ranks} | figures
            self._append(f"samples/{node}.{kind}", at, record)

    def agent(self, address=NOWHERE, state="running", node="far"):
        """By default, one on a node that cannot be called, whose heart has just beaten."""
        self.announce(node, address)
        self.place(GuestLocation("g1", 1, node, address, "OSv", state))
        self.phase(1, "boot", 1)
        return self.agent_path(node)


def running(job="job1", name="solver"):
    book = Made(job, name)
    book.agent()
    book.phase(2, "start", 1, program=name, pids=[7])
    for at in (10, 20):
        book.sample(at, at, [rank(7, at // 2, program=name)])
    return book

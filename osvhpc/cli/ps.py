"""`osvhpc ps`."""

from __future__ import annotations

import json
import time

import click

from osvhpc.job.node.sampling import RANK_COUNTERS
from osvhpc.job.state import saves
from osvhpc.job.state.saves import Save
from osvhpc.telemetry import status, text, usage
from osvhpc.telemetry.status import Status
from osvhpc.telemetry.usage import Record

_WATCH_SECONDS = 2
_FIGURES = ["CPU", "CPU TIME", "MEMORY", "NET IN", "NET OUT", "READ", "WRITTEN"]
_BYTES = ("memory_bytes", "received_bytes", "sent_bytes", "read_bytes", "written_bytes")


def _figures(parts: list[Record]) -> list[str]:
    found = usage.total(parts, ("cpu_load", "cpu_seconds", *_BYTES))
    load = f"{found['cpu_load']:.0%}" if "cpu_load" in found else "-"
    sizes = (text.size(found.get(name)) for name in _BYTES)
    return [load, text.duration(found.get("cpu_seconds")), *sizes]


def _with_files(guest: status.Guest) -> Record:
    files = usage.total(guest.ranks, RANK_COUNTERS)
    return guest.figures | {name: files[name] for name in _BYTES[-2:] if name in files}


def _jobs(found: list[Status]) -> str:
    rows = [["ID", "STATE", "TIME", "GUESTS", *_FIGURES, "NAME"]]
    for each in found:
        state = each.state if each.exit_status is None else f"{each.state} ({each.exit_status})"
        head = [each.job.id, state, text.duration(each.seconds), str(len(each.guests))]
        rows.append([*head, *_figures(list(map(_with_files, each.guests))), each.job.name])
    return text.table(rows)


def _saves(found: list[Save]) -> str:
    rows = [["ID", "SAVED", "SIZE", "GOES ON WITH"]]
    for save in found:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(save.saved_at))
        rows.append([save.job, when, text.size(save.size), save.restored_by])
    return f"\n\n{text.table(rows)}" if found else ""


def _details(found: Status) -> str:
    guests = [["GUEST", "NODE", "STATE", *_FIGURES, "KIND"]]
    ranks = [["GUEST", "RANK", "STATE", *_FIGURES[1:], "PROGRAM"]]
    for guest in found.guests:
        figures = _figures([_with_files(guest)])
        guests.append([guest.name, guest.node, guest.state, *figures, guest.kind or "-"])
        for rank in guest.ranks:
            state = guest.state if rank["running"] else "ended"
            ranks.append([guest.name, rank["rank"], state, *_figures([rank])[1:], rank["program"]])
    return "\n\n".join([_jobs([found]), *(text.table(t) for t in (guests, ranks) if t[1:])])


@click.command("ps")
@click.argument("job", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
@click.option("--all", "-a", "ended", is_flag=True, help="Include jobs that have ended.")
@click.option("--watch", "-w", is_flag=True, help="Show it again every two seconds.")
def command(job: str | None, as_json: bool, ended: bool, watch: bool) -> None:
    """List your jobs, or the guests and ranks of JOB."""
    while True:
        found = status.listing(ended=ended) if job is None else [status.of(job)]
        if as_json:
            shown = json.dumps([each.to_json() for each in found], indent=None if watch else 2)
        else:
            shown = _jobs(found) if job is None else _details(found[0])
            kept = saves.listed() if job is None else filter(None, [found[0].save])
            shown += _saves([save for save in kept if save.restartable])
            if watch:
                click.clear()
        click.echo(shown)
        if not watch or (job and found[0].state not in status.LIVE):
            return
        try:
            time.sleep(_WATCH_SECONDS)
        except KeyboardInterrupt:
            return

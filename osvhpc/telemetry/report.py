"""One HTML page about a job. It has no script and loads nothing, so it can be mailed."""

from __future__ import annotations

import itertools
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import resources

from osvhpc import __version__
from osvhpc.job.node.sampling import RANK_COUNTERS
from osvhpc.telemetry import charts, text, usage
from osvhpc.telemetry.charts import Series, Span, escape
from osvhpc.telemetry.status import LIVE, Status
from osvhpc.telemetry.usage import Record

_MOST_EVENTS = 500
_MOST_RANK_LINES = 64
_PLOTS = (
    ("Guests: host CPU, in cores", "cores", "guest", ("cpu_seconds",)),
    ("Guests: host memory", "B", "guest", ("memory_bytes",)),
    ("Ranks: CPU, in cores", "cores", "rank", ("cpu_seconds",)),
    ("Ranks: memory", "B", "rank", ("memory_bytes",)),
    ("Guests: job network, in and out", "B/s", "guest", ("received_bytes", "sent_bytes")),
    ("Guests: disks, read and written", "B/s", "guest", ("disk_read_bytes", "disk_written_bytes")),
    ("Ranks: sockets, in and out", "B/s", "rank", ("received_bytes", "sent_bytes")),
    ("Ranks: files, read and written", "B/s", "rank", ("read_bytes", "written_bytes")),
)
_TRAFFIC = ("received_bytes", "sent_bytes", "read_bytes", "written_bytes")
_Tracks = dict[str, list[tuple[float, Record]]]


def _note(event: Record) -> str:
    if "to" in event:
        pause = f"paused for {text.duration(event['pause'])}" if "pause" in event else "failed"
        return f"to {event['to']}, {pause}"
    return str(event.get("program") or event.get("kind") or "")


def spans(status: Status) -> dict[str, list[Span]]:
    """A phase is logged at its end, so those that have not ended are inferred."""
    rows: dict[str, list[Span]] = {guest.name: [] for guest in status.guests}
    running: dict[tuple[str, str], tuple[float, str]] = {}
    asleep: dict[str, float] = {}
    for event in status.events:
        if event["event"] != "phase":
            continue
        guest, phase, end = event["guest"], event["phase"], event["time"] - status.job.started
        row = rows.setdefault(guest, [])
        row.append(span := Span(phase, end - event["seconds"], end, _note(event)))
        if phase == "start":
            running[guest, str(event.get("pids"))] = end, span.note
        elif phase == "run":
            running.pop((guest, str(event.get("pids"))), None)
        elif phase == "resume" and guest in asleep:
            row.append(Span("suspended", asleep.pop(guest), span.start))
        elif phase == "suspend":
            asleep[guest] = end
    for (guest, _), (start, note) in running.items():
        rows[guest].append(Span("run", start, status.seconds, note))
    for each in status.ledger.guests():  # a suspension that failed has been logged too
        if each.name in asleep and each.state == "suspended":
            rows[each.name].append(Span("suspended", asleep[each.name], status.seconds))
    return rows


def _tracks(status: Status, rows: dict[str, list[Span]]) -> dict[str, _Tracks]:
    """The figures of each guest and rank over time. Counters begin at zero, with their phase."""
    guests: _Tracks = defaultdict(list)
    ranks: _Tracks = defaultdict(list)
    records = usage.records(status.ledger, status.events, history=True)

    def began(guest: str, kinds: Sequence[str], before: float) -> float:
        starts = [span.start for span in rows.get(guest, ()) if span.kind in kinds]
        return max((start for start in starts if start < before), default=0)

    for record, (guest, account) in zip(records, usage.replay(records), strict=True):
        now = account.time - status.job.started
        if record.get("event") != "ranks-end":
            if not guests[guest]:
                guests[guest].append((began(guest, ("boot", "resume"), now), {}))
            guests[guest].append((now, account.figures()))
        ended = record["ranks"] if record.get("event") == "ranks-end" else ()
        ending = {(rank["program"], rank["rank"]) for rank in ended}
        for rank in account.ranks():
            if not rank["running"] and (rank["program"], rank["rank"]) not in ending:
                continue
            track = ranks[f"{rank['program']} #{rank['rank']}"]
            if not track or not track[-1][1].get("running"):  # it has been idle until its launch
                last, figures = track[-1] if track else (0, {})
                start = max(began(guest, ("start",), now), last)
                track.append((start, usage.total([figures], RANK_COUNTERS)))
            track.append((now, rank))
    ordered = sorted(ranks, key=lambda name: (name.rpartition(" ")[0], len(name), name))
    return {
        "guest": {name: guests[name] for name in rows if name in guests},
        "rank": {name: ranks[name] for name in ordered[:_MOST_RANK_LINES]},
    }


def rates(counts: Series, shortest: float) -> Series:
    """A step for each stretch. One under SHORTEST joins the next, or it would be a spike."""
    kept = counts[:1]
    for point in counts[1:]:
        if point[0] - kept[-1][0] >= shortest:
            kept.append(point)
    if counts and counts[-1][0] > kept[-1][0]:
        kept[max(len(kept) - 1, 1) :] = [counts[-1]]
    steps = []
    for (start, before), (end, after) in itertools.pairwise(kept):
        rate = max(after - before, 0) / (end - start)
        steps += [(start, rate), (end, rate)]
    return steps


def _plots(tracks: dict[str, _Tracks], length: float) -> str:
    figures = []
    for title, unit, subject, names in _PLOTS:
        lines = {}
        for name, track in tracks[subject].items():
            line = [(when, sum(each.get(key, 0) for key in names)) for when, each in track]
            lines[name] = line if unit == "B" else rates(line, length / 100)
        figures.append(charts.plot(title, unit, lines, length))
    return f'<div class="plots">{"".join(figures)}</div>' if any(figures) else ""


def _table(head: Sequence[str], rows: Iterable[Sequence[object]], figures: range) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        marks = (' class="n"' * (index in figures) for index in range(len(cells)))
        pairs = zip(marks, map(escape, cells), strict=True)
        return f"<tr>{''.join(f'<{tag}{mark}>{cell}</{tag}>' for mark, cell in pairs)}</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return body and f'<div class="wide"><table>{row("th", head)}\n{body}</table></div>'


def _guest_table(status: Status, tracks: _Tracks) -> str:
    phases = list(dict.fromkeys(phase for guest in status.guests for phase in guest.phases))
    peaks = {
        name: max(figures.get("memory_bytes", 0) for _, figures in track) or None
        for name, track in tracks.items()
    }
    for event in status.events:
        if peak := event.get("peak_memory"):
            peaks[event["guest"]] = max(peak, peaks.get(event["guest"]) or 0)
    head = ["Guest", "Node", "Kind", *map(str.title, phases), "CPU", "Peak memory", "In", "Out"]
    rows = (
        [guest.name, guest.node, guest.kind]
        + [text.duration(guest.phases.get(phase)) for phase in phases]
        + [text.duration(guest.figures.get("cpu_seconds")), text.size(peaks.get(guest.name))]
        + [text.size(guest.figures.get(name)) for name in _TRAFFIC[:2]]
        for guest in status.guests
    )
    return _table(head, rows, range(3, len(head)))


def _rank_table(status: Status) -> str:
    head = ["Program", "Rank", "Guest", "CPU", "Memory", "Received", "Sent", "Read", "Written"]
    rows = (
        [rank["program"], rank["rank"], guest.name, text.duration(rank["cpu_seconds"])]
        + [text.size(rank[name]) for name in ("memory_bytes", *_TRAFFIC)]
        for guest in status.guests
        for rank in guest.ranks
    )
    return _table(head, rows, range(3, len(head)))


def _event_table(status: Status) -> str:
    def row(event: Record) -> list[str]:
        what, detail = event["event"], event.get("message", "")
        if what == "phase":
            what, detail = event["phase"], f"took {text.duration(event['seconds'])} {_note(event)}"
        elif "status" in event:
            detail = f"status {event['status']}"
        when = text.duration(max(event["time"] - status.job.started, 0))
        return [when, event["node"], event.get("guest", ""), what, detail]

    head = ["At", "Node", "Guest", "Event", "Detail"]
    table = _table(head, map(row, status.events[-_MOST_EVENTS:]), range(1))
    count = len(status.events)
    summary = f"The last {_MOST_EVENTS} of {count}" if count > _MOST_EVENTS else f"All {count}"
    return table and f"<details><summary>{summary}</summary>{table}</details>"


def _header(status: Status) -> str:
    job, guests = status.job, status.guests
    used = usage.total((guest.figures for guest in guests), ["cpu_seconds"])
    tiles = {
        "Elapsed": text.duration(status.seconds),
        "Host CPU time": text.duration(used.get("cpu_seconds")),
        "Nodes": len({guest.node for guest in guests}),
        "Guests": len(guests),
        "Ranks": len({rank["rank"] for g in guests for rank in g.ranks if rank["rank"].isdigit()}),
    }
    state = status.state + ("" if status.exit_status is None else f", status {status.exit_status}")
    mood = "live" if status.state in LIVE else "good" if status.exit_status == 0 else "bad"
    began = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(job.started))
    failures = dict.fromkeys(e["message"] for e in status.events if e["event"] == "failure")
    return (
        f'<h1><bdi>{escape(job.name)}</bdi> <span class="state {mood}">{state}</span></h1>'
        f'<p class="note">Job {escape(job.id)} of {escape(job.user)}, begun {began} '
        f"in {escape(job.cwd)}</p><pre>{escape(shlex.join(job.command))}</pre>"
        + "".join(f'<p class="failure">{escape(message)}</p>' for message in failures)
        + '<dl class="tiles">'
        + "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in tiles.items())
        + "</dl>"
    )


def page(status: Status) -> str:
    rows, length = spans(status), max(status.seconds, 0.001)
    plots = _plots(tracks := _tracks(status, rows), length)
    if plots and not (status.ledger.folder / "samples").exists():
        plots += (
            '<p class="note">The job ended before its first sample, so these are averages. '
            "The sample_interval setting gives more detail.</p>"
        )
    sections = {
        "Timeline": charts.timeline(rows, length) if any(rows.values()) else "",
        "Use of resources": plots,
        "Guests": _guest_table(status, tracks["guest"]),
        "Ranks": _rank_table(status),
        "Events": _event_table(status),
    }
    body = "\n".join(f"<h2>{title}</h2>\n{part}" for title, part in sections.items() if part)
    style = resources.files("osvhpc").joinpath("data/report.css").read_text()
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(status.job.name)} ({escape(status.job.id)})</title>
<style>{style}</style></head>
<body>{_header(status)}
{body}
<footer class="note">Written by osvhpc {__version__}</footer></body></html>
"""

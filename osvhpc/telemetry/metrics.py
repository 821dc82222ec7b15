"""The metrics of jobs, guests and ranks, in Prometheus's text format and InfluxDB's lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from osvhpc.telemetry import usage
from osvhpc.telemetry.status import Status
from osvhpc.telemetry.text import plain
from osvhpc.telemetry.usage import Record


class Metric(NamedTuple):
    subject: str
    field: str
    type: str
    help: str

    @property
    def name(self) -> str:
        return f"osvhpc_{self.subject}_{self.field}" + "_total" * (self.type == "counter")


ALL = (
    Metric("job", "info", "gauge", "Always 1. Its label gives the job's state."),
    Metric("job", "start_time_seconds", "gauge", "When the job began, since 1970."),
    Metric("job", "elapsed_seconds", "gauge", "How long the job has lasted."),
    Metric("job", "exit_status", "gauge", "The status of a job that has ended."),
    Metric("guest", "info", "gauge", "Always 1. Its labels give the guest's node, kind and state."),
    Metric("guest", "cpu_seconds", "counter", "Host CPU time of the guest's QEMU."),
    Metric("guest", "vcpus", "gauge", "The guest's virtual CPUs."),
    Metric("guest", "memory_bytes", "gauge", "Host memory that the guest's QEMU holds."),
    Metric("guest", "ram_bytes", "gauge", "The guest's RAM."),
    Metric("guest", "ram_free_bytes", "gauge", "RAM that the guest's kernel has free."),
    Metric("guest", "received_bytes", "counter", "Bytes from the job's network."),
    Metric("guest", "sent_bytes", "counter", "Bytes to the job's network."),
    Metric("guest", "disk_read_bytes", "counter", "Bytes read from the guest's disks."),
    Metric("guest", "disk_written_bytes", "counter", "Bytes written to the guest's disks."),
    Metric("phase", "seconds", "counter", "Time that a guest spent in phases that have ended."),
    Metric("rank", "running", "gauge", "1 until the rank ends."),
    Metric("rank", "cpu_seconds", "counter", "The rank's CPU time, by its guest's clock."),
    Metric("rank", "memory_bytes", "gauge", "Memory that is resident (Linux) or mapped (OSv)."),
    Metric("rank", "read_bytes", "counter", "Bytes that the rank has read."),
    Metric("rank", "written_bytes", "counter", "Bytes that the rank has written."),
    Metric("rank", "received_bytes", "counter", "Bytes from the rank's sockets."),
    Metric("rank", "sent_bytes", "counter", "Bytes to the rank's sockets."),
)


class Point(NamedTuple):
    subject: str
    tags: dict[str, str]
    fields: Record
    time: float


def _point(subject: str, tags: dict[str, str], figures: Record, time: float) -> Point:
    names = [metric.field for metric in ALL if metric.subject == subject]
    fields = {name: figures[name] for name in names if figures.get(name) is not None}
    return Point(subject, tags, fields, time)


def _tags(status: Status) -> dict[str, str]:
    """Not "job", which Prometheus keeps for the scrape's own name."""
    return {"job_id": status.job.id, "job_name": status.job.name, "user": status.job.user}


def _of_guest(
    tags: dict[str, str], figures: Record, ranks: list[Record], time: float
) -> Iterator[Point]:
    yield _point("guest", tags, figures, time)
    for rank in ranks:
        own = {"program": rank["program"], "rank": rank["rank"]}
        gone = {} if rank["running"] else {"memory_bytes": None}
        yield _point("rank", tags | own, rank | gone, time)


def points(status: Status) -> Iterator[Point]:
    """What changes in a guest's life labels only its info, so that a move breaks no series."""
    tags, time = _tags(status), status.until
    yield _point("job", tags | {"state": status.state}, {"info": 1}, time)
    times = {"start_time_seconds": status.job.started, "elapsed_seconds": round(status.seconds, 3)}
    yield _point("job", tags, times | {"exit_status": status.exit_status}, time)
    for guest in status.guests:
        own = tags | {"guest": guest.name}
        facts = {"node": guest.node, "kind": guest.kind, "state": guest.state}
        yield _point("guest", own | facts, {"info": 1}, time)
        yield from _of_guest(own, guest.figures, guest.ranks, time)
        for phase, seconds in guest.phases.items():
            yield _point("phase", own | {"phase": phase}, {"seconds": seconds}, time)


def history(status: Status) -> Iterator[Point]:
    for name, account in usage.replay(usage.records(status.ledger, status.events, history=True)):
        tags = _tags(status) | {"guest": name}
        yield from _of_guest(tags, account.figures(), account.ranks(), account.time)


def label_value(text: str) -> str:
    """The format has escapes for three characters. Other unprintable ones are spelt out."""
    lines = (plain(line).replace("\\", "\\\\").replace('"', '\\"') for line in text.split("\n"))
    return "\\n".join(lines)


def prometheus(given: Iterable[Point]) -> str:
    series: dict[tuple[str, str], list[str]] = {}
    for point in given:
        labels = ",".join(f'{name}="{label_value(text)}"' for name, text in point.tags.items())
        for field, value in point.fields.items():
            series.setdefault((point.subject, field), []).append(f"{{{labels}}} {value + 0}")
    lines = []
    for metric in ALL:
        if found := series.get((metric.subject, metric.field)):
            lines += [f"# HELP {metric.name} {metric.help}", f"# TYPE {metric.name} {metric.type}"]
            lines += [metric.name + each for each in found]
    return "".join(f"{line}\n" for line in lines)


def tag_value(text: str) -> str:
    """InfluxDB's versions disagree on backslashes, and none takes one at a value's end or a
    newline anywhere. So those, and whatever else is unprintable, are written as in a URL."""
    parts = []
    for character in text:
        if character in "\\%" or not character.isprintable():
            parts += [f"%{byte:02X}" for byte in character.encode(errors="surrogateescape")]
        else:
            parts.append("\\" * (character in ", =") + character)
    return "".join(parts)


def influx(given: Iterable[Point]) -> str:
    lines = []
    for point in given:
        tags = "".join(f",{k}={tag_value(text)}" for k, text in sorted(point.tags.items()) if text)
        fields = ",".join(
            f"{name}={float(value)}" if name.endswith("seconds") else f"{name}={int(value)}i"
            for name, value in point.fields.items()
        )
        if fields:
            lines.append(f"osvhpc_{point.subject}{tags} {fields} {round(point.time * 1e6)}000\n")
    return "".join(lines)

"""Timelines and line plots as inline SVG. Places are in percent, so text keeps its size."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from osvhpc.telemetry import text

Series = list[tuple[float, float]]
_COLOURS = 8
_CLOCK_STEPS = (15, 30, 60, 120, 300, 600, 900, 1800, *(h * 3600 for h in (1, 2, 3, 6, 12, 24)))


class Span(NamedTuple):
    kind: str
    start: float
    end: float
    note: str = ""


def escape(value: object) -> str:
    return html.escape(text.plain(value))


def round_step(least: float) -> float:
    """The first of 1, 2 or 5 times a power of ten that is no less."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def _byte_step(least: float) -> float:
    unit = 1024.0 ** max(math.floor(math.log(least, 1024)), 0)
    steps = (2.0**power * unit for power in range(12))
    return next(step for step in steps if step >= least)


def _clock(seconds: float, step: float) -> str:
    if step < 60:
        return f"{seconds:.6g} s"
    if step < 3600:
        return f"{seconds / 60:.6g} min"
    return f"{seconds / 3600:.6g} h"


def _time_axis(length: float, most: int) -> str:
    least = length / most
    step = round_step(least)
    if least > 10:
        days = round_step(least / 86400) * 86400
        step = next((each for each in _CLOCK_STEPS if each >= least), days)
    parts = []
    for count in range(int(length / step) + 1):
        x = f"{100 * count * step / length:.2f}%"
        parts.append(f'<line class="grid" x1="{x}" x2="{x}" y2="100%"/>')
        parts.append(
            f'<text class="x" x="{x}" y="100%" dy="17">{_clock(count * step, step)}</text>'
        )
    return "".join(parts)


def _legend(entries: Iterable[tuple[str, str]]) -> str:
    items = (f'<li><i class="{escape(style)}"></i>{escape(name)}</li>' for style, name in entries)
    return f'<ul class="legend">{"".join(items)}</ul>'


def timeline(rows: Mapping[str, Sequence[Span]], length: float) -> str:
    parts, pitch = [_time_axis(length, 8)], 30 if len(rows) < 20 else 16
    for index, (name, spans) in enumerate(rows.items()):
        top = index * pitch
        short = name if len(name) < 15 else f"{name[:5]}…{name[-8:]}"
        label = f"<title>{escape(name)}</title>{escape(short)}"
        parts.append(f'<text class="y" x="-8" y="{top + pitch / 2 + 4}">{label}</text>')
        # What interrupts a run is drawn over it.
        for span in sorted(spans, key=lambda span: (span.kind != "run", span.start - span.end)):
            left = 100 * max(span.start, 0) / length
            width = max(100 * span.end / length - left, 0.25)
            tip = f"{span.kind} {span.note}: {text.duration(span.end - span.start)}"
            parts.append(
                f'<rect class="{escape(span.kind)}" x="{left:.2f}%" width="{width:.2f}%" '
                f'y="{top + pitch / 6:.1f}" height="{pitch * 2 / 3:.1f}">'
                f"<title>{escape(tip.replace(' :', ':'))}</title></rect>"
            )
    ordered = sorted((span for spans in rows.values() for span in spans), key=lambda s: s.start)
    kinds = dict.fromkeys(span.kind for span in ordered)
    return (
        f'<figure class="timeline"><svg role="img" aria-label="Timeline" '
        f'height="{len(rows) * pitch}">{"".join(parts)}</svg>'
        f"{_legend((kind, kind) for kind in kinds)}</figure>"
    )


def plot(title: str, unit: str, lines: Mapping[str, Series], length: float) -> str:
    """UNIT is "cores", "B" or "B/s". Nothing is drawn for lines that are all zero."""
    highest = max((value for line in lines.values() for _, value in line), default=0)
    if highest <= 0:
        return ""
    show: Callable[[float], str] = "{:.3g}".format
    step = round_step(highest / 4)
    if unit != "cores":
        step, show = _byte_step(highest / 4), lambda value: text.size(value) + unit[1:]
    top = step * math.ceil(highest / step)
    parts = [_time_axis(length, 5)]
    for count in range(round(top / step) + 1):
        y = f"{100 - 100 * count * step / top:.2f}%"
        parts.append(f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>')
        parts.append(f'<text class="y" x="-8" y="{y}" dy="4">{show(count * step)}</text>')
    parts.append('<svg viewBox="0 0 1000 1000" preserveAspectRatio="none">')
    for index, (name, line) in enumerate(lines.items()):
        places = [f"{1000 * x / length:.1f},{1000 - 1000 * y / top:.0f}" for x, y in line]
        tip = f"{name}: at most {show(max((value for _, value in line), default=0))}"
        parts.append(
            f'<polyline class="c{index % _COLOURS}" points="{" ".join(places[:1] + places)}">'
            f"<title>{escape(tip)}</title></polyline>"
        )
    legend = _legend((f"c{index}", name) for index, name in enumerate(lines))
    if len(lines) > _COLOURS:
        legend = f'<p class="note">{len(lines)} lines. Point at one to see its name.</p>'
    return (
        f'<figure><figcaption>{escape(title)}</figcaption><svg role="img" height="150" '
        f'aria-label="{escape(title)}">{"".join(parts)}</svg></svg>{legend}</figure>'
    )

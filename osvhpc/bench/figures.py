"""What a benchmark found, as a table and as JSON."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from osvhpc.telemetry import text


class Figure(NamedTuple):
    measure: str
    unit: str
    subject: str
    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def by_measure(figures: Sequence[Figure]) -> dict[str, list[Figure]]:
    groups: dict[str, list[Figure]] = {}
    for figure in figures:
        groups.setdefault(figure.measure, []).append(figure)
    return groups


def ratio(figure: Figure, group: Sequence[Figure]) -> float | None:
    """To the measure's first subject."""
    return figure.median / group[0].median if group[0].median else None


def table(figures: Sequence[Figure]) -> str:
    rows = [["MEASURE", "SUBJECT", "MEDIAN", "LEAST", "MOST", "RUNS", "RATIO"]]
    for measure, group in by_measure(figures).items():
        for figure in group:
            spread = map(number, (figure.median, min(figure.samples), max(figure.samples)))
            title = f"{measure} ({figure.unit})" if figure is group[0] else ""
            times = ratio(figure, group)
            relative = "" if figure is group[0] or times is None else number(times)
            rows.append([title, figure.subject, *spread, str(len(figure.samples)), relative])
    return text.table(rows)


def records(figures: Sequence[Figure]) -> list[dict[str, Any]]:
    return [
        figure._asdict() | {"median": figure.median, "ratio": ratio(figure, group)}
        for group in by_measure(figures).values()
        for figure in group
    ]

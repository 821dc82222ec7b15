"""A benchmark's figures as an SVG chart: a bar for each median, and a line for its spread."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from osvhpc.bench.figures import Figure, by_measure, number

_WIDTH, _LEFT, _BARS, _ROW = 760, 190, 440, 20
_COLOURS = ("#6b7280", "#0f766e", "#b45309", "#4338ca", "#9d174d")


def _label(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def svg(figures: Sequence[Figure], title: str) -> str:
    parts, y = [_label(12, 24, title, 'font-size="15"')], 36
    for measure, group in by_measure(figures).items():
        y += _ROW + 8
        parts.append(_label(12, y - 6, f"{measure} ({group[0].unit})", 'font-weight="bold"'))
        scale = _BARS / (max(max(figure.samples) for figure in group) or 1)
        for index, figure in enumerate(group):
            least, most = (_LEFT + pick(figure.samples) * scale for pick in (min, max))
            bar = f'x="{_LEFT}" y="{y + 2}" width="{figure.median * scale:.1f}" height="{_ROW - 5}"'
            parts += [
                _label(_LEFT - 8, y + 14, figure.subject, 'text-anchor="end"'),
                f'<rect {bar} fill="{_COLOURS[index % len(_COLOURS)]}"/>',
                f'<path d="M{least:.1f} {y + 9.5}H{most:.1f}" stroke="#111" stroke-width="1.5"/>',
                _label(most + 6, y + 14, number(figure.median)),
            ]
            y += _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 12}" '
        'font-family="sans-serif" font-size="12">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )

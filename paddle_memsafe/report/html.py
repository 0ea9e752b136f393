"""A page as one HTML file with inline SVG: no script, and nothing to fetch."""

from __future__ import annotations

import math
from typing import Any

import jinja2
import numpy as np

from ..log import printable
from ..sizes import format_bytes
from .page import Chart, Page

__all__ = ["render"]

# The edges of a chart's plotting area, in SVG units.
_LEFT = 76
_RIGHT = 944
_TOP = 28
_BOTTOM = 250
_MAX_ROWS = 200
_MAX_PHASES = 400


def render(page: Page) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("paddle_memsafe.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.filters["bytes"] = format_bytes
    groups = page.groups()
    numbers = {(group[0].code, group[0].severity): index for index, group in enumerate(groups, 1)}
    charts = [_lay_out(chart, numbers) for chart in page.charts if chart.lines]
    box = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM}
    template = environment.get_template("page.html")
    return template.render(page=page, groups=groups, charts=charts, box=box, most_rows=_MAX_ROWS)


def _lay_out(chart: Chart, numbers: dict[tuple[str, str], int]) -> dict[str, Any]:
    width = max([1e-3, *(rows[:, 0].max() for rows in chart.lines.values()), *(x for x, _ in chart.marks)])
    highest = max(1.0, *(rows[:, 1].max() for rows in chart.lines.values()))
    # A limit far above the data would flatten it, so that one is named but not drawn.
    limit = chart.limit[1] if chart.limit and chart.limit[1] < 6 * highest else None
    height = 1.08 * max(highest, limit or 0)

    def x_of(value: Any) -> Any:
        return np.round(_LEFT + value / width * (_RIGHT - _LEFT), 1)

    def y_of(value: Any) -> Any:
        return np.round(_BOTTOM - value / height * (_BOTTOM - _TOP), 1)

    lines = []
    for label, rows in chart.lines.items():
        x, y = _thinned(x_of(rows[:, 0]), y_of(rows[:, 1]))
        points = " ".join(f"{a:g},{b:g}" for a, b in zip(x, y))
        lines.append(
            {"label": label, "points": points if len(x) > 1 else f"{points} {points}", "peak": rows[:, 1].max()}
        )
    names = list(dict.fromkeys(name for _, name in chart.phases))
    starts = [x_of(start) for start, _ in chart.phases] + [_RIGHT]
    phases = [(a, max(0.5, b - a), names.index(name)) for a, b, (_, name) in zip(starts, starts[1:], chart.phases)]
    y_step, x_step = 2.0 ** math.ceil(math.log2(height / 5)), _round_step(width / 8)
    return {
        "chart": chart,
        "lines": lines,
        "limit_y": y_of(limit) if limit else None,
        "phase_names": names,
        "phases": phases[:: 1 + len(phases) // _MAX_PHASES * 2],  # an odd stride keeps alternating phases
        "y_ticks": [(y_of(value), format_bytes(value)) for value in np.arange(0, height, y_step)],
        "x_ticks": [(x_of(value), f"{value:,.10g}") for value in np.arange(0, width * 1.001, x_step)],
        "marks": [(x_of(x), numbers[f.code, f.severity], f) for x, f in chart.marks],
    }


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At most the lowest and highest point in each pixel column, so that no spike is lost."""
    if len(x) <= 2 * (_RIGHT - _LEFT):
        return x, y
    starts = np.flatnonzero(np.diff(x.astype(int), prepend=-1))
    extremes = np.column_stack([np.maximum.reduceat(y, starts), np.minimum.reduceat(y, starts)])
    return np.repeat(x[starts], 2), extremes.ravel()


def _round_step(rough: float) -> float:
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)

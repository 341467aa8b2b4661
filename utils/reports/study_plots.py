"""A study's plots, as PNG files in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import blended_transform_factory

from utils.reports.figures import INK, MUTED, add_legend, figure_bytes, new_figure, plain_text, shortened
from utils.study.analysis import Findings
from utils.study.points import POINTS, difference_with_interval
from utils.study.scores import VERDICT_TITLE
from utils.study.statistics import Outcome, Paired

OUTCOME_COLOURS = {
    Outcome.BASELINE: INK,
    Outcome.BETTER: "#0b6bb5",  # blue and orange, which colour-blind readers also tell apart
    Outcome.WORSE: "#c2490c",
    Outcome.INDISTINGUISHABLE: "#566070",
    Outcome.DIVERGED: "#a3198b",
    Outcome.NO_VERDICT: "#566070",
}
_ARM_COLOURS = (INK, "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7c3aed")
_ARM_DASHES = ("-", "--", ":", "-.")  # once the colours run out
_STRIPE = "#f6f7f9"
_DPI = 200  # sharp on dense screens and on slides


def interval_plot(findings: Findings, *, narrow: bool = False) -> bytes:
    """Each arm's difference from the baseline: its interval, its mean, and the seeds behind it.

    Names and figures stand on either side; when `narrow`, as for a phone, names stand above and figures are left out.
    """
    baseline, *arms = findings.arms
    scores = findings.primary
    names = [shortened(arm.label, 26) for arm in arms]
    width, row_inches = (4.2, 0.6) if narrow else (9, 0.5)
    left, right = (0.15, 0.15) if narrow else (0.5 + 0.09 * max(map(len, names)), 2.1)
    bottom, top = 0.62, 0.72
    figure, (axes,) = new_figure((width, bottom + top + row_inches * len(arms)), margins=(left, bottom, right, top))
    axes.set(xlim=_interval_limits(findings), ylim=(len(arms) + 0.5, 0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5 if narrow else 8, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: _signed(f"{value:+g}") if value else "0")
    axes.axvline(0, color=INK, linewidth=1)
    axes.set_xlabel(f"Points of {VERDICT_TITLE}", color=INK, fontsize=9.5)

    # Names, figures and stripes are placed in inches from the figure's left edge, and in rows.
    inches_and_rows = blended_transform_factory(figure.dpi_scale_trans, axes.transData)
    place: dict[str, Any] = {"transform": inches_and_rows, "va": "center"}
    stripe: dict[str, Any] = {"transform": inches_and_rows, "color": _STRIPE, "zorder": 0, "clip_on": False}
    for row, (arm, name) in enumerate(zip(arms, names, strict=True), start=1):
        colour, line, text = OUTCOME_COLOURS[arm.outcome], row + 0.2 * narrow, row - 0.2 * narrow
        if row % 2:
            axes.add_artist(Rectangle((0.1, row - 0.5), width - 0.2, 1, **stripe))
        interval = np.array([scores.low[row], scores.high[row]]) * POINTS
        axes.plot(interval, [line, line], color=colour, linewidth=7, alpha=0.3, solid_capstyle="butt")
        _mark(axes, scores.differences[row] * POINTS, line, marker="|", color=colour, markersize=15, mew=1.2)
        _mark(axes, scores.difference[[row]] * POINTS, line, marker="o", color=colour, markersize=7, mec="white")
        plain_text([axes.text(0.2, text, name, color=INK, fontsize=9.5 if narrow else 11, **place)])
        verdict = arm.outcome if narrow else f"{arm.outcome}\n{_signed(difference_with_interval(scores, row))}"
        axes.text(width - 0.2, text, verdict, color=colour, fontsize=9, ha="right", linespacing=1.35, **place)

    height = figure.get_figheight()
    key = f"Mean (dot), joint 95% interval, {findings.seeds} seeds (ticks)" if findings.seeds > 1 else "One seed"
    title = f"Difference from {shortened(baseline.label, 20 if narrow else 60)}"
    heading: dict[str, Any] = {"transform": figure.dpi_scale_trans, "va": "baseline"}
    plain_text([figure.text(0.2, height - 0.32, title, color=INK, fontsize=12, weight="bold", **heading)])
    figure.text(0.2, height - 0.55, key, color=MUTED, fontsize=9, **heading)
    return _png(figure)


def curve_plots(findings: Findings, x: Sequence[float], x_title: str, scores: Paired, title: str) -> list[bytes]:
    """Two plots: the scores, and their paired differences. Bands reach one standard deviation over seeds each way."""
    difference_title = f"Difference from {shortened(findings.arms[0].label)}"
    return [
        _band_plot(findings, np.array(x), scores.mean, scores.spread, x_title, title),
        _band_plot(findings, np.array(x), scores.difference, scores.difference_spread, x_title, difference_title),
    ]


def _band_plot(
    findings: Findings, x: np.ndarray, means: np.ndarray, spreads: np.ndarray, x_title: str, title: str
) -> bytes:
    labels = [shortened(arm.label) for arm in findings.arms]
    columns = 3 if max(map(len, labels)) <= 14 else 2
    bottom = 0.62 + 0.19 * np.ceil(len(labels) / columns)
    figure, (axes,) = new_figure((4.7, 2.9 + bottom), margins=(0.55, bottom, 0.12, 0.35))
    means, spreads = means * POINTS, np.nan_to_num(spreads) * POINTS
    lines = []
    for arm, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        turn, place = divmod(arm, len(_ARM_COLOURS))
        colour, dashes = _ARM_COLOURS[place], _ARM_DASHES[turn % len(_ARM_DASHES)]
        if not findings.arms[arm].diverged_seeds:  # its zeros would make a band that covers the plot
            axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.13, linewidth=0)
        lines += axes.plot(x, mean, color=colour, linestyle=dashes, linewidth=1.5, marker="." if len(x) <= 10 else "")
    if len(x):
        shown = findings.scale_setters
        axes.set_ylim(_padded(np.array([means - spreads, means + spreads])[:, [0, *shown]]))
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=x.dtype.kind == "i", min_n_ticks=1))
    axes.set_xlabel(x_title, color=INK, fontsize=9.5)
    plain_text([axes.set_title(f"{title}, in points", loc="left", color=INK, fontsize=10, weight="bold")])
    add_legend(figure, lines, labels, loc="lower center", ncols=columns, columnspacing=1.2, borderaxespad=0.1)
    return _png(figure)


def _interval_limits(findings: Findings) -> tuple[float, float]:
    scores = findings.primary
    extent = np.column_stack([scores.low, scores.high, scores.differences])[findings.scale_setters]
    return _padded(np.append(extent, 0) * POINTS)


def _padded(values: np.ndarray) -> tuple[float, float]:
    low, high = np.nanmin(values), np.nanmax(values)
    room = 0.06 * (high - low) or 1
    return low - room, high + room


def _signed(figures: str) -> str:
    return figures.replace("-", "−")


def _mark(axes: Axes, values: np.ndarray, row: float, **style: Any) -> None:
    """Values beyond the axis become an arrowhead at its edge."""
    left, right = axes.get_xlim()
    axes.plot(values, np.full(len(values), row), linestyle="", **style)
    for edge, arrow, beyond in (left, "<", values < left), (right, ">", values > right):
        if beyond.any():
            axes.plot(edge, row, marker=arrow, color=style["color"], clip_on=False)


def _png(figure: Figure) -> bytes:
    figure.set_dpi(_DPI)
    return figure_bytes(figure)

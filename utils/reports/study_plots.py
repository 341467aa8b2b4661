"""A study's figures."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import blended_transform_factory

from utils.reports.figures import INK, MUTED, add_legend, figure_bytes, new_figure, plain_text, shortened
from utils.study.analysis import Findings
from utils.study.decision import Outcome
from utils.study.points import POINTS, amount, with_interval
from utils.study.scores import IOU_THRESHOLDS, METRIC_TITLES, VERDICT_METRIC
from utils.study.statistics import Comparison, Estimate

OUTCOME_COLOURS = {
    Outcome.BASELINE: INK,
    Outcome.BETTER: "#0b6bb5",  # blue and orange, which colour-blind readers also tell apart
    Outcome.WORSE: "#c2490c",
    Outcome.SAME: "#0a7563",
    Outcome.UNDECIDED: "#566070",
    Outcome.DIVERGED: "#a3198b",
    Outcome.NO_VERDICT: "#566070",
}
_ARM_COLOURS = (INK, "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7c3aed")
_ARM_DASHES, _ARM_MARKERS = ("-", "--", ":", "-."), "os^D"  # once the colours run out
_STRIPE = "#f6f7f9"
_DPI = 200  # sharp on dense screens and on slides
_SCORE = METRIC_TITLES[VERDICT_METRIC]


def study_figures(findings: Findings) -> dict[str, Figure]:
    """By the stem of their files."""
    epochs, on_split = np.array(findings.epochs), f"mAP on {findings.context.split}"
    figures = {"intervals": interval_plot(findings), "latency": latency_plot(findings)}
    for stem, x, x_title, scores, title in (
        ("learning", epochs, "Epoch", findings.by_epoch, f"{_SCORE} on val"),
        ("iou", IOU_THRESHOLDS, "IoU threshold", findings.by_iou, on_split),
    ):
        figures[stem], figures[f"{stem}-difference"] = _curve_plots(findings, x, x_title, scores, title)
    return figures | ({"effects": effect_plot(findings)} if findings.effects else {})


def png_bytes(figure: Figure) -> bytes:
    figure.set_dpi(_DPI)
    return figure_bytes(figure)


def pdf_bytes(figure: Figure) -> bytes:
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def interval_plot(findings: Findings, *, narrow: bool = False) -> Figure:
    """Each arm's difference from the baseline, and the runs behind it."""
    scores, arms = findings.primary, findings.arms
    paired = findings.decision.sampling.paired
    runs = scores.values - (scores.values[0] if paired else scores.mean[0])
    rows = {index: (arm.label, arm.outcome) for index, arm in enumerate(arms) if index}
    title = f"Difference from {shortened(arms[0].label, 20 if narrow else 60)}"
    return _forest_plot(findings, title, rows, scores.estimate, runs, findings.scale_setters, narrow)


def effect_plot(findings: Findings, *, narrow: bool = False) -> Figure:
    rows = dict(enumerate(findings.effects))
    no_runs = np.empty((len(rows), 0))
    return _forest_plot(findings, "Each change's own effect", rows, findings.decision.effects, no_runs, [*rows], narrow)


def latency_plot(findings: Findings) -> Figure:
    """Accuracy against latency. Arms with one network have one latency, and so stand above each other."""
    figure, axes, columns = _legend_figure(findings, width=6.4, height=3.4)
    scores, handles = findings.primary, []
    times = np.array([arm.latency for arm in findings.arms]) * 1000
    means, spreads = scores.mean * POINTS, np.nan_to_num(scores.spread) * POINTS
    for arm in range(len(findings.arms)):
        colour, _, marker = _style(arm)
        if not findings.arms[arm].diverged_runs:
            reach = means[arm] + np.array([-1, 1]) * spreads[arm]
            axes.plot(times[[arm, arm]], reach, color=colour, alpha=0.35, linewidth=1.5)
        size = 7 if arm else 10  # the baseline shows behind an equal arm
        handles += axes.plot(times[arm], means[arm], marker, color=colour, markersize=size, mec="white", zorder=3)
    if (choice := findings.decision.choice) is not None:
        axes.plot(times[choice], means[choice], "o", markersize=15, mfc="none", mec=INK, zorder=4)
    shown = [0, *findings.scale_setters]
    axes.set_ylim(_padded(np.array([means - spreads, means + spreads])[:, shown]))
    room = max(0.12 * np.ptp(times), 0.1 * times.mean())  # so that a change of one percent looks small
    axes.set_xlim(max(times.min() - room, 0), times.max() + room)
    axes.set_xlabel(f"Milliseconds for one image on {findings.context.latency_device}", color=INK, fontsize=9.5)
    _finish(findings, axes, f"{_SCORE} against latency, in points", handles, columns)
    return figure


def _forest_plot(
    findings: Findings,
    title: str,
    rows: dict[int, tuple[str, Outcome]],
    estimate: Estimate,
    runs: np.ndarray,
    scale_setters: Sequence[int],
    narrow: bool,
) -> Figure:
    """`rows` has a name and a verdict for each index of `estimate` and of the (sums, runs) `runs` that is drawn.

    Names and figures stand on either side; when `narrow`, as for a phone, names stand above and figures are left out.
    """
    names = {index: shortened(name, 30) for index, (name, _) in rows.items()}
    width, row_inches = (4.2, 0.6) if narrow else (9, 0.5 if len(rows) < 8 else 0.38)
    left, right = (0.15, 0.15) if narrow else (0.5 + 0.085 * max(map(len, names.values())), 2.1)
    bottom, top = 0.62, 0.72
    figure, (axes,) = new_figure((width, bottom + top + row_inches * len(rows)), margins=(left, bottom, right, top))
    margin = findings.rules.margin * POINTS
    extent = np.column_stack([estimate.low, estimate.high, estimate.value, runs])[list(scale_setters)] * POINTS
    axes.set(xlim=_padded(np.append(extent, [-margin, margin])), ylim=(len(rows) + 0.5, 0.5), yticks=[])
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5 if narrow else 8, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: _signed(f"{value:+g}") if abs(value) > 1e-9 else "0")
    axes.axvline(0, color=INK, linewidth=1)
    for edge in -margin, margin:
        axes.axvline(edge, color=MUTED, linewidth=0.9, linestyle=(0, (3, 3)))
    axes.set_xlabel(f"Points of {_SCORE}", color=INK, fontsize=9.5)

    # Names, figures and stripes are placed in inches from the figure's left edge, and in rows.
    inches_and_rows = blended_transform_factory(figure.dpi_scale_trans, axes.transData)
    place: dict[str, Any] = {"transform": inches_and_rows, "va": "center"}
    stripe: dict[str, Any] = {"transform": inches_and_rows, "color": _STRIPE, "zorder": 0, "clip_on": False}
    for row, (index, (_, outcome)) in enumerate(rows.items(), start=1):
        colour, line, text = OUTCOME_COLOURS[outcome], row + 0.2 * narrow, row - 0.2 * narrow
        if row % 2:
            axes.add_artist(Rectangle((0.1, row - 0.5), width - 0.2, 1, **stripe))
        interval = np.array([estimate.low[index], estimate.high[index]]) * POINTS
        axes.plot(interval, [line, line], color=colour, linewidth=7, alpha=0.35, solid_capstyle="butt")
        _mark(axes, runs[index] * POINTS, line, marker="|", color=colour, markersize=14, mew=0.9, alpha=0.6)
        _mark(axes, estimate.value[[index]] * POINTS, line, marker="o", color=colour, markersize=7, mec="white")
        plain_text([axes.text(0.2, text, names[index], color=INK, fontsize=9.5 if narrow else 10.5, **place)])
        verdict = outcome if narrow else f"{outcome}\n{_signed(with_interval(estimate, index))}"
        axes.text(width - 0.2, text, verdict, color=colour, fontsize=9, ha="right", linespacing=1.25, **place)

    key = ["Mean (dot)", "95% interval", *(["runs (ticks)"] if runs.size else [])]
    key.append("margin (dashes)" if narrow else f"the margin of {amount(findings.rules.margin)} (dashes)")
    height, heading = figure.get_figheight(), {"transform": figure.dpi_scale_trans, "va": "baseline"}
    plain_text([figure.text(0.2, height - 0.32, title, heading, color=INK, fontsize=12, weight="bold")])
    figure.text(0.2, height - 0.55, ", ".join(key), heading, color=MUTED, fontsize=8.5 if narrow else 9)
    return figure


def _curve_plots(findings: Findings, x: np.ndarray, x_title: str, scores: Comparison, title: str) -> list[Figure]:
    """The scores, and their differences from the baseline. Bands reach one standard deviation each way."""
    difference_title = f"Difference from {shortened(findings.arms[0].label)}"
    return [
        _band_plot(findings, x, scores.mean, scores.spread, x_title, title),
        _band_plot(findings, x, scores.difference, scores.estimate.spread, x_title, difference_title),
    ]


def _band_plot(
    findings: Findings, x: np.ndarray, means: np.ndarray, spreads: np.ndarray, x_title: str, title: str
) -> Figure:
    figure, axes, columns = _legend_figure(findings, width=4.7, height=2.55)
    has_bands = len(means) <= len(_ARM_COLOURS)  # more would hide the lines
    means, spreads = means * POINTS, np.nan_to_num(spreads) * POINTS * has_bands
    lines = []
    for arm, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        (colour, dashes, _), known = _style(arm), np.isfinite(mean)
        if has_bands and not findings.arms[arm].diverged_runs:  # its zeros would make a band that covers the plot
            axes.fill_between(x[known], (mean - spread)[known], (mean + spread)[known], color=colour, alpha=0.11, lw=0)
        marker = "." if len(x) <= 10 else ""
        lines += axes.plot(x[known], mean[known], color=colour, linestyle=dashes, linewidth=1.5, marker=marker)
    axes.set_ylim(_padded(np.array([means - spreads, means + spreads])[:, [0, *findings.scale_setters]]))
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=x.dtype.kind == "i", min_n_ticks=1))
    axes.set_xlabel(x_title, color=INK, fontsize=9.5)
    _finish(findings, axes, f"{title}, in points", lines, columns)
    return figure


def _legend_figure(findings: Findings, width: float, height: float) -> tuple[Figure, Axes, int]:
    """With room below the axes for a legend of the arms, and the number of its columns."""
    longest = max(len(shortened(arm.label, 28)) for arm in findings.arms)
    columns = max(int(width / (0.6 + 0.062 * longest)), 2)
    bottom = 0.62 + 0.19 * np.ceil(len(findings.arms) / columns)
    figure, (axes,) = new_figure((width, height + 0.35 + bottom), margins=(0.55, bottom, 0.12, 0.35))
    return figure, axes, columns


def _finish(findings: Findings, axes: Axes, title: str, handles: Sequence[Any], columns: int) -> None:
    plain_text([axes.set_title(title, loc="left", color=INK, fontsize=10, weight="bold")])
    labels = [shortened(arm.label, 28) for arm in findings.arms]
    layout = {"loc": "lower center", "ncols": columns, "columnspacing": 1.0, "borderaxespad": 0.1, "fontsize": 8.5}
    add_legend(axes.figure, handles, labels, **layout)  # type: ignore[arg-type]


def _style(arm: int) -> tuple[str, str, str]:
    """Colour, dashes and marker."""
    turn, place = divmod(arm, len(_ARM_COLOURS))
    return _ARM_COLOURS[place], _ARM_DASHES[turn % len(_ARM_DASHES)], _ARM_MARKERS[turn % len(_ARM_MARKERS)]


def _padded(values: np.ndarray) -> tuple[float, float]:
    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if known.size else (0, 0)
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

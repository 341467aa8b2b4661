"""The plots of a validation: its curves, its confusion matrix, and accuracy against time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from utils.reports.figures import (
    GRID,
    INK,
    MUTED,
    add_legend,
    class_colours,
    class_label,
    new_figure,
    plain_text,
    rectangles,
    save_figure,
    shortened,
)
from utils.reports.tables import text_width

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from utils.evaluation.curves import Curves

MOST_IN_LEGEND = 20  # more classes are drawn as one gray bundle
MOST_NAMED = 120  # a larger confusion matrix has class numbers on its axes
MOST_WITH_COUNTS = 20
MOST_POINTS = 10_000  # of all classes' lines together, since drawing time goes by points


def plot_curves(curves: Curves, folder: Path) -> None:
    """Write P_curve.png, R_curve.png, F1_curve.png and PR_curve.png. They share one figure, which is built once."""
    from matplotlib.collections import LineCollection
    from matplotlib.lines import Line2D

    named = len(curves.names) <= MOST_IN_LEGEND
    names = list(map(class_label, curves.names, curves.classes)) if named else [f"each of {len(curves.names)} classes"]
    colours = class_colours(curves.classes).tolist() if named else [(0.42, 0.45, 0.5, 0.4)]
    width = 1.4 if named else 0.6

    figure, (axes,) = new_figure((8.4, 5.2), margins=(0.65, 0.55, 2.5, 0.5))
    axes.set(xlim=(0, 1), ylim=(0, 1.01))
    each_class = LineCollection([], colors=colours, linewidths=width)
    axes.add_collection(each_class, autolim=False)
    (mean_line,) = axes.plot([], [], color=INK, linewidth=2.6)
    (peak_mark,) = axes.plot([], [], "o", color=INK, markeredgecolor="white", markersize=8, clip_on=False)
    keys = [mean_line, *(Line2D([], [], color=colour, linewidth=width) for colour in colours)]
    legend = add_legend(figure, keys, ["all classes", *names], loc="upper left", bbox_to_anchor=(0.71, 0.92))
    title = axes.text(0, 1.03, "", transform=axes.transAxes, color=INK, fontsize=12)

    for stem, across, up, lines in (
        ("P", "Confidence", "Precision", curves.precision),
        ("R", "Confidence", "Recall", curves.recall),
        ("F1", "Confidence", "F1", curves.f1),
        ("PR", "Recall", "Precision", curves.precision_by_recall),
    ):
        x, mean = np.linspace(0, 1, lines.shape[1]), lines.mean(0)
        step = max(lines.size // MOST_POINTS, 1)
        each_class.set_segments([np.column_stack([x, line])[::step] for line in lines])
        mean_line.set_data(x, mean)
        if across == "Confidence":
            peak_mark.set_data([x[curves.peak]], [mean[curves.peak]])
            title.set_text(f"{up} {mean[curves.peak]:.3f} at confidence {x[curves.peak]:.3f}, where mean F1 peaks")
        else:
            peak_mark.set_visible(False)
            title.set_text(f"Precision by recall: mAP@0.5 is {mean.mean():.3f}")
            for text, line in zip(legend.get_texts(), [mean, *lines] if named else [mean], strict=False):
                text.set_text(f"{line.mean():.3f}  {shortened(text.get_text(), 20)}")
        _label_axes(axes, across, up)
        save_figure(figure, folder / f"{stem}_curve.png")


def plot_confusion(counts: np.ndarray, names: Sequence[str], path: Path, thresholds: str = "") -> None:
    """`counts` is (nc + 1, nc + 1), true class by predicted class, with background last. `thresholds` is a caption.

    As in YOLOv5, true classes are drawn as columns, and colours are shares of the column.
    """
    from matplotlib import colormaps
    from matplotlib.collections import PolyCollection

    size = len(counts)
    true, predicted = np.nonzero(counts)
    shares = counts[true, predicted] / counts.sum(1)[true]
    labels = [*map(class_label, names, range(size)), "background"] if size <= MOST_NAMED else []
    points = float(np.clip(560 / size, 6, 10)) if labels else 10
    side = float(np.clip(size * (0.105 if size > MOST_WITH_COUNTS + 1 else 0.4), 4.6, 12))  # inches
    edge = 0.55 + max(map(text_width, labels), default=4) * points / 72 * 0.62

    figure, (axes,) = new_figure((edge + side + 0.3, edge + side + 0.9), margins=(edge, edge, 0.3, 0.9))
    axes.set_axis_off()  # text alone costs a third of what ticks do
    cells, colours = rectangles(true + 0.5, predicted + 0.5, 1, 1), colormaps["Blues"](0.08 + 0.92 * shares)
    axes.add_collection(PolyCollection(cells, facecolors=colours, linewidths=0), autolim=False)
    axes.set(xlim=(0, size), ylim=(size, 0))
    rules = sorted({*range(0, size, 1 if size <= MOST_WITH_COUNTS + 1 else 10 ** len(str(size // 12))), size - 1, size})
    axes.hlines(rules, 0, size, GRID, linewidth=0.8, clip_on=False)
    axes.vlines(rules, 0, size, GRID, linewidth=0.8, clip_on=False)

    style: dict[str, Any] = {"color": INK, "fontsize": points, "ha": "right", "va": "center_baseline"}
    gap = 0.06 * size / side
    for index, label in enumerate(labels) if labels else [(index, str(index)) for index in rules[:-2]]:
        row = axes.text(-gap, index + 0.5, label, **style)
        column = axes.text(index + 0.5, size + gap, label, rotation=90, rotation_mode="anchor", **style)
        plain_text([row, column])
    if size <= MOST_WITH_COUNTS + 1:
        fitting = min(points, 72 * side / size / (0.65 * len(str(counts.max())) + 0.3))
        for x, y, share in zip(true, predicted, shares, strict=True):
            ink = "white" if share > 0.55 else INK
            axes.text(x + 0.5, y + 0.5, str(counts[x, y]), color=ink, fontsize=fitting, ha="center", va="center")

    inches = figure.dpi_scale_trans
    note = f"{thresholds}\nDarker cells hold more of their column."
    figure.text(edge, edge + side + 0.56, "Confusion matrix", color=INK, fontsize=12, transform=inches)
    figure.text(edge, edge + side + 0.14, note, color=MUTED, fontsize=9, transform=inches)
    figure.text(edge + side / 2, 0.15, "True", color=INK, ha="center", transform=inches)
    figure.text(0.15, edge + side / 2, "Predicted", color=INK, va="center", rotation=90, transform=inches)
    save_figure(figure, path)


def plot_size_study(lines: Mapping[str, Sequence[tuple[int, float, float]]], path: Path) -> None:
    """A line for each model, through its points of image size, milliseconds an image, and mAP."""
    figure, (axes,) = new_figure((8.4, 5.2))
    axes.margins(y=0.08)
    style: dict[str, Any] = {"fontsize": 8, "ha": "center", "bbox": {"color": "white", "pad": 0.5}}
    for points, colour in zip(lines.values(), class_colours(range(len(lines))), strict=True):
        _, times, maps = zip(*points, strict=True)
        axes.plot(times, maps, "o-", color=colour, markersize=4)
        axes.scatter(times, maps, 16, color=colour, zorder=4)  # a size may cover a line, but no point
        for size, time, accuracy in points:
            axes.annotate(str(size), (time, accuracy), (0, 8), textcoords="offset points", color=colour, **style)
    axes.set(xlabel="Inference, milliseconds an image", ylabel="mAP@0.5:0.95", xlim=(0, None))
    axes.set_title("Accuracy and time by image size", color=INK, loc="left")
    add_legend(axes, axes.get_lines(), [shortened(name, 60) for name in lines])
    save_figure(figure, path)


def _label_axes(axes: Axes, across: str, up: str) -> None:
    """At fixed places, so that drawing need not measure the tick labels first."""
    for axis, text, place in (axes.xaxis, across, (0.5, -0.07)), (axes.yaxis, up, (-0.07, 0.5)):
        axis.set_label_text(text, color=INK)
        axis.set_label_coords(*place)

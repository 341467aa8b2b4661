"""The plots of a training run: its results by epoch, and its labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from utils.reports.figures import (
    ACCENT,
    INK,
    class_colours,
    class_label,
    new_figure,
    plain_text,
    rectangles,
    save_figure,
)
from utils.reports.tables import text_width

RESULT_PANELS = (
    *("train/box_loss", "train/obj_loss", "train/cls_loss", "train/iou", "metrics/precision", "metrics/recall"),
    *("val/box_loss", "val/obj_loss", "val/cls_loss", "metrics/mAP_0.5", "metrics/mAP_0.75", "metrics/mAP_0.5:0.95"),
)
MOST_MARKED_EPOCHS = 50
MOST_NAMED_BARS = 30
MOST_OUTLINES = 500


def plot_results(rows: Sequence[Mapping[str, float]], note: str, png: Path) -> None:
    """One panel for each loss and metric. Epochs without validation have no point."""
    from matplotlib.ticker import MaxNLocator

    figure, panels = new_figure((16, 5.6), 2, len(RESULT_PANELS) // 2, margins=(0.75, 0.55, 0.2, 0.4), gaps=(0.4, 0.3))
    for axes, column in zip(panels, RESULT_PANELS, strict=True):
        points = np.array([(row["epoch"] + 1, row[column]) for row in rows if column in row], float).reshape(-1, 2)
        axes.plot(*points.T, color=ACCENT, marker="o" if len(points) <= MOST_MARKED_EPOCHS else "", markersize=3)
        axes.set_title(column, color=INK, fontsize=10, loc="left", y=1)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(axis="y", useOffset=False, style="plain")
        if not points[:, 1].any():  # or the axis would reach below zero
            axes.set_ylim(-0.02, 1)
    figure.supxlabel(f"Epoch. Note: {note}" if note else "Epoch", color=INK, fontsize=10)
    save_figure(figure, png)


def plot_labels(classes: np.ndarray, boxes: np.ndarray, names: Sequence[str], jpg: Path) -> None:
    """Counts by class, and the shapes, centres and sizes of the (n, 4) normalised xywh `boxes`."""
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import PowerNorm

    figure, (bars, shapes, centres, sizes) = new_figure(
        (10, 10), 2, 2, margins=(0.85, 0.6, 0.25, 0.45), gaps=(0.25, 0.45)
    )
    colours = class_colours(range(len(names)))
    counts = np.bincount(classes.astype(int), minlength=len(names))

    bars.set_title(f"{len(classes):,} labels by class", color=INK, loc="left", y=1)
    bars.add_collection(PolyCollection(rectangles(np.arange(len(names)), counts / 2, 0.8, counts), facecolors=colours))
    bars.set(xlim=(-0.6, len(names) - 0.4), ylim=(0, max(counts.max(), 1) * 1.05))
    bars.xaxis.grid(False)
    bars.locator_params(integer=True)
    if len(names) <= MOST_NAMED_BARS:
        labels = [class_label(name, index, 14) for index, name in enumerate(names)]
        crowded = len(labels) * max(map(text_width, labels)) > 48  # letters that fit the panel's width
        bars.set_xticks(range(len(names)), labels, rotation=90 if crowded else 0, fontsize=8, parse_math=False)
        plain_text(bars.get_xticklabels())
    else:
        bars.set_xlabel("Class")

    shown = np.linspace(0, len(boxes) - 1, min(len(boxes), MOST_OUTLINES)).astype(int)
    outlines, edges = rectangles(0.5, 0.5, *boxes[shown, 2:].T), colours[classes[shown].astype(int)]
    shapes.add_collection(PolyCollection(outlines, facecolors="none", edgecolors=edges, linewidths=0.5))
    shapes.set_title(f"The shapes of {len(shown)} boxes", color=INK, loc="left", y=1)
    shapes.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[])
    shapes.spines[:].set_visible(False)

    for axes, title, (across, up), pairs in (
        (centres, "Centres", ("x", "y"), boxes[:, :2]),
        (sizes, "Sizes", ("Width", "Height"), boxes[:, 2:]),
    ):
        density, *bins = np.histogram2d(pairs[:, 0], pairs[:, 1], bins=50, range=[(0, 1), (0, 1)])
        scale = PowerNorm(0.5, 0, max(density.max(), 1))  # so that single boxes show beside a dense spot
        axes.pcolormesh(*bins, np.ma.masked_equal(density.T, 0), cmap="Blues", norm=scale)
        axes.set_title(f"{title}, as shares of the image", color=INK, loc="left", y=1)
        axes.set(xlabel=across, ylabel=up)
    centres.invert_yaxis()  # as in an image
    save_figure(figure, jpg)

"""The four pictures of the regression simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from utils.boxes import xywh2xyxy
from utils.reports.figures import INK, add_legend, new_figure, save_figure, shortened

_COLOURS = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])  # the ten strong ones first
_ERROR_LABEL = "Mean L1 distance to the target"
_SMALLEST_ERROR = 1e-3  # where the colour scale ends: the size of the last steps
_PATH_ITERATIONS = (0, 25, 50, 100, 200)


@dataclass(frozen=True)
class Descent:
    """What one loss did to all cases."""

    name: str
    errors: np.ndarray  # (iterations + 1,) mean L1 distance to the target, from the start on
    final_errors: np.ndarray  # (points,) the mean at the end, for the cases of each start point
    path: np.ndarray  # (iterations + 1, 4) xywh of one case
    target: np.ndarray  # (4,) of that case


@dataclass(frozen=True)
class AlphaCurve:
    alpha: float
    ious: np.ndarray
    losses: np.ndarray
    slopes: np.ndarray  # |dL / dIoU|


def plot_errors(descents: Sequence[Descent], path: Path) -> None:
    """Error against iteration: a linear scale for the approach, and a logarithmic one for the end."""
    figure, panels = new_figure((10, 4.2), 1, 2)
    for axes, scale in zip(panels, ("linear", "log"), strict=True):
        for descent, colour in zip(descents, _COLOURS, strict=False):
            axes.plot(descent.errors, color=colour)
        axes.set(xlabel="Iteration", yscale=scale, xmargin=0)
    panels[0].set(ylabel=_ERROR_LABEL, ylim=(0, None))
    names = [shortened(descent.name, 40) for descent in descents]
    add_legend(figure, panels[0].get_lines(), names, loc="outside right upper")
    save_figure(figure, path)


def plot_starts(descents: Sequence[Descent], points: np.ndarray, path: Path) -> None:
    """The final error at each of the (points, 2) start positions, on one colour scale for all losses."""
    figure, panels = _panel_for_each(descents)
    scale = LogNorm(_SMALLEST_ERROR, 2 * descents[0].errors[0], clip=True)
    x, y = points.T
    dot_area = min(44_000 / len(points), 250)  # in square points, so that the dots about fill the disc
    for axes, descent in zip(panels, descents, strict=True):
        dots = axes.scatter(x, y, s=dot_area, c=descent.final_errors, norm=scale, cmap="viridis", linewidths=0)
    figure.supxlabel("Start position; the targets are at (10, 10)", fontsize=10)
    figure.colorbar(dots, ax=panels, label="Mean L1 distance at the end", shrink=0.9, extend="min")
    save_figure(figure, path)


def plot_paths(descents: Sequence[Descent], path: Path) -> None:
    """One box at a few iterations, the track of its centre, and its target."""
    figure, panels = _panel_for_each(descents)
    shades = colormaps["plasma_r"](np.linspace(0.1, 0.9, len(_PATH_ITERATIONS)))
    for axes, descent in zip(panels, descents, strict=True):
        handles = [_draw_box(axes, descent.target, facecolor="#d1d5db")]
        for iteration, shade in zip(_PATH_ITERATIONS, shades, strict=True):
            handles.append(_draw_box(axes, descent.path[iteration], fill=False, edgecolor=shade, linewidth=1.4))
        axes.plot(*descent.path[:, :2].T, color=INK, linewidth=0.8)
    labels = ["Target", *(f"Iteration {iteration}" for iteration in _PATH_ITERATIONS)]
    add_legend(figure, handles, labels, loc="outside right upper")
    save_figure(figure, path)


def plot_alphas(curves: Sequence[AlphaCurve], path: Path) -> None:
    figure, (losses, slopes) = new_figure((10, 4.2), 1, 2)
    for curve, colour in zip(curves, _COLOURS, strict=False):
        losses.plot(curve.ious, curve.losses, color=colour)
        slopes.plot(curve.ious, curve.slopes, color=colour)
    highest = max(2, *(curve.alpha for curve in curves))  # a root's slope has no bound near 0, and is cut off
    losses.set(xlabel="IoU", ylabel=r"Loss, $1 - \mathrm{IoU}^\alpha$", xlim=(0, 1), ylim=(0, 1.02))
    slopes.set(xlabel="IoU", ylabel="Gradient, |dL / dIoU|", xlim=(0, 1), ylim=(0, 1.02 * highest))
    add_legend(figure, losses.get_lines(), [f"alpha {curve.alpha:g}" for curve in curves], loc="outside right upper")
    save_figure(figure, path)


def _panel_for_each(descents: Sequence[Descent]) -> tuple[Figure, list[Axes]]:
    """Titled panels with the same, undistorted axes."""
    rows = math.ceil(len(descents) / 5)
    columns = math.ceil(len(descents) / rows)
    figure, panels = new_figure((2.6 * columns + 1.4, 2.9 * rows), rows, columns)
    for spare in panels[len(descents) :]:
        spare.remove()
    for axes, descent in zip(panels, descents, strict=False):
        axes.set_title(shortened(descent.name, 30), fontsize=10)
        axes.set_aspect("equal")
        axes.grid(False)
        axes.sharex(panels[0])
        axes.sharey(panels[0])
    return figure, panels[: len(descents)]


def _draw_box(axes: Axes, box: np.ndarray, **style: Any) -> Rectangle:
    left, top = xywh2xyxy(box)[:2]
    rectangle = Rectangle((left, top), box[2], box[3], **style)
    axes.add_patch(rectangle)
    return rectangle

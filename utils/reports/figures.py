"""What all plots share. matplotlib is imported on first use, so a process that only orders plots never pays for it."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from utils.reports.drawing import class_colour
from utils.reports.fonts import can_show, font_file
from utils.reports.tables import text_width

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend
    from matplotlib.text import Text
    from numpy.typing import ArrayLike

INK, MUTED, GRID, ACCENT = "#1f2937", "#6b7280", "#e5e7eb", "#1d4ed8"
DPI = 120


def new_figure(
    size: tuple[float, float],
    rows: int = 1,
    columns: int = 1,
    *,
    margins: tuple[float, float, float, float] | None = None,
    gaps: tuple[float, float] = (0.25, 0.35),
) -> tuple[Figure, list[Axes]]:
    """A figure of (width, height) inches, and its axes, row by row, in the house style.

    `margins` are left, bottom, right and top in inches, and `gaps` the shares of a panel's width and height between
    panels. Without margins the layout fits the text, which takes about twice as long.
    """
    from matplotlib.figure import Figure

    figure = Figure(size, DPI, facecolor="white", layout=None if margins else "constrained")
    if margins:
        (width, height), (left, bottom, right, top) = size, margins
        figure.subplots_adjust(left / width, bottom / height, 1 - right / width, 1 - top / height, *gaps)
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(MUTED)
        axes.tick_params(length=0, labelcolor=INK, labelsize=9, gridOn=True, grid_color=GRID)
        axes.set_axisbelow(True)
    return figure, panels


def class_colours(classes: Iterable[int]) -> np.ndarray:
    """(n, 3) in [0, 1]: the colours of the classes' boxes, darkened to stand on white."""
    return np.array([class_colour(index) for index in classes]).reshape(-1, 3) * 0.8 / 255


def rectangles(x: ArrayLike, y: ArrayLike, width: ArrayLike, height: ArrayLike) -> list[np.ndarray]:
    """The (4, 2) corners of each, from centres and sizes. One PolyCollection of them costs far less than patches."""
    boxes = np.stack(np.broadcast_arrays(x, y, width, height), -1)[:, None]
    return list(boxes[..., :2] + boxes[..., 2:] * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2)


def plain_text(texts: Iterable[Text]) -> None:
    """Show users' words as typed: `$` starts no formula, and the font has their glyphs."""
    for text in texts:
        text.set(parse_math=False, usetex=False)
        if not text.get_text().isascii():
            text.get_fontproperties().set_file(font_file(text.get_text()))


def add_legend(parent: Axes | Figure, handles: Sequence[Artist], labels: Sequence[str], **settings: Any) -> Legend:
    """A legend of users' words. They are filled in afterwards, since matplotlib drops a label that starts with `_`."""
    legend = parent.legend(handles, ["-"] * len(labels), **{"frameon": False, "fontsize": 9} | settings)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    plain_text(legend.get_texts())
    return legend


def shortened(text: str, length: int = 24) -> str:
    """On one line and cut in the middle, so that it fits a fixed margin."""
    text = " ".join(text.split())
    if text_width(text) > length:
        length = max(length * len(text) // text_width(text), 3)  # wide letters count twice
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-((length - 1) // 2) :]}"


def class_label(name: str, index: int, length: int = 24) -> str:
    """A class's shortened name or, as on drawn boxes, its number where no font can show the name."""
    return shortened(name, length) if can_show(name) else f"#{index}"


def figure_bytes(figure: Figure, suffix: str = ".png") -> bytes:
    """The figure as a PNG or JPEG file, drawn once and lightly compressed."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    file = io.BytesIO()
    image = Image.frombytes("RGB", size, pixels, "raw", "RGBX")
    image.save(file, Image.registered_extensions()[suffix], compress_level=1, quality=92, subsampling=0)
    return file.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    path.write_bytes(figure_bytes(figure, path.suffix))

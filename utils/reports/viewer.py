"""Windows that show pictures. They are matplotlib's, because OpenCV's headless build has none."""

from typing import Any, Self

import numpy as np
from matplotlib import pyplot

from utils.errors import UserError


class Viewer:
    """Use it from the main thread only."""

    def __init__(self) -> None:
        self._windows: dict[str, Any] = {}  # an AxesImage for each key
        try:
            probe = pyplot.figure()
        except (ImportError, RuntimeError):  # the user's settings name a backend that cannot start
            has_windows = False
        else:
            has_windows = probe.canvas.required_interactive_framework is not None
            pyplot.close(probe)
        if not has_windows:
            raise UserError("There is no display to show pictures on. It needs a desktop, and Python with Tk or Qt")

    @property
    def closed(self) -> bool:
        """Whether the user has closed a window, with its button or with Q."""
        return not all(pyplot.fignum_exists(shown.figure.number) for shown in self._windows.values())

    def show(self, key: str, title: str, picture: np.ndarray, seconds: float = 0.001) -> None:
        """Put `picture` in the window for `key`, and let that respond for `seconds`."""
        if key not in self._windows:
            figure = pyplot.figure(figsize=(9, 9 * min(max(picture.shape[0] / picture.shape[1], 0.3), 1)))
            axes = figure.add_axes((0, 0, 1, 1))
            axes.set_axis_off()
            self._windows[key] = axes.imshow(picture)
            figure.show()
        shown = self._windows[key]
        shown.set_data(picture)
        shown.set_extent((0, picture.shape[1], picture.shape[0], 0))
        shown.figure.canvas.manager.set_window_title(title)
        shown.figure.canvas.draw_idle()
        shown.figure.canvas.start_event_loop(seconds)

    def wait(self) -> None:
        """Until the user closes a window."""
        while self._windows and not self.closed:
            next(iter(self._windows.values())).figure.canvas.start_event_loop(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for shown in self._windows.values():
            pyplot.close(shown.figure)

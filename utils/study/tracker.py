"""One progress bar for a whole study, and a line for each finished run, which a log without a terminal keeps."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

from tqdm import tqdm

from utils.console import progress, say
from utils.study.folder import StudyRun
from utils.study.points import points
from utils.study.scores import VERDICT_METRIC, VERDICT_SPLIT, VERDICT_TITLE, RunScores


class Tracker(AbstractContextManager["Tracker"]):
    """Counts epochs. Those of earlier invocations, and those that a diverged run skips, do not count as speed."""

    def __init__(self, pending: Sequence[StudyRun], total_runs: int, epochs: int) -> None:
        self._total_runs, self._epochs = total_runs, epochs
        self._epochs_left = dict.fromkeys(pending, epochs)
        self._trained, self._start = 0, time.monotonic()
        self._bar: tqdm[None] = progress(
            None,
            "Study",
            total=total_runs * epochs,
            initial=(total_runs - len(pending)) * epochs,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| {n}/{total} epochs{postfix}",
        )

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def on_epoch(self, run: StudyRun, finished_epochs: int) -> None:
        self._trained += 1
        self._epochs_left[run] = self._epochs - finished_epochs
        self._show()

    def on_finish(self, run: StudyRun, scores: RunScores) -> None:
        del self._epochs_left[run]
        self._show()
        if scores.divergence:
            result = "diverged, and scores 0"
        else:
            result = f"{points(scores.splits[VERDICT_SPLIT].metrics[VERDICT_METRIC])} {VERDICT_TITLE}"
        count = f"[{self._total_runs - len(self._epochs_left)}/{self._total_runs}]"
        say("; ".join(filter(None, [f"{count} {run.label}, seed {run.seed}: {result}", self._time_left()])))

    def _show(self) -> None:
        self._bar.n = self._total_runs * self._epochs - sum(self._epochs_left.values())
        self._bar.set_postfix_str(self._time_left())

    def _time_left(self) -> str:
        if not (self._trained and self._epochs_left):
            return ""
        seconds_an_epoch = (time.monotonic() - self._start) / self._trained
        return f"about {tqdm.format_interval(seconds_an_epoch * sum(self._epochs_left.values()))} left"

"""One progress bar for a whole study, and a line for each finished run, which a log without a terminal keeps."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from time import monotonic

from tqdm import tqdm

from utils.console import progress, say
from utils.study.folder import StudyRun
from utils.study.points import points
from utils.study.scores import METRIC_TITLES, VERDICT_METRIC
from utils.wording import counted, join_words


class Tracker(AbstractContextManager["Tracker"]):
    """Counts epochs, as the runs save them. Those of earlier calls, and those that a run skips, are no speed.

    With a `deadline`, the number of runs is open, and the bar shows the time.
    """

    def __init__(self, pending: Sequence[StudyRun], total_runs: int, split: str, deadline: float | None) -> None:
        self._total_runs, self._split, self._deadline = total_runs, split, deadline
        self._epochs_left = {run: run.arm.options.epochs - run.saved_epochs() for run in pending}
        self._trained, self._start = 0, monotonic()
        self._total = max(deadline - self._start if deadline else sum(self._epochs_left.values()), 1)
        self._bar: tqdm[None] = progress(
            None, "Study", total=self._total, bar_format="{desc}: {percentage:3.0f}%|{bar}|{postfix}"
        )

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def refresh(self, running: Iterable[StudyRun]) -> None:
        for run in running:
            left = run.arm.options.epochs - run.saved_epochs()
            self._trained += max(self._epochs_left[run] - left, 0)
            self._epochs_left[run] = min(self._epochs_left[run], left)
        done = monotonic() - self._start if self._deadline else self._total - sum(self._epochs_left.values())
        self._bar.n = min(done, self._total)
        self._bar.set_postfix_str(self._time_left())

    def on_finish(self, run: StudyRun) -> None:
        self.refresh([run])
        del self._epochs_left[run]
        scores, finished = run.read_scores(), self._total_runs - len(self._epochs_left)
        score = f"{points(scores.verdict_score(self._split))} {METRIC_TITLES[VERDICT_METRIC]} on {self._split}"
        count = finished if self._deadline else f"{finished}/{self._total_runs}"
        line = f"[{count}] {run}: {'diverged, and scores 0' if scores.divergence else score}"
        say("; ".join(filter(None, [line, self._time_left()])))

    def on_drop(self, labels: Sequence[str], seeds: int) -> None:
        if labels:
            say(f"Out after {counted(seeds, 'seed')}: {join_words(labels)}")

    def _time_left(self) -> str:
        if self._deadline:
            return f"at most {tqdm.format_interval(max(self._deadline - monotonic(), 0))} left"
        if not (self._trained and self._epochs_left):
            return ""
        seconds_an_epoch = (monotonic() - self._start) / self._trained
        return f"about {tqdm.format_interval(seconds_an_epoch * sum(self._epochs_left.values()))} left"

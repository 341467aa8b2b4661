"""Which runs a study still needs, and making them until it has all, has decided, or is out of time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from time import monotonic

import numpy as np

from utils.study.decision import Race
from utils.study.executor import Executor
from utils.study.folder import ArmFolder, StudyRun
from utils.study.scores import RunScores
from utils.study.tracker import Tracker


class Schedule:
    """Feeds the race with the rounds that are complete on disk."""

    def __init__(self, arms: Sequence[ArmFolder], race: Race, split: str) -> None:
        self.arms, self.race, self.split = arms, race, split
        self.scores: list[list[RunScores]] = [[] for _ in arms]  # of those rounds, by arm
        self.advance()

    def run(self, arm: int, index: int) -> StudyRun:
        folds = self.race.rules.folds
        return StudyRun(self.arms[arm], index, index % folds if folds else None)

    def advance(self, unless: Collection[StudyRun] = ()) -> None:
        """A round with a run that is still in `unless` waits, since its process has not reported yet."""
        while runs := {arm: self.run(arm, self.race.rounds) for arm in self._needed()}:
            if not all(run.is_finished and run not in unless for run in runs.values()):
                return
            for arm, run in runs.items():
                self.scores[arm].append(run.read_scores())
            latest = [self.scores[arm][-1] for arm in runs]
            self.race.add_round(
                np.array([run.verdict_score(self.split) for run in latest]),
                np.array([bool(run.divergence) for run in latest]),
            )

    def pending(self) -> Iterator[StudyRun]:
        """Round by round. Later rounds fill the free workers, although the race may not need them."""
        for index in range(self.race.rounds, self.race.most_rounds):
            runs = (self.run(arm, index) for arm in self._needed())
            yield from (run for run in runs if not run.is_finished)

    def _needed(self) -> list[int]:
        return np.flatnonzero(self.race.needed).tolist()


class _TimeIsUpError(Exception):
    pass


def make_runs(schedule: Schedule, executor: Executor, tracker: Tracker, deadline: float) -> None:
    """`deadline` is on the clock of `time.monotonic`. Runs that it interrupts are continued by the next call."""
    running: set[StudyRun] = set()

    def tick() -> None:
        tracker.refresh(running)
        if monotonic() >= deadline:
            raise _TimeIsUpError

    with suppress(_TimeIsUpError):
        while schedule.race.needed.any():
            tick()
            waiting = (run for run in schedule.pending() if run not in running)
            while executor.has_room() and (run := next(waiting, None)):
                executor.submit(run)
                running.add(run)
            for run in executor.wait(tick) if running else ():
                running.remove(run)
                if run.is_finished:
                    tracker.on_finish(run)
            needed = schedule.race.needed
            schedule.advance(unless=running)
            if schedule.race.needed.any():
                dropped = np.flatnonzero(needed & ~schedule.race.needed).tolist()
                tracker.on_drop([schedule.arms[arm].label for arm in dropped], schedule.race.rounds)
    schedule.advance()

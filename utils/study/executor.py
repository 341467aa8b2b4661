"""Where a study's runs are made. This process is the simplest place; processes.py and cluster.py have the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

from utils.study.folder import StudyRun
from utils.study.runner import Runner

TICK_SECONDS = 0.25


class Executor(Protocol):
    """Runs keep all their state in their folders. So any run can be stopped, and continued somewhere else."""

    def has_room(self) -> bool: ...

    def submit(self, run: StudyRun) -> None: ...

    def wait(self, tick: Callable[[], None]) -> list[StudyRun]:
        """The next runs that end. One that is not finished is to be submitted again. `tick` is called meanwhile."""
        ...

    def close(self) -> None:
        """Stop the runs that are under way."""
        ...


@dataclass
class ThisProcess:
    runner: Runner
    device: torch.device
    _run: StudyRun | None = None

    def has_room(self) -> bool:
        return self._run is None

    def submit(self, run: StudyRun) -> None:
        self._run = run

    def wait(self, tick: Callable[[], None]) -> list[StudyRun]:
        assert self._run is not None
        run, self._run = self._run, None
        self.runner.finish(run, self.device, tick)
        return [run]

    def close(self) -> None:
        self._run = None

"""What is told of each finished epoch: the user's callbacks, and the trackers. Whatever they do, the run goes on."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt

from utils.console import write
from utils.errors import UserError, require_extra
from utils.files import replacing
from utils.hyp import Hyp
from utils.options.train import TrainOptions
from utils.plugins import describe_fault
from utils.trackers import TRACKERS, Ending, Row, TrackedRun, TrackerClient
from utils.wording import counted
from utils.yaml_file import read_yaml, write_yaml

BOOKMARKS = "tracking.yaml"
TRACKING_FILES = BOOKMARKS, "events.out.tfevents.*"  # in a run folder


@dataclass(frozen=True)
class Epoch:
    """An epoch that is finished and saved."""

    folder: Path
    options: TrainOptions
    history: Sequence[Row]  # a row for each epoch so far, this one last
    is_best: bool
    is_last: bool

    @property
    def number(self) -> int:
        """Counted from 1, as it is printed."""
        return len(self.history)

    @property
    def results(self) -> Row:
        """By the columns of results.csv. Those of validation are absent where the epoch was not validated."""
        return self.history[-1]


Callback = Callable[[Epoch], object]

CALLBACKS: dict[str, Callback] = {}


def register_callback(callback: Callback, name: str | None = None) -> Callback:
    """Call `callback(epoch)` after each epoch of every run in this process. It replaces an earlier one of its name."""
    CALLBACKS[name or getattr(callback, "__name__", type(callback).__name__)] = callback
    return callback


def require_trackers(options: TrainOptions) -> list[str]:
    """The trackers that the options ask for. One that is not installed is refused."""
    names = [name for name in TRACKERS if getattr(options, name)]
    for name in names:
        require_extra(name, name)
    return names


@contextmanager
def tracking(
    folder: Path, options: TrainOptions, hyp: Hyp, history: Sequence[Row]
) -> Iterator[Callable[[bool, bool], None]]:
    """Yields the function to call with `is_best` and `is_last`, each time that `history` has grown."""
    settings = options.without_paths() | {f"hyp.{key}": value for key, value in hyp.as_dict().items()}
    settings |= {name: Path(getattr(options, name)).name for name in ("weights", "cfg", "data")}
    feeds = [_Feed(name, TrackedRun(folder, settings)) for name in require_trackers(options)]
    callbacks: dict[str, Callback] = {f"--{feed.name}": feed for feed in feeds} | CALLBACKS
    warned: set[str] = set()

    def after_epoch(is_best: bool, is_last: bool) -> None:
        for name, callback in callbacks.items():
            with _only_warning(f"The callback {name}", warned):
                callback(Epoch(folder, options, [dict(row) for row in history], is_best, is_last))

    ending: Ending = "failed"
    try:
        for feed in feeds:
            feed.catch_up(history)  # now, so that a wrong address or a missing login shows at once
        yield after_epoch
        ending = "finished"
    except KeyboardInterrupt:
        ending = "stopped"
        raise
    finally:
        for feed in feeds:
            feed.close(ending, len(history))


class _Bookmark(BaseModel):
    """What tracking.yaml holds for one tracker, so that a resumed run continues the same tracked run."""

    id: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    epochs: NonNegativeInt = 0  # that the tracker has


class _Feed:
    """The callback for one tracker. It sends every row that the tracker lacks, so a failure leaves no gap."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self.name, self.run, self.file = name, run, run.folder / BOOKMARKS
        self._tracker: TrackerClient | None = None
        self._sent = self._failures = self._next_try = 0
        self._warned: set[str] = set()

    def __call__(self, epoch: Epoch) -> None:
        if epoch.number >= self._next_try or epoch.is_last:
            self.catch_up(epoch.history)

    def catch_up(self, history: Sequence[Row]) -> None:
        # Each failure may cost a time-out, so the pause after it doubles. A success takes this back.
        self._next_try, self._failures = len(history) + 2**self._failures, self._failures + 1
        with _only_warning(f"--{self.name}", self._warned):
            if self._tracker is None:
                mark = _Bookmark.model_validate(self._bookmarks().get(self.name, {}))
                known = min(mark.epochs, len(history))
                self._tracker = TRACKERS[self.name](self.run, mark.id, known)
                self._sent = known if self._tracker.id == mark.id else 0
            try:
                for row in history[self._sent :]:
                    self._tracker.log({key: value for key, value in row.items() if key != "epoch"}, self._sent)
                    self._sent += 1
            finally:
                mark = _Bookmark(id=self._tracker.id, epochs=self._sent)
                with replacing(self.file) as partial:
                    write_yaml(partial, self._bookmarks() | {self.name: mark.model_dump(exclude_none=True)})
            self._next_try = self._failures = 0

    def close(self, ending: Ending, epochs: int) -> None:
        if self._tracker:
            with _only_warning(f"--{self.name}", self._warned):
                self._tracker.close(ending)
        if self._failures and (missing := epochs - self._sent) > 0:
            _warn(f"--{self.name} lacks {counted(missing, 'epoch')}. To send what it lacks, --resume this run")

    def _bookmarks(self) -> dict[str, Any]:
        return read_yaml(self.file) if self.file.exists() else {}


@contextmanager
def _only_warning(title: str, warned: set[str]) -> Iterator[None]:
    """Turn the first failure under this title into a warning, and drop later ones. Ctrl-C still stops the run."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if title not in warned:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            cause = describe_fault(error) or f"{kind}{' '.join(str(error).split()):.400}"
            _warn(f"{title} failed, and training goes on. {cause}")
        warned.add(title)


def _warn(message: str) -> None:
    write(f"Warning: {message}", sys.stderr)  # also in a study, whose runs are otherwise silent

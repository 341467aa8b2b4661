"""Starting or resuming a run."""

import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from utils.checkpoints.loading import load_checkpoint
from utils.console import say
from utils.datasets.scan import load_dataset
from utils.datasets.summary import describe_dataset
from utils.errors import OutOfMemory, UserError
from utils.files import new_run_folder
from utils.hyp import Hyp
from utils.options.train import TrainOptions
from utils.reports.painter import Painter
from utils.tracking import require_trackers, tracking
from utils.training.anchors import label_sizes
from utils.training.data import TrainingData
from utils.training.folder import RunFolder, optional_file
from utils.training.preparation import new_run, resumed_run
from utils.training.ranks import Ranks, join_ranks
from utils.training.resume import find_run
from utils.training.run import TrainingResult
from utils.training.setup import (
    resolve_hyp,
    settle_anchors,
    starting_model,
)
from utils.training.small_objects import report_object_sizes


def train(
    options: TrainOptions,
    data: TrainingData | None = None,
    on_epoch: Callable[[int], None] | None = None,
    hyp: Hyp | None = None,
    *,
    map_only: bool = False,
) -> TrainingResult:
    """`data` spares a series of runs the scanning and decoding. `on_epoch` is told how many epochs are finished.

    A resolved `hyp` replaces the one that the options name. A resumed run keeps its own. `map_only` leaves out the
    passes that only a reader needs: the score of the starting weights, and detect.py's precision and recall.
    """
    started = time.perf_counter()
    resumed = find_run(options) if options.resume else None
    options = resumed.options if resumed else options.with_absolute_paths()
    hyp = resumed.hyp if resumed else hyp or resolve_hyp(options)
    require_trackers(options)

    with ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(options.device))
        stack.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        painter = stack.enter_context(_optional_painter()) if ranks.is_first and not options.noplots else None
        data = data or TrainingData.load(
            options, resumed=resumed.folder.last if resumed and resumed.checkpoint else None
        )
        try:
            if resumed and resumed.checkpoint:
                run = resumed_run(options, hyp, data, ranks, resumed.checkpoint)
            else:
                run = new_run(options, hyp, data, ranks, scores_start=not map_only)
        except torch.OutOfMemoryError:
            raise OutOfMemory(
                "The GPU has no room for the model. Free its memory, or choose another --device"
            ) from None

        # Only now, when nothing more can be refused, does the run get a folder.
        folder = resumed.folder if resumed else ranks.broadcast(lambda: _new_folder(options))
        if ranks.is_first:
            stack.enter_context(folder.occupied())
            if not run.history.rows:
                folder.clear_results()
                if painter:
                    folder.draw_labels(painter, run.split, run.data.dataset.names)
            folder.save_settings(run.options, run.hyp)
            with optional_file():
                run.data.dataset.list_skipped(folder.path)
            after_epoch = stack.enter_context(tracking(folder.path, run.options, run.hyp, run.history.rows))
        say(f"Run folder: {folder.path}\n")
        with _explaining_failures(options, folder, ranks):
            for _ in run.epochs(folder, painter):
                if ranks.is_first:
                    after_epoch(run.history.latest_is_best, run.finished)
                if on_epoch:
                    on_epoch(len(run.history.rows))
            result = run.report(folder, painter, map_only=map_only)
        say(f"\nDone in {time.perf_counter() - started:.0f} s. Results are in {folder.path}")
    return result


def check(options: TrainOptions) -> None:
    """Decode every image, and describe the dataset and the anchors' fit to it."""
    hyp = resolve_hyp(options)
    dataset = load_dataset(
        options.data,
        ["train", "val"],
        optional=["test"],
        single_cls=options.single_cls,
        skip_bad=options.skip_bad,
        decode=True,
    )
    say(describe_dataset(dataset) + "\n")
    samples = TrainingData(dataset, options.cache, options.workers, options.tile).samples
    report_object_sizes(samples, options.imgsz)
    if len(sizes := label_sizes(samples, options.imgsz)):
        start = load_checkpoint(options.weights) if options.weights else None
        model, transfer = starting_model(options, hyp, dataset.names, start)
        say(settle_anchors(model, transfer, sizes, hyp.with_optimizer(options.optimizer), options.seed))


def _new_folder(options: TrainOptions) -> RunFolder:
    return RunFolder(new_run_folder(options.project, options.name, options.exist_ok))


@contextmanager
def _optional_painter() -> Iterator[Painter]:
    """A picture that cannot be written is only a warning."""
    with ExitStack() as stack:
        yield stack.enter_context(Painter())
        with optional_file():
            stack.close()


@contextmanager
def _explaining_failures(options: TrainOptions, folder: RunFolder, ranks: Ranks) -> Iterator[None]:
    compiler_errors: tuple[type[Exception], ...] = ()
    if options.compile:
        from torch._dynamo.exc import BackendCompilerFailed
        from torch._inductor.exc import InductorError, TritonMissing

        compiler_errors = BackendCompilerFailed, InductorError, TritonMissing
    try:
        yield
    except KeyboardInterrupt:
        path = f'"{folder.path}"' if sys.platform == "win32" else shlex.quote(str(folder.path))
        raise KeyboardInterrupt(f"To go on, train with: --resume {path}" if ranks.is_first else "") from None
    except torch.OutOfMemoryError:
        raise OutOfMemory("The GPU ran out of memory. Lower --batch-size, which --resume allows too") from None
    except compiler_errors as error:
        cause = next(filter(None, str(getattr(error, "inner_exception", error)).splitlines()), "")
        raise UserError(
            f"--compile failed: {cause}\n"
            "It needs a C++ compiler, and Triton on a GPU. Install them, or leave out --compile"
        ) from None

"""Starting or resuming a run."""

import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

from models.yolo import Model
from utils.checkpoints.loading import build_model
from utils.console import say
from utils.datasets.noise import with_label_noise
from utils.datasets.scan import load_dataset
from utils.datasets.split import Split
from utils.datasets.summary import describe_dataset
from utils.errors import UserError, require_extra
from utils.files import new_run_folder
from utils.hyp import Hyp
from utils.options.train import TrainOptions
from utils.reports.painter import Painter
from utils.training.anchors import adapt_anchors, label_sizes
from utils.training.data import TrainingData
from utils.training.folder import RunFolder
from utils.training.ranks import Ranks, join_ranks
from utils.training.resume import Resumption, find_run
from utils.training.run import Run, TrainingResult
from utils.training.setup import (
    choose_batch_size,
    fitting_imgsz,
    freeze_layers,
    resolve_hyp,
    scale_gains,
    starting_model,
)


def train(
    options: TrainOptions,
    data: TrainingData | None = None,
    on_epoch: Callable[[int], None] | None = None,
    hyp: Hyp | None = None,
) -> TrainingResult:
    """`data` spares a series of runs the scanning and decoding. `on_epoch` is told how many epochs are finished.

    A resolved `hyp` replaces the one that the options name. A resumed run keeps its own.
    """
    started = time.perf_counter()
    resumed = find_run(options) if options.resume else None
    options = resumed.options if resumed else options.with_absolute_paths()
    hyp = resumed.hyp if resumed else hyp or resolve_hyp(options)
    if options.tensorboard:
        require_extra("tensorboard", "tensorboard")

    with ExitStack() as stack:
        ranks = stack.enter_context(join_ranks(options.device))
        stack.enter_context(torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []))
        painter = stack.enter_context(Painter()) if ranks.is_first and not options.noplots else None
        run = _prepare(options, hyp, data or TrainingData.load(options), ranks, resumed)

        # Only now, when nothing more can be refused, does the run get a folder.
        folder = resumed.folder if resumed else ranks.broadcast(lambda: _new_folder(options))
        board = None
        if ranks.is_first:
            stack.enter_context(folder.occupied())
            if not run.history.rows:
                folder.clear_results()
                if painter:
                    folder.draw_labels(painter, run.split, run.data.dataset.names)
            folder.save_settings(run.options, hyp)
            run.data.dataset.list_skipped(folder.path)
            if options.tensorboard:
                board = stack.enter_context(folder.open_tensorboard(len(run.history.rows)))
        say(f"Run folder: {folder.path}\n")
        try:
            for row in run.epochs(folder, painter):
                for column, value in row.items() if board else ():
                    board.add_scalar(column, value, int(row["epoch"]))  # type: ignore[union-attr]
                if on_epoch:
                    on_epoch(len(run.history.rows))
            result = run.report(folder, painter)
        except KeyboardInterrupt:
            advice = f"To go on, train with: --resume {shlex.quote(str(folder.path))}"
            raise KeyboardInterrupt(advice if ranks.is_first else "") from None
        except torch.OutOfMemoryError:
            raise UserError("The GPU ran out of memory. Lower --batch-size, which --resume allows too") from None
        say(f"\nDone in {time.perf_counter() - started:.0f} s. Results are in {folder.path}")
    return result


def check(options: TrainOptions) -> None:
    """Describe the dataset and the anchors' fit to it."""
    hyp = resolve_hyp(options)
    dataset = load_dataset(
        options.data, ["train", "val"], optional=["test"], single_cls=options.single_cls, skip_bad=options.skip_bad
    )
    say(describe_dataset(dataset) + "\n")
    if len(sizes := label_sizes(dataset.splits["train"], options.imgsz)):
        head = starting_model(options, hyp, dataset.names).head
        say(adapt_anchors(head, sizes, hyp.anchor_t, options.seed))


def _new_folder(options: TrainOptions) -> RunFolder:
    return RunFolder(new_run_folder(options.project, options.name, options.exist_ok))


def _prepare(options: TrainOptions, hyp: Hyp, data: TrainingData, ranks: Ranks, resumed: Resumption | None) -> Run:
    checkpoint = resumed.checkpoint if resumed else None
    split = with_label_noise(data.dataset.splits["train"], options.label_noise, options.seed)
    torch.manual_seed(options.seed)
    model = build_model(checkpoint) if checkpoint else starting_model(options, hyp, data.dataset.names)
    freeze_layers(model.requires_grad_(), options.freeze)
    options = options.model_copy(update={"imgsz": fitting_imgsz(options.imgsz, model)})
    batch_size = ranks.broadcast(lambda: choose_batch_size(options, model, ranks.device, len(split), ranks.world))
    options = options.model_copy(update={"batch_size": batch_size})
    _check_ranks(options, split, ranks)
    if not checkpoint and (model.head.anchors_are_placeholders or not options.noautoanchor):
        say(adapt_anchors(model.head, label_sizes(split, options.imgsz), hyp.anchor_t, options.seed))
    model.hyp = scale_gains(hyp, model, options.imgsz)
    _introduce(options, hyp, model, ranks)

    run = Run(options, hyp, model, data, split, ranks)
    if checkpoint and checkpoint.training:
        run.restore(checkpoint.training)
        ending = ". It is finished; a larger --epochs or --patience extends it" if run.finished else ""
        say(f"Resuming after {len(run.history.rows)} of {options.epochs} epochs{ending}")
    return run


def _check_ranks(options: TrainOptions, split: Split, ranks: Ranks) -> None:
    if options.batch_size % ranks.world or len(split) < ranks.world:
        raise UserError(f"{ranks.world} processes need at least as many images, and a --batch-size that they divide")
    if options.sync_bn and ranks.world > 1 and ranks.device.type != "cuda":
        raise UserError("--sync-bn needs GPUs")


def _introduce(options: TrainOptions, hyp: Hyp, model: Model, ranks: Ranks) -> None:
    parameters = sum(map(torch.numel, model.parameters()))
    say(f"Model: {len(model.model)} layers, {parameters:,} parameters, {model.head.nc} classes")
    say(f"Box loss: {hyp.describe_loss()}")
    place = f"{ranks.world} processes on {ranks.device.type}" if ranks.world > 1 else ranks.device
    say(f"Training: {options.imgsz} px, batch {options.batch_size}, {options.optimizer}, seed {options.seed}, {place}")

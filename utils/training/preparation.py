"""From options and data to a run that is ready for its next epoch. Nothing here writes to the run's folder."""

from dataclasses import replace

import torch

from models.summary import summarize
from models.yolo import Model
from utils.checkpoints.folded import has_folded_norms, restore_norms
from utils.checkpoints.format import Checkpoint
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.console import say
from utils.datasets.noise import with_label_noise
from utils.datasets.split import Split
from utils.errors import UserError
from utils.hyp import V61, Hyp
from utils.inference.runtime import NetworkRuntime
from utils.loading.augment import Augmenter
from utils.loading.batches import Planner, make_batch
from utils.options.train import TrainOptions
from utils.training.anchors import label_sizes
from utils.training.auto_recipe import AutoRecipe, output_parameters
from utils.training.data import TrainingData
from utils.training.familiarity import familiarity
from utils.training.loop import Learner
from utils.training.precision import resolve_precision, working_precision
from utils.training.ranks import Ranks
from utils.training.recipe import Recipe
from utils.training.run import Run
from utils.training.setup import (
    choose_batch_size,
    fitting_imgsz,
    freeze_layers,
    recipe_class,
    settle_anchors,
    starting_model,
)
from utils.training.small_objects import report_object_sizes


def new_run(options: TrainOptions, hyp: Hyp, data: TrainingData, ranks: Ranks, *, scores_start: bool) -> Run:
    """With `scores_start`, starting weights that know the dataset's classes are validated before the first epoch."""
    start = load_checkpoint(options.weights) if options.weights else None
    torch.manual_seed(options.seed)
    model, transfer = starting_model(options, hyp, data.dataset.names, start)
    hyp, reason = hyp.with_optimizer(options.optimizer), _reason_for_recipe(options, hyp)
    recipe, planner, precision = _plan(options, hyp, model, data, ranks)
    report_object_sizes(data.samples, recipe.options.imgsz)
    options, images = recipe.options, data.images(recipe.options.imgsz)

    if model.head.anchors_are_placeholders or not options.noautoanchor:
        say(settle_anchors(model, transfer, label_sizes(recipe.split, options.imgsz), hyp, options.seed))
    if has_folded_norms(model):
        batch = make_batch(Augmenter(recipe.split, images, hyp), replace(planner, rank=0, world=1).plan(0)[0])
        restore_norms(model, batch.images.permute(0, 3, 1, 2) / 255)

    trained = _runnable_model(start) if start else None
    if isinstance(recipe, AutoRecipe):
        known = 0.0
        if trained and hyp.pretrained_lr is None:
            known = ranks.broadcast(lambda: familiarity(NetworkRuntime(trained, ranks.device), images))
            say(f"Familiarity: the starting weights find the training labels with a mean confidence of {known:.2f}")
        recipe = recipe.settled(known)
    knows_classes = len(transfer.classes) == model.head.nc
    new_parameters = transfer.new_parameters | (set() if knows_classes else output_parameters(model))
    run = _assemble(model, recipe, planner, data, ranks, precision, new_parameters, reason)
    if scores_start and trained:
        run.score_start(trained)
    return run


def resumed_run(options: TrainOptions, hyp: Hyp, data: TrainingData, ranks: Ranks, last: Checkpoint) -> Run:
    assert last.training is not None
    data = data.resumed(last.training, last.pixel_scale)
    torch.manual_seed(options.seed)
    model, frozen = build_model(last), set(last.training.get("frozen_parameters", ()))
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key not in frozen)
    recipe, planner, precision = _plan(options, hyp, model, data, ranks)
    new_parameters = frozenset(last.training.get("new_parameters", ()))
    run = _assemble(model, recipe, planner, data, ranks, precision, new_parameters, "as when the run began")
    run.restore(last.training)
    ending = ". It is finished; a larger --epochs or --patience extends it" if run.finished else ""
    say(f"Resuming after {len(run.history.rows)} of {options.epochs} epochs{ending}")
    return run


def _runnable_model(start: Checkpoint) -> Model | None:
    """With --cfg, layers may come from a model that we cannot build, such as a segmentation model or a fork's."""
    try:
        return build_model(start)
    except UserError:
        say("The starting weights cannot be run as they are, so their fit to the data is not measured")
        return None


def _plan(
    options: TrainOptions, hyp: Hyp, model: Model, data: TrainingData, ranks: Ranks
) -> tuple[Recipe, Planner, str]:
    """The recipe holds the options as they are settled here: image size, batch size and optimizer.

    The last value is the precision, which the automatic batch size depends on.
    """
    kind = recipe_class(hyp)
    split = with_label_noise(data.samples, options.label_noise, options.seed)
    settled = {"imgsz": fitting_imgsz(options.imgsz, model), "optimizer": options.optimizer or kind.default_optimizer}
    options = options.model_copy(update=settled)
    wanted = resolve_precision(options.precision, ranks.device)
    precision = ranks.broadcast(lambda: working_precision(wanted, model, ranks.device, options.imgsz))
    # Before freezing: frozen layers store nothing for the backward pass, but still need memory to run.
    batch_size = ranks.broadcast(lambda: choose_batch_size(options, model, ranks, precision, len(split)))
    options = options.model_copy(update={"batch_size": batch_size})
    freeze_layers(model, options.freeze)
    _check_ranks(options, split, ranks)
    planner = Planner(
        *(split, options.imgsz, int(model.stride.max()), options.batch_size, options.seed),
        *(options.rect, options.multi_scale, ranks.rank, ranks.world),
    )
    return kind(hyp, options, split, len(planner.plan(0))), planner, precision


def _assemble(
    model: Model,
    recipe: Recipe,
    planner: Planner,
    data: TrainingData,
    ranks: Ranks,
    precision: str,
    new_parameters: frozenset[str],
    reason: str,
) -> Run:
    options = recipe.options
    model.hyp = recipe.scaled_gains(model)
    say(summarize(model, options.imgsz))
    say(f"Box loss: {recipe.hyp.describe_loss()}")
    say(f"Recipe: {recipe.hyp.recipe}, {reason}. {recipe.describe()}")
    place = f"{ranks.world} processes on {ranks.device.type}" if ranks.world > 1 else ranks.device
    say(f"Training: {options.imgsz} px, batch {options.batch_size}, {precision}, seed {options.seed}, {place}")
    return Run(Learner(model, recipe, ranks, precision, new_parameters), planner, data)


def _reason_for_recipe(options: TrainOptions, hyp: Hyp) -> str:
    if options.optimizer and (not hyp.recipe or options.optimizer != "Muon"):
        return f"because of --optimizer {options.optimizer}"
    if hyp.recipe == V61:
        return "because the hyp names it, or has one of its keys such as lr0"
    return "because the hyp names it, or has one of its keys" if hyp.recipe else "the default"


def _check_ranks(options: TrainOptions, split: Split, ranks: Ranks) -> None:
    if options.batch_size % ranks.world or len(split) < ranks.world:
        raise UserError(f"{ranks.world} processes need at least as many images, and a --batch-size that they divide")
    if options.sync_bn and ranks.world > 1 and ranks.device.type != "cuda":
        raise UserError("--sync-bn needs GPUs")

"""What each box loss adds to a training step, against CIoU.

A step's own spread would hide such differences. So the losses are timed alone, forward and backward, in turn and many
times over on one batch's real features, and set against one whole step.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.workspace import Workspace
from models.yolo import Model
from utils.checkpoints.loading import load_checkpoint
from utils.console import say, silence
from utils.devices import select_device
from utils.hyp import Hyp, parse_loss
from utils.loading.augment import Augmenter
from utils.loading.batches import Batch, Planner, make_batch
from utils.loss import ComputeLoss
from utils.metrics import BASES
from utils.options.train import TrainOptions
from utils.training.auto_recipe import AutoRecipe
from utils.training.data import TrainingData
from utils.training.loop import Learner
from utils.training.precision import resolve_precision
from utils.training.ranks import Ranks
from utils.training.setup import starting_model

LOSSES = *BASES, "focal_eiou", "alpha_iou", "alpha_ciou", "alpha_eiou", "alpha_focal_siou:inner_ratio=0.7"
ROUNDS = 10  # for each of --repeats


def print_loss_costs(workspace: Workspace, repeats: int) -> None:
    device = select_device(workspace.device)
    options = TrainOptions(data=str(workspace.data), weights=str(workspace.weights))
    with silence():
        data = TrainingData.load(options)
        model, _ = starting_model(options, Hyp(), data.dataset.names, load_checkpoint(options.weights))
    split = data.dataset.splits["train"]
    plan = Planner(split, options.imgsz, int(model.stride.max()), options.batch_size, seed=0).plan(0)[0]
    batch = make_batch(Augmenter(split, data.images(options.imgsz), Hyp()), plan)
    model.hyp = Hyp()
    recipe = AutoRecipe(model.hyp, options, split, steps_per_epoch=1)
    learner = Learner(model, recipe, Ranks(device), resolve_precision(options.precision, device))
    learner.begin_epoch()
    whole_step = partial(learner.backward, batch, last_of_update=False)
    step = statistics.median(_seconds(whole_step, device) for _ in range(repeats + 2))

    features = _head_inputs(model, whole_step)
    calls = {name: _loss_call(model, name, features, batch) for name in LOSSES}
    rounds = [{name: _seconds(call, device) for name, call in calls.items()} for _ in range(ROUNDS * repeats)]
    say(f"\nA step with CIoU takes {step * 1000:.0f} ms.\n\n| Loss | ms | Added to a step |\n|---|---|---|")
    for name in LOSSES:
        added = statistics.median(took[name] - took["ciou"] for took in rounds)
        say(f"| {name} | {statistics.median(took[name] for took in rounds) * 1000:.1f} | {added / step:+.2%} |")


def _head_inputs(model: Model, step: Callable[[], object]) -> list[Tensor]:
    features: list[Tensor] = []
    with model.head.register_forward_pre_hook(lambda _, inputs: features.extend(inputs[0])):
        step()
    return [level.detach().float() for level in features]


def _loss_call(model: Model, name: str, features: list[Tensor], batch: Batch) -> Callable[[], object]:
    model.hyp = Hyp().updated(parse_loss(name, name))
    loss = ComputeLoss(model).to(features[0].device)
    return lambda: loss(model.head.levels(features), batch.targets)[0].backward()


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start

"""The optimizer, its schedule, and the moving average of the weights."""

import copy
import itertools
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from models.yolo import Model
from utils.hyp import Hyp

NOMINAL_BATCH = 64  # gradients accumulate to this many images
MIN_WARMUP_STEPS = 100
BIAS_GROUP = 2


def accumulation(batch_size: int) -> int:
    return max(round(NOMINAL_BATCH / batch_size), 1)


def build_optimizer(model: nn.Module, name: str, hyp: Hyp) -> torch.optim.Optimizer:
    """Three groups, in the order of results.csv's x/lr columns: norm scales, weights, biases."""
    groups: list[list[nn.Parameter]] = [[], [], []]
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[BIAS_GROUP if key.endswith("bias") else int(parameter.ndim > 1)].append(parameter)
    parameters = [{"params": group} for group in groups]
    if name == "SGD":
        optimizer = torch.optim.SGD(parameters, hyp.lr0, hyp.momentum, nesterov=True, fused=True)
        # Fused SGD fills its buffers in its first step. Where float16's scaler skips that, they would hold garbage.
        for parameter in itertools.chain(*groups):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer
    kind = {"Adam": torch.optim.Adam, "AdamW": torch.optim.AdamW}[name]
    return kind(parameters, hyp.lr0, (hyp.momentum, 0.999), weight_decay=0, fused=True)


@dataclass(frozen=True)
class Schedule:
    """Rates, momentum, decay and accumulation as functions of the step, so that there is no state to resume."""

    hyp: Hyp
    epochs: int
    steps_per_epoch: int
    batch_size: int
    cosine: bool

    def apply(self, optimizer: torch.optim.Optimizer, epoch: int, step: int) -> int:
        """Set the optimizer for `step` of `epoch`. Returns how many batches make one update."""
        hyp, batches = self.hyp, accumulation(self.batch_size)
        warmup_steps = max(round(hyp.warmup_epochs * self.steps_per_epoch), MIN_WARMUP_STEPS)
        warmup_fraction = min((epoch * self.steps_per_epoch + step) / warmup_steps, 1)
        done = (1 - math.cos(math.pi * epoch / self.epochs)) / 2 if self.cosine else epoch / self.epochs
        rate = hyp.lr0 * _between(1, hyp.lrf, done)
        decays = 0, hyp.weight_decay * self.batch_size * batches / NOMINAL_BATCH, 0
        for index, group in enumerate(optimizer.param_groups):
            group["lr"] = _between(hyp.warmup_bias_lr if index == BIAS_GROUP else 0, rate, warmup_fraction)
            group["weight_decay"] = decays[index]
            if "momentum" in group:
                group["momentum"] = _between(hyp.warmup_momentum, hyp.momentum, warmup_fraction)
        return max(round(_between(1, NOMINAL_BATCH / self.batch_size, warmup_fraction)), 1)


class ModelEMA:
    """An exponential average of the weights and batch-norm statistics, which follows closely at first."""

    def __init__(self, model: Model) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.updates = 0

    def update(self, model: Model) -> None:
        self.updates += 1
        decay = 0.9999 * (1 - math.exp(-self.updates / 2000))
        get_ema_multi_avg_fn(decay)(_averaged(self.model), _averaged(model), self.updates)


def _averaged(model: Model) -> list[torch.Tensor]:
    return [*model.parameters(), *(buffer for buffer in model.buffers() if buffer.is_floating_point())]


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share

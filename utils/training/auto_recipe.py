"""The default recipe, which sets itself from the run and the training data. docs/recipe.md measures each rule."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from models.yolo import Model
from utils.datasets.split import Split
from utils.hyp import Hyp
from utils.training.anchors import label_sizes
from utils.training.muon import Muon
from utils.training.recipe import Recipe, interpolate
from utils.wording import counted

PRETRAINED_LR, SCRATCH_LR = 0.001, 0.004  # Muon's, for a run of REFERENCE_UPDATES on unfamiliar images
NORM_FACTORS, OUTPUT_FACTORS = (2, 2), (10, 2.5)  # Adam's rates over Muon's, for pretrained and for new parameters
REFERENCE_UPDATES = 200
LENGTH_POWER, MIN_LENGTH_FACTOR, MAX_LENGTH_FACTOR = 1 / 3, 0.2, 2
HALVING_FAMILIARITY, MIN_FAMILIARITY_FACTOR = 0.2, 0.1
WARMUP_SHARE, HOLD_SHARE, FINAL_SHARE = 1 / 15, 0.3, 0.01
EMA_SHARE = 0.1
CLOSING_SHARE, MIN_CLOSING_EPOCHS = 0.25, 8
FULL_ZOOM_SPREAD, MIN_ZOOM = 0.5, 0.2
GAIN_FACTOR, COCO_OBJECTS, MAX_OBJECTS = 1.5, 7, 21
MATCH_FOCUS = 2


class AutoRecipe(Recipe):
    """Muon and Adam, with rates and gains that follow the run and the data."""

    default_optimizer, rate_keys, nominal_batch = "Muon", "pretrained_lr and scratch_lr", 16
    trained_coverage = 0.9  # new anchors change every box that it predicts, which a few more matches do not repay
    default_patience = 0  # mAP often stays level until the last epochs, with their small steps and no mosaic

    @property
    def default_closing_epochs(self) -> int:
        """Mosaics guard a long run against overfitting. A short one needs up to half of its time for whole images."""
        epochs = self.options.epochs
        return max(round(CLOSING_SHARE * epochs), min(epochs // 2, MIN_CLOSING_EPOCHS))

    @cached_property
    def closing_zoom(self) -> float:
        """Where objects of a class have one size, as under a fixed camera, the last epochs may learn that size."""
        return min(max(size_spread(self.split) / FULL_ZOOM_SPREAD, MIN_ZOOM), 1)

    def describe(self) -> str:
        rates = f"Muon with pretrained_lr {self.hyp.pretrained_lr:g} and scratch_lr {self.hyp.scratch_lr:g}"
        return f"{rates}, for {counted(self.updates, 'update')}"

    @property
    def updates(self) -> int:
        return self.options.epochs * math.ceil(self.steps_per_epoch / self.accumulation)

    @property
    def warmup_steps(self) -> float:
        return max(WARMUP_SHARE * self.steps, 1)

    def settled(self, familiarity: float) -> Self:
        """With the values that the hyp leaves open. Many updates, and familiar images, each call for small steps."""
        for_length = min(max((REFERENCE_UPDATES / self.updates) ** LENGTH_POWER, MIN_LENGTH_FACTOR), MAX_LENGTH_FACTOR)
        for_familiarity = max(0.5 ** ((familiarity / HALVING_FAMILIARITY) ** 2), MIN_FAMILIARITY_FACTOR)
        values = {
            "pretrained_lr": PRETRAINED_LR * min(for_length, for_familiarity),
            "scratch_lr": SCRATCH_LR * for_length,
            "match_focus": MATCH_FOCUS,
        }
        changes = {key: float(f"{value:.2g}") for key, value in values.items() if getattr(self.hyp, key) is None}
        return replace(self, hyp=self.hyp.updated(changes))

    def build_optimizer(self, model: Model, new_parameters: Collection[str], dtype: torch.dtype) -> Muon:
        """The first three groups are the larger ones of norms and biases, of kernels, and of the head's outputs."""
        outputs = output_parameters(model)
        rates = self.hyp.pretrained_lr or 0, self.hyp.scratch_lr or 0
        kinds: list[list[dict[str, Any]]] = [
            [
                {"params": [], "muon": muon, "peak_lr": rate * factor}
                for rate, factor in zip(rates, factors, strict=True)
            ]
            for muon, factors in ((False, NORM_FACTORS), (True, (1, 1)), (False, OUTPUT_FACTORS))
        ]
        for key, parameter in model.named_parameters():
            if parameter.requires_grad:
                kind = 2 if key in outputs else int(parameter.ndim == 4)
                kinds[kind][key in new_parameters]["params"].append(parameter)
        larger, smaller = zip(*(sorted(pair, key=lambda group: -len(group["params"])) for pair in kinds), strict=True)
        return Muon([*larger, *smaller], dtype)

    def apply(self, optimizer: Any, epoch: int, step: int) -> int:
        step += epoch * self.steps_per_epoch
        falling = max(step / self.steps - HOLD_SHARE, 0) / (1 - HOLD_SHARE)
        share = min((step + 1) / self.warmup_steps, 1) * interpolate(1, FINAL_SHARE, self._decayed(falling))
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * share
        return self.accumulation

    def ema_decay(self, updates: int) -> float:
        return 1 - 1 / max(EMA_SHARE * updates, 1)

    def scaled_gains(self, model: Model) -> Hyp:
        """Box and class losses are means over the objects, and objectness one over the cells: few objects weaken it."""
        hyp = super().scaled_gains(model)
        objects = min(max(self.split.ordinary.sum() / len(self.split), 1), MAX_OBJECTS)
        return hyp.updated({"obj": float(hyp.obj * GAIN_FACTOR * COCO_OBJECTS / objects), "cls": hyp.cls * GAIN_FACTOR})


def size_spread(split: Split) -> float:
    """How much the objects of a class differ in size: the standard deviation of the logarithm of their side."""
    classes, log_sides = split.classes[split.ordinary], np.log(label_sizes(split, 1).clip(1e-4)).mean(1)
    means = np.bincount(classes, log_sides) / np.bincount(classes).clip(1)
    return float((log_sides - means[classes]).std())


def output_parameters(model: Model) -> frozenset[str]:
    """The names of those that give the logits, or of all the head's where it does not say which they are."""
    head = model.head
    layers: list[nn.Module] = [layer for level in range(head.nl) for layer, _ in head.output_rows(level)]
    outputs = {parameter for layer in layers or [head] for parameter in layer.parameters()}
    return frozenset(key for key, parameter in model.named_parameters() if parameter in outputs)

"""What a training recipe decides: the optimizer, its schedule, the EMA's decay and the gains of the loss.

A recipe is a function of the hyp, the options, the labels and the step, so it has no state to resume.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from models.yolo import Model
from utils.datasets.split import Split
from utils.hyp import Hyp
from utils.options.train import TrainOptions
from utils.training.anchors import GOOD_COVERAGE


@dataclass(frozen=True)
class Recipe(ABC):
    hyp: Hyp
    options: TrainOptions
    split: Split  # the training images, with any label noise
    steps_per_epoch: int

    default_optimizer: ClassVar[str]
    default_patience: ClassVar[int]
    rate_keys: ClassVar[str]  # of the hyp, for advice
    nominal_batch: ClassVar[int]  # gradients add up to this many images
    trained_coverage: ClassVar[float] = GOOD_COVERAGE  # a trained head keeps anchors that match more of the objects

    @property
    def accumulation(self) -> int:
        return max(round(self.nominal_batch / self.options.batch_size), 1)

    @property
    def steps(self) -> int:
        return self.options.epochs * self.steps_per_epoch

    @property
    def default_closing_epochs(self) -> int:
        return 0

    @property
    def closing_epochs(self) -> int:
        """Those at the end that have no mosaic."""
        return self.default_closing_epochs if self.options.close_mosaic is None else self.options.close_mosaic

    @property
    def patience(self) -> int:
        return self.default_patience if self.options.patience is None else self.options.patience

    @property
    def closing_zoom(self) -> float:
        """The share of the hyp's `scale` that the epochs without mosaic keep."""
        return 1

    @abstractmethod
    def describe(self) -> str:
        """The optimizer and its rates, for a run's first lines."""

    @property
    @abstractmethod
    def warmup_steps(self) -> float: ...

    @abstractmethod
    def build_optimizer(self, model: Model, new_parameters: Collection[str], dtype: torch.dtype) -> Any:
        """`new_parameters` names those that the starting weights did not fill."""

    @abstractmethod
    def apply(self, optimizer: Any, epoch: int, step: int) -> int:
        """Set the optimizer for `step` of `epoch`. Returns how many batches make one update."""

    @abstractmethod
    def ema_decay(self, updates: int) -> float: ...

    def scaled_gains(self, model: Model) -> Hyp:
        """The gains in a hyp are for three levels, 80 classes and 640 pixels."""
        hyp, for_levels = self.hyp, 3 / model.head.nl
        return hyp.updated(
            {
                "box": hyp.box * for_levels,
                "cls": hyp.cls * for_levels * model.head.nc / 80,
                "obj": hyp.obj * for_levels * (self.options.imgsz / 640) ** 2,
            }
        )

    def _decayed(self, done: float) -> float:
        """From 0 to 1 as `done` goes from 0 to 1, along a line or a half cosine."""
        return (1 - math.cos(math.pi * done)) / 2 if self.options.cos_lr else done


def interpolate(start: float, end: float, share: float) -> float:
    return start + (end - start) * share

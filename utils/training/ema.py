"""The moving average of the weights, which is what a run validates and saves."""

import copy
from collections.abc import Callable

import torch

from models.yolo import Model


class ModelEMA:
    """An exponential average of the weights and batch-norm statistics. `decay` maps the count of updates to its decay."""

    def __init__(self, model: Model, decay: Callable[[int], float]) -> None:
        self.model, self.decay = copy.deepcopy(model).eval().requires_grad_(False), decay
        self.updates = 0

    @torch.no_grad()
    def update(self, model: Model) -> None:
        self.updates += 1
        torch._foreach_lerp_(_averaged(self.model), _averaged(model), 1 - self.decay(self.updates))


def _averaged(model: Model) -> list[torch.Tensor]:
    return [*model.parameters(), *(buffer for buffer in model.buffers() if buffer.is_floating_point())]

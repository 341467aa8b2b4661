"""The moving average of the weights, which is what a run validates and saves."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from models.yolo import Model


class ModelEMA:
    """An exponential average of the weights and batch-norm statistics. `decay` is a function of the updates so far."""

    def __init__(self, model: Model, decay: Callable[[int], float]) -> None:
        self.model, self.decay = copy.deepcopy(model).eval().requires_grad_(False), decay
        self.updates = 0
        self._places = _places(self.model), _places(model)

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        averages, latest = ([getattr(*place) for place in places] for places in self._places)
        torch._foreach_lerp_(averages, latest, 1 - self.decay(self.updates))


def _places(model: Model) -> list[tuple[nn.Module, str]]:
    """The owner and name of each tensor that is averaged. Walking the modules at each update slows a GPU."""
    return [
        (module, name)
        for module in model.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if tensor.is_floating_point()
    ]

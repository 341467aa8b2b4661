"""What a loss and a network compute from small fixed inputs.

People edit code between two calls of a study, and its earlier runs must not pass for the new version's. A digest of the
source would miss a helper and object to a comment. These values change only when the computation does.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from models.yolo import Model
from utils.box_pairs import Box, BoxPair
from utils.hyp import Hyp
from utils.loss import ComputeLoss
from utils.metrics import box_loss

Probe = list[float]

_TOLERANCE = 1e-3  # far above what rounding on another machine changes
_SIDE = 128  # of the loss's image, in pixels


def same(first: Probe, second: Probe) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=_TOLERANCE, atol=_TOLERANCE)


def probe_loss(hyp: Hyp) -> Probe:
    """Of the box loss, on pairs from nearly equal to far apart, and of the whole loss with its assigner."""
    with _fixed_draws() as draws:
        targets = _uniform(draws, 8, 64, 16, 4)
        errors = _uniform(draws, -1, 1, 16, 4) * torch.logspace(-2, 0.3, 16)[:, None]
        boxes = (targets * errors.exp()).requires_grad_()
        losses, scores = box_loss(BoxPair(Box.from_xywh(boxes), Box.from_xywh(targets)), hyp, (_SIDE, _SIDE))
        (slopes,) = torch.autograd.grad(losses.sum(), boxes)

        strides = torch.tensor([8.0, 16, 32])
        head = SimpleNamespace(anchors=_uniform(draws, 1, 4, 3, 3, 2), stride=strides, nl=3)
        logits = [_uniform(draws, -2, 2, 2, 3, cells, cells, 8) for cells in (_SIDE // 8, _SIDE // 16, _SIDE // 32)]
        numbers = torch.arange(12)[:, None]
        labels = torch.cat([numbers % 2, numbers % 3, _uniform(draws, 0.1, 0.6, 12, 4)], 1)
        gains = {"box": 10.0, "obj": 1.0, "cls": 1.0}  # so that no part is lost in the tolerance
        whole = ComputeLoss(SimpleNamespace(hyp=hyp.model_copy(update=gains), model=[head])).eval()
        return _values([losses, scores, (slopes * targets).abs().sum(1), whole(logits, labels)[1]])


def probe_model(model: Model) -> Probe:
    """Of the network with fixed random weights: its own may hold zeros that hide a new block."""
    with _fixed_draws() as draws, torch.no_grad():
        model = deepcopy(model).train()  # batch statistics keep the signal alive through any depth
        for weights in model.parameters():
            low, high = (0.25, 0.75) if weights.ndim < 2 else np.array([-1, 1]) * weights[0].numel() ** -0.5
            weights.copy_(_uniform(draws, low, high, *weights.shape))
        side = 4 * int(model.stride.max())
        levels = model(_uniform(draws, 0, 1, 2, 3, side, side))
        return _values([level.flatten()[draws.randint(level.numel(), size=16)] for level in levels])


@contextmanager
def _fixed_draws() -> Iterator[np.random.RandomState]:
    """NumPy keeps this generator's stream the same in all versions. torch's is seeded for code that draws."""
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield np.random.RandomState(0)


def _uniform(draws: np.random.RandomState, low: float, high: float, *shape: int) -> Tensor:
    return torch.tensor(draws.uniform(low, high, shape), dtype=torch.float32)


def _values(tensors: Sequence[Tensor]) -> Probe:
    return [round(value, 6) for value in torch.cat(list(tensors)).detach().nan_to_num().tolist()]

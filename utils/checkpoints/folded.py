"""Weights that were saved after `fuse()`, with their batch norms folded into the convolutions.

They load with norms that only add the bias. Training would divide by each batch's statistics, and so change the
function at once. `restore_norms` first sets each norm's scale and shift to cancel those statistics.
"""

import torch
from torch import Tensor, nn

from models.common import batch_norm

_FOLDED = -1  # as `num_batches_tracked`: this norm has no statistics yet


def norm_that_adds(bias: Tensor) -> dict[str, Tensor]:
    """The state dict of a Conv's batch norm that adds `bias` in evaluation, and does nothing else."""
    norm = batch_norm(len(bias))
    changes = {"running_var": torch.full_like(norm.weight, 1 - norm.eps), "num_batches_tracked": torch.tensor(_FOLDED)}
    return {**norm.state_dict(), **changes, "bias": bias}


def has_folded_norms(model: nn.Module) -> bool:
    return bool(_folded_norms(model))


@torch.no_grad()
def restore_norms(model: nn.Module, images: Tensor) -> None:
    """Give the folded norms the statistics of (batch, 3, height, width) `images`. The model's output stays the same."""

    def restore(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0].float(), (0, 2, 3), correction=0)
        state = {"running_mean": mean, "running_var": variance, "num_batches_tracked": torch.tensor(0)}
        norm.load_state_dict(state | {"weight": (variance + norm.eps).sqrt(), "bias": norm.bias + mean})  # type: ignore[operator]

    hooks = [norm.register_forward_pre_hook(restore) for norm in _folded_norms(model)]
    was_training = model.training
    model.eval()(images)
    model.train(was_training)
    for hook in hooks:
        hook.remove()


def _folded_norms(model: nn.Module) -> list[nn.BatchNorm2d]:
    return [m for m in model.modules() if isinstance(m, nn.BatchNorm2d) and m.num_batches_tracked == _FOLDED]

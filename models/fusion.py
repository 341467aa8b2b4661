"""Blocks that join the features of several layers with learned weights."""

from typing import Literal

import torch
from torch import Tensor, nn

FUSION_EPSILON = 1e-4


class WeightedSum(nn.Module):
    """BiFPN's fast normalised fusion (EfficientDet, arXiv 1911.09070). The inputs have equal shapes."""

    def __init__(self, c1: list[int], dimension: Literal[1] = 1) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.ones(len(c1)))

    def weighted(self, inputs: list[Tensor], total: int) -> list[Tensor]:
        """Each input times its weight. The weights are not negative, and add up to `total`."""
        weights = self.w.relu()
        weights = total * weights / (weights.sum() + FUSION_EPSILON)
        return [weights[index] * x for index, x in enumerate(inputs)]

    def forward(self, inputs: list[Tensor]) -> Tensor:
        first, *others = self.weighted(inputs, 1)
        return sum(others, first)


class WeightedConcat(WeightedSum):
    """A Concat with BiFPN's weights. They start at 1, so pretrained layers after it keep their shapes and outputs."""

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(self.weighted(inputs, len(inputs)), 1)

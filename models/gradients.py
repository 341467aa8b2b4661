"""A faster backward pass on a CPU, with the same values."""

import torch
from torch import Tensor

VECTORIZED_CHANNELS = 64  # two AVX-512 registers of bfloat16; torch handles a shorter row one value at a time


def with_dense_gradient(x: Tensor) -> Tensor:
    """`x`, whose gradient will be copied into one block of memory before it goes on.

    The gradient that comes from a concatenation is a slice of few channels. On such a slice of a channels-last tensor,
    SiLU's backward kernel is up to eight times slower.
    """
    if type(x) is not Tensor or torch.compiler.is_compiling() or not (x.requires_grad and x.is_cpu):
        return x
    if x.shape[1] < VECTORIZED_CHANNELS and x.is_contiguous(memory_format=torch.channels_last):
        x.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return x

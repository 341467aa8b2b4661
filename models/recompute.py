"""Batch norm and SiLU as one training step on a CPU, which stores one tensor for the backward pass instead of two."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from models.hooks import has_hooks

_aten = torch.ops.aten


def normalize_and_activate(x: Tensor, norm: nn.Module, activation: nn.Module) -> Tensor:
    """`activation(norm(x))`, with the same values and gradients."""
    if not _can_recompute(x, norm, activation):
        return activation(norm(x))
    norm.get_buffer("num_batches_tracked").add_(1)
    return _BatchNormSiLU.apply(x, norm.weight, norm.bias, norm)


def _can_recompute(x: Tensor, norm: nn.Module, activation: nn.Module) -> bool:
    return (
        norm.training
        and type(norm) is nn.BatchNorm2d
        and type(activation) is nn.SiLU
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and type(x) is Tensor
        and x.is_cpu
        and x.requires_grad
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.numel() > x.shape[1]  # or torch has an error to raise
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and not (has_hooks(norm) or has_hooks(activation))
    )


class _BatchNormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.BatchNorm2d) -> Tensor:
        normalized, mean, inverse_std = _aten.native_batch_norm(
            x, weight, bias, norm.running_mean, norm.running_var, True, norm.momentum, norm.eps
        )
        ctx.save_for_backward(x, weight, bias, mean, inverse_std)
        ctx.eps = norm.eps
        return functional.silu(normalized, inplace=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, inverse_std = ctx.saved_tensors
        # With the statistics known, normalizing again takes a third of the first time.
        buffer = _aten.native_batch_norm(x, weight * inverse_std, bias, mean, torch.ones_like(mean), False, 0, 0)[0]
        # A concatenation's gradient is a slice of few channels, on which SiLU's kernel is up to eight times slower.
        _aten.silu_backward.grad_input(
            gradient.contiguous(memory_format=torch.channels_last), buffer, grad_input=buffer
        )
        gradients = _aten.native_batch_norm_backward(
            buffer, x, weight, None, None, mean, inverse_std, True, ctx.eps, list(ctx.needs_input_grad[:3])
        )
        return *gradients, None

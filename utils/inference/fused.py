"""A convolution and its SiLU as one oneDNN kernel, which saves a fifth of inference on an x86 CPU."""

from functools import partial

import torch
from torch import Tensor, nn

from models.common import Conv
from models.hooks import has_hooks

HAS_KERNEL = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_convolution_pointwise")  # the operator that torch.compile uses for this
)


def fuse_activations(network: nn.Module) -> None:
    """Let each Conv use the kernel, in place. Each call checks that it fits, so the network may still be changed."""
    for block in network.modules():
        if HAS_KERNEL and isinstance(block, Conv) and type(block).forward is Conv.forward:
            block.forward = partial(_forward, block)  # type: ignore[method-assign]


def _forward(block: Conv, x: Tensor) -> Tensor:
    if not _fits(block, x):
        return Conv.forward(block, x)
    conv = block.conv
    geometry = conv.padding, conv.stride, conv.dilation, conv.groups
    return torch.ops.mkldnn._convolution_pointwise(x, conv.weight, conv.bias, *geometry, "swish", [], "")


def _fits(block: Conv, x: Tensor) -> bool:
    conv, norm, activation = block.conv, block.bn, block.act
    return (
        torch.is_inference_mode_enabled()
        and (type(conv), type(norm), type(activation)) == (nn.Conv2d, nn.Identity, nn.SiLU)
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and x.is_cpu
        and x.ndim == 4
        and x.dtype == conv.weight.dtype == torch.float32
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        and not any(map(has_hooks, (conv, norm, activation)))
    )

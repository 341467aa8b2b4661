"""The blocks that a model YAML can name. models/catalog.py has a row for each.

Attribute names are YOLOv5's, because they are the keys of its checkpoints. Arguments stand in YAML order, and the
values of a YAML row are checked against their annotations.
"""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from models.activations import make_activation

Kernel = Annotated[int, Field(ge=1, le=63)]
Kernels = Annotated[Sequence[Kernel], Field(min_length=1)]
Stride = Annotated[int, Field(ge=1, le=32)]
Padding = Annotated[int, Field(ge=0, le=32)]
Expansion = Annotated[float, Field(gt=0, le=16)]  # hidden width over output width
Activation = bool | str | None  # the model's own, none, or one spelled as in `nn.ReLU()`

ATTENTION_HEADS = 4


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


class Conv(nn.Module):
    """Convolution, batch norm and activation."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: Kernel | tuple[Kernel, Kernel] = 1,
        stride: Stride | tuple[Stride, Stride] = 1,
        padding: Padding | tuple[Padding, Padding] | None = None,
        groups: PositiveInt = 1,
        activation: Activation = True,
    ) -> None:
        super().__init__()
        if padding is None:
            padding = kernel // 2 if isinstance(kernel, int) else (kernel[0] // 2, kernel[1] // 2)
        self.conv = nn.Conv2d(c_in, c_out, kernel, stride, padding, groups=groups, bias=False)
        self.bn: nn.Module = batch_norm(c_out)
        self.act = make_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    @torch.no_grad()
    def fuse(self) -> None:
        """Fold the norm's running statistics into the convolution, for inference."""
        norm = self.bn
        if isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            assert norm.running_mean is not None and norm.running_var is not None  # noqa: PT018
            self.conv.weight, self.conv.bias = fuse_conv_bn_weights(
                self.conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            self.bn = nn.Identity()
        if hasattr(self.act, "inplace"):
            self.act.inplace = True  # type: ignore[assignment]


class DWConv(Conv):
    """A Conv with as many groups as both widths allow."""

    def __init__(
        self, c_in: int, c_out: int, kernel: Kernel = 1, stride: Stride = 1, activation: Activation = True
    ) -> None:
        super().__init__(c_in, c_out, kernel, stride, groups=math.gcd(c_in, c_out), activation=activation)


class Focus(nn.Module):
    """Halves the resolution by stacking the four pixel phases as channels, then applies a Conv."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: Kernel = 1,
        stride: Stride = 1,
        padding: Padding | None = None,
        groups: PositiveInt = 1,
        activation: Activation = True,
    ) -> None:
        super().__init__()
        self.conv = Conv(4 * c_in, c_out, kernel, stride, padding, groups, activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class _ConvPair(nn.Module):
    def __init__(self, first: Conv, second: Conv, residual: bool) -> None:
        super().__init__()
        self.cv1, self.cv2, self.residual = first, second, residual

    def forward(self, x: Tensor) -> Tensor:
        branch = self.cv2(self.cv1(x))
        return x + branch if self.residual else branch


class Bottleneck(_ConvPair):
    """A 1x1 and a 3x3 Conv, plus the input where the widths agree."""

    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, groups: PositiveInt = 1, expansion: Expansion = 0.5
    ) -> None:
        hidden = int(c_out * expansion)
        super().__init__(Conv(c_in, hidden), Conv(hidden, c_out, 3, groups=groups), shortcut and c_in == c_out)


class CrossConv(_ConvPair):
    """A 1 x k and a k x 1 Conv."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: Kernel = 3,
        stride: Stride = 1,
        groups: PositiveInt = 1,
        expansion: Expansion = 1.0,
        shortcut: bool = False,
    ) -> None:
        hidden = int(c_out * expansion)
        across = Conv(c_in, hidden, (1, kernel), (1, stride))
        down = Conv(hidden, c_out, (kernel, 1), (stride, 1), groups=groups)
        super().__init__(across, down, shortcut and c_in == c_out)


def _bottlenecks(width: int, repeats: int, shortcut: bool, groups: int) -> nn.Sequential:
    return nn.Sequential(*(Bottleneck(width, width, shortcut, groups, expansion=1) for _ in range(repeats)))


class C3(nn.Module):
    """A cross-stage block: one half of the channels goes through `m`, the other around it."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        repeats: int = 1,
        shortcut: bool = True,
        groups: PositiveInt = 1,
        expansion: Expansion = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(c_out * expansion)
        self.cv1 = Conv(c_in, hidden)
        self.cv2 = Conv(c_in, hidden)
        self.cv3 = Conv(2 * hidden, c_out)
        self.m = self.inner(hidden, repeats, shortcut, groups)

    def inner(self, width: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        """What variants of this block replace."""
        return _bottlenecks(width, repeats, shortcut, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class C3Ghost(C3):
    def inner(self, width: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return nn.Sequential(*(GhostBottleneck(width, width) for _ in range(repeats)))


class C3TR(C3):
    def inner(self, width: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return PixelTransformer(width, repeats)


class C3SPP(C3):
    def __init__(self, c_in: int, c_out: int, kernels: Kernels = (5, 9, 13)) -> None:
        super().__init__(c_in, c_out, repeats=0)
        self.m = SPP(c_out // 2, c_out // 2, kernels)


class BottleneckCSP(nn.Module):
    """C3's forerunner, whose two halves end in bare convolutions and share one norm."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        repeats: int = 1,
        shortcut: bool = True,
        groups: PositiveInt = 1,
        expansion: Expansion = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(c_out * expansion)
        self.cv1 = Conv(c_in, hidden)
        self.cv2 = nn.Conv2d(c_in, hidden, 1, bias=False)
        self.cv3 = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.cv4 = Conv(2 * hidden, c_out)
        self.bn = batch_norm(2 * hidden)
        self.m = _bottlenecks(hidden, repeats, shortcut, groups)

    def forward(self, x: Tensor) -> Tensor:
        halves = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], 1)
        return self.cv4(functional.silu(self.bn(halves)))


class SPP(nn.Module):
    """Spatial pyramid pooling: the input beside its max-pools of several sizes."""

    def __init__(self, c_in: int, c_out: int, kernels: Kernels = (5, 9, 13)) -> None:
        super().__init__()
        self.cv1 = Conv(c_in, c_in // 2)
        self.cv2 = Conv(c_in // 2 * (len(kernels) + 1), c_out)
        self.m = nn.ModuleList(nn.MaxPool2d(kernel, 1, kernel // 2) for kernel in kernels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], 1))


class SPPF(SPP):
    """Three pools in series: for a kernel of 5, what SPP gives with 5, 9 and 13, for less work."""

    def __init__(self, c_in: int, c_out: int, kernel: Kernel = 5) -> None:
        super().__init__(c_in, c_out, [kernel] * 3)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.cv1(x)]
        for pool in self.m:
            pyramid.append(pool(pyramid[-1]))
        return self.cv2(torch.cat(pyramid, 1))


class GhostConv(nn.Module):
    """Half the channels from a Conv, and the other half cheaply from those."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: Kernel = 1,
        stride: Stride = 1,
        groups: PositiveInt = 1,
        activation: Activation = True,
    ) -> None:
        super().__init__()
        self.cv1 = Conv(c_in, c_out // 2, kernel, stride, groups=groups, activation=activation)
        self.cv2 = DWConv(c_out // 2, c_out // 2, 5, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        half = self.cv1(x)
        return torch.cat([half, self.cv2(half)], 1)


class GhostBottleneck(nn.Module):
    """Two GhostConvs plus the input. At stride 2, each path also has a depthwise Conv."""

    def __init__(
        self, c_in: int, c_out: int, kernel: Kernel = 3, stride: Annotated[int, Field(ge=1, le=2)] = 1
    ) -> None:
        super().__init__()
        hidden = c_out // 2

        def shrink(width: int) -> nn.Module:
            return DWConv(width, width, kernel, stride, activation=False) if stride == 2 else nn.Identity()

        self.conv = nn.Sequential(GhostConv(c_in, hidden), shrink(hidden), GhostConv(hidden, c_out, activation=False))
        self.shortcut = nn.Sequential(shrink(c_in))
        if stride == 2:
            self.shortcut.append(Conv(c_in, c_out, activation=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.shortcut(x)


class MixConv2d(nn.Module):
    """Convolutions of several kernel sizes, each making an even share of the channels."""

    def __init__(self, c_in: int, c_out: int, kernels: Kernels = (1, 3), stride: Stride = 1) -> None:
        super().__init__()
        # Channels lie evenly from 0 to just under len(kernels), and each goes to the kernel at its whole part.
        owners = [int(channel * (len(kernels) - 1e-6) / max(c_out - 1, 1)) for channel in range(c_out)]
        shares = [owners.count(index) for index in range(len(kernels))]
        self.m = nn.ModuleList(
            nn.Conv2d(c_in, share, kernel, stride, kernel // 2, groups=math.gcd(c_in, share), bias=False)
            for kernel, share in zip(kernels, shares, strict=True)
        )
        self.bn = batch_norm(c_out)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.bn(torch.cat([convolution(x) for convolution in self.m], 1)))


class AttentionLayer(nn.Module):
    """Self-attention and two linear maps, each with a residual. It has no norm and no activation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.ma = nn.MultiheadAttention(width, ATTENTION_HEADS, batch_first=True)
        self.fc1, self.fc2 = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        unfused = torch.jit.is_tracing()  # ONNX has the fused attention only from operator set 14
        tokens = tokens + self.ma(self.q(tokens), self.k(tokens), self.v(tokens), need_weights=unfused)[0]
        return tokens + self.fc2(self.fc1(tokens))


class PixelTransformer(nn.Module):
    """Attention layers with each pixel as a token."""

    def __init__(self, width: int, repeats: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.tr = nn.Sequential(*(AttentionLayer(width) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).transpose(1, 2)  # (batch, pixels, channels)
        return self.tr(tokens + self.linear(tokens)).transpose(1, 2).reshape_as(x)

"""YOLOv5 v6.1's blocks, with its keywords and attribute names. The attribute names are the keys of its checkpoints.

c1, c2: input and output channels. k: kernel size. s: stride. p: padding. g: groups. act: activation. n: repeats.
e: hidden channels over output channels. The values of a YAML row are checked against the annotations.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from models.activations import make_activation
from models.gradients import with_dense_gradient
from models.hooks import has_hooks


def _power_of_two(stride: int) -> int:
    if stride.bit_count() != 1:
        raise ValueError("a stride must be a power of two")
    return stride


Kernel = PositiveInt
Kernels = Annotated[Sequence[Kernel], Field(min_length=1)]
Stride = Annotated[int, Field(ge=1, le=256), AfterValidator(_power_of_two)]
Padding = NonNegativeInt
Expansion = PositiveFloat
Activation = bool | str | nn.Module | None  # the model's own, none, or one such as `nn.ReLU()`

ATTENTION_HEADS = 4


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def autopad(k: int | Sequence[int], p: Any = None, d: int = 1) -> Any:
    """`p`, or by default the padding that keeps the size, for an odd kernel `k` with dilation `d`."""
    if p is not None:
        return p
    return (d * (k - 1) + 1) // 2 if isinstance(k, int) else tuple(autopad(side, None, d) for side in k)


class Conv(nn.Module):
    """Convolution, batch norm and activation."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: Kernel | tuple[Kernel, Kernel] = 1,
        s: Stride | tuple[Stride, Stride] = 1,
        p: Padding | tuple[Padding, Padding] | None = None,
        g: PositiveInt = 1,
        act: Activation = True,
        *,
        d: int = 1,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c1, c2, k, s, autopad(k, p, d), d, g, bias=False)
        self.bn: nn.Module = batch_norm(c2)
        self.act = make_activation(act, c2)

    def forward(self, x: Tensor) -> Tensor:
        return with_dense_gradient(self.act(self.bn(self.conv(x))))

    @torch.no_grad()
    def fuse(self) -> None:
        """Fold the norm's running statistics into the convolution, for inference."""
        norm = self.bn
        is_plain = type(self.conv) is nn.Conv2d and not has_hooks(self.conv)  # others compute their own weight
        if is_plain and isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            assert norm.running_mean is not None and norm.running_var is not None  # noqa: PT018
            self.conv.weight, self.conv.bias = fuse_conv_bn_weights(
                self.conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            self.bn = nn.Identity()
        if hasattr(self.act, "inplace"):
            self.act.inplace = True  # type: ignore[assignment]


class DWConv(Conv):
    """A Conv with as many groups as both widths allow."""

    def __init__(self, c1: int, c2: int, k: Kernel = 1, s: Stride = 1, act: Activation = True) -> None:
        super().__init__(c1, c2, k, s, g=math.gcd(c1, c2), act=act)


class Focus(nn.Module):
    """Halves the resolution by stacking the four pixel phases as channels, then applies a Conv."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: Kernel = 1,
        s: Stride = 1,
        p: Padding | None = None,
        g: PositiveInt = 1,
        act: Activation = True,
    ) -> None:
        super().__init__()
        self.conv = Conv(4 * c1, c2, k, s, p, g, act)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class _ConvPair(nn.Module):
    def __init__(self, first: Conv, second: Conv, add: bool) -> None:
        super().__init__()
        self.cv1, self.cv2, self.add = first, second, add

    def forward(self, x: Tensor) -> Tensor:
        branch = self.cv2(self.cv1(x))
        return x + branch if self.add else branch


class Bottleneck(_ConvPair):
    """A 1x1 and a 3x3 Conv, plus the input where the widths agree."""

    def __init__(self, c1: int, c2: int, shortcut: bool = True, g: PositiveInt = 1, e: Expansion = 0.5) -> None:
        hidden = int(c2 * e)
        super().__init__(Conv(c1, hidden), Conv(hidden, c2, 3, g=g), shortcut and c1 == c2)


class CrossConv(_ConvPair):
    """A 1 x k and a k x 1 Conv."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: Kernel = 3,
        s: Stride = 1,
        g: PositiveInt = 1,
        e: Expansion = 1.0,
        shortcut: bool = False,
    ) -> None:
        hidden = int(c2 * e)
        across = Conv(c1, hidden, (1, k), (1, s))
        down = Conv(hidden, c2, (k, 1), (s, 1), g=g)
        super().__init__(across, down, shortcut and c1 == c2)


def _bottlenecks(width: int, n: int, shortcut: bool, g: int) -> nn.Sequential:
    return nn.Sequential(*(Bottleneck(width, width, shortcut, g, e=1) for _ in range(n)))


class C3(nn.Module):
    """A cross-stage block: one half of the channels goes through `m`, the other around it."""

    def __init__(
        self,
        c1: int,
        c2: int,
        n: int = 1,
        shortcut: bool = True,
        g: PositiveInt = 1,
        e: Expansion = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(c2 * e)
        self.cv1 = Conv(c1, hidden)
        self.cv2 = Conv(c1, hidden)
        self.cv3 = Conv(2 * hidden, c2)
        self.m = self.inner(hidden, n, shortcut, g)

    def inner(self, width: int, n: int, shortcut: bool, g: int) -> nn.Module:
        """What variants of this block replace."""
        return _bottlenecks(width, n, shortcut, g)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class C3Ghost(C3):
    def inner(self, width: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return nn.Sequential(*(GhostBottleneck(width, width) for _ in range(n)))


class C3TR(C3):
    def inner(self, width: int, n: int, shortcut: bool, g: int) -> nn.Module:
        return PixelTransformer(width, n)


class C3SPP(C3):
    def __init__(self, c1: int, c2: int, k: Kernels = (5, 9, 13)) -> None:
        super().__init__(c1, c2, n=0)
        self.m = SPP(c2 // 2, c2 // 2, k)


class BottleneckCSP(nn.Module):
    """The older form of C3, whose two halves end in plain convolutions and share one norm."""

    def __init__(
        self,
        c1: int,
        c2: int,
        n: int = 1,
        shortcut: bool = True,
        g: PositiveInt = 1,
        e: Expansion = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(c2 * e)
        self.cv1 = Conv(c1, hidden)
        self.cv2 = nn.Conv2d(c1, hidden, 1, bias=False)
        self.cv3 = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.cv4 = Conv(2 * hidden, c2)
        self.bn = batch_norm(2 * hidden)
        self.act = nn.SiLU()
        self.m = _bottlenecks(hidden, n, shortcut, g)

    def forward(self, x: Tensor) -> Tensor:
        halves = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], 1)
        return self.cv4(self.act(self.bn(halves)))


class SPP(nn.Module):
    """Spatial pyramid pooling: the input beside its max-pools of several sizes."""

    def __init__(self, c1: int, c2: int, k: Kernels = (5, 9, 13)) -> None:
        super().__init__()
        self.cv1 = Conv(c1, c1 // 2)
        self.cv2 = Conv(c1 // 2 * (len(k) + 1), c2)
        self.m = nn.ModuleList(nn.MaxPool2d(size, 1, size // 2) for size in k)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], 1))


class SPPF(nn.Module):
    """Three pools in series: for a kernel of 5, what SPP gives with 5, 9 and 13, for less work."""

    def __init__(self, c1: int, c2: int, k: Kernel = 5) -> None:
        super().__init__()
        self.cv1 = Conv(c1, c1 // 2)
        self.cv2 = Conv(c1 // 2 * 4, c2)
        self.m = nn.MaxPool2d(k, 1, k // 2)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.cv1(x)]
        for _ in range(3):
            pyramid.append(self.m(pyramid[-1]))
        return self.cv2(torch.cat(pyramid, 1))


class GhostConv(nn.Module):
    """Half the channels from a Conv, and the other half cheaply from those."""

    def __init__(
        self,
        c1: int,
        c2: int,
        k: Kernel = 1,
        s: Stride = 1,
        g: PositiveInt = 1,
        act: Activation = True,
    ) -> None:
        super().__init__()
        self.cv1 = Conv(c1, c2 // 2, k, s, g=g, act=act)
        self.cv2 = DWConv(c2 // 2, c2 // 2, 5, act=act)

    def forward(self, x: Tensor) -> Tensor:
        half = self.cv1(x)
        return torch.cat([half, self.cv2(half)], 1)


class GhostBottleneck(nn.Module):
    """Two GhostConvs plus the input. At stride 2, each path also has a depthwise Conv."""

    def __init__(self, c1: int, c2: int, k: Kernel = 3, s: Annotated[int, Field(ge=1, le=2)] = 1) -> None:
        super().__init__()
        hidden = c2 // 2

        def shrink(width: int) -> nn.Module:
            return DWConv(width, width, k, s, act=False) if s == 2 else nn.Identity()

        self.conv = nn.Sequential(GhostConv(c1, hidden), shrink(hidden), GhostConv(hidden, c2, act=False))
        self.shortcut = nn.Sequential(shrink(c1), Conv(c1, c2, act=False)) if s == 2 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.shortcut(x)


class MixConv2d(nn.Module):
    """Convolutions of several kernel sizes, each making an even share of the channels."""

    def __init__(self, c1: int, c2: int, k: Kernels = (1, 3), s: Stride = 1) -> None:
        super().__init__()
        # Channels lie evenly from 0 to just under len(k), and each goes to the kernel at its whole part.
        owners = [int(channel * (len(k) - 1e-6) / max(c2 - 1, 1)) for channel in range(c2)]
        shares = [owners.count(index) for index in range(len(k))]
        self.m = nn.ModuleList(
            nn.Conv2d(c1, share, size, s, size // 2, groups=math.gcd(c1, share), bias=False)
            for size, share in zip(k, shares, strict=True)
        )
        self.bn = batch_norm(c2)
        self.act = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(torch.cat([convolution(x) for convolution in self.m], 1)))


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

    def __init__(self, width: int, n: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.tr = nn.Sequential(*(AttentionLayer(width) for _ in range(n)))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(2).transpose(1, 2)  # (batch, pixels, channels)
        return self.tr(tokens + self.linear(tokens)).transpose(1, 2).reshape_as(x)

"""The names that a model YAML can use, and what the builder needs to know of each. A new block is one row here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from models.common import (
    C3,
    C3SPP,
    C3TR,
    SPP,
    SPPF,
    Bottleneck,
    BottleneckCSP,
    C3Ghost,
    Conv,
    CrossConv,
    DWConv,
    Focus,
    GhostBottleneck,
    GhostConv,
    MixConv2d,
    batch_norm,
)
from models.routing import Concat, Contract, Expand, max_pool, upsample, zero_pad

Arguments = Mapping[str, Any]  # the constructor's arguments by name, defaults included


@dataclass(frozen=True)
class Block:
    build: Callable[..., nn.Module]
    takes: Literal["in, out", "in, out, repeats", "in", "nothing"] = "in, out"
    """What the builder passes ahead of the row's other arguments. `out` is the row's first one, scaled."""
    channels: Callable[[list[int], Arguments], int] = lambda inputs, arguments: inputs[0]
    """The output's channels from those of the inputs, for a block that takes no `out`."""
    stride: Callable[[Arguments], float] = lambda arguments: arguments.get("stride", 1)
    """The input's side over the output's."""


BLOCKS: dict[str, Block] = {
    "Conv": Block(Conv),
    "DWConv": Block(DWConv),
    "GhostConv": Block(GhostConv),
    "CrossConv": Block(CrossConv),
    "MixConv2d": Block(MixConv2d),
    "Focus": Block(Focus, stride=lambda arguments: 2 * arguments["stride"]),
    "Bottleneck": Block(Bottleneck),
    "GhostBottleneck": Block(GhostBottleneck),
    "SPP": Block(SPP),
    "SPPF": Block(SPPF),
    "C3SPP": Block(C3SPP),
    "C3": Block(C3, takes="in, out, repeats"),
    "C3Ghost": Block(C3Ghost, takes="in, out, repeats"),
    "C3TR": Block(C3TR, takes="in, out, repeats"),
    "BottleneckCSP": Block(BottleneckCSP, takes="in, out, repeats"),
    "Concat": Block(Concat, takes="nothing", channels=lambda inputs, arguments: sum(inputs)),
    "Contract": Block(
        Contract,
        takes="nothing",
        channels=lambda inputs, arguments: inputs[0] * arguments["gain"] ** 2,
        stride=lambda arguments: arguments["gain"],
    ),
    "Expand": Block(
        Expand,
        takes="nothing",
        channels=lambda inputs, arguments: inputs[0] // arguments["gain"] ** 2,
        stride=lambda arguments: 1 / arguments["gain"],
    ),
    "nn.BatchNorm2d": Block(batch_norm, takes="in"),
    "nn.MaxPool2d": Block(
        max_pool, takes="nothing", stride=lambda arguments: arguments["stride"] or arguments["kernel"]
    ),
    "nn.Upsample": Block(upsample, takes="nothing", stride=lambda arguments: 1 / arguments["factor"]),
    "nn.ZeroPad2d": Block(zero_pad, takes="nothing"),
}

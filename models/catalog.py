"""The blocks and heads that a model YAML can name, and the functions that add your own."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from torch import nn

from models import attention, backbones, common, fusion, routing
from models.heads import DecoupledDetect, Detect, Head
from utils.errors import UserError

Takes = Literal["in, out", "in, out, repeats", "in", "nothing", "head"]
Builder = TypeVar("Builder", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class Block:
    build: Callable[..., nn.Module]
    takes: Takes = "in, out"
    """What is passed before the row's other arguments. `out` is the row's first argument, scaled."""
    builtin: bool = False
    """A built-in block has annotations for its arguments, and can be measured on an empty batch."""
    inferred: bool = False
    """Whether `takes` was read from the names of the parameters."""


def _builtin(takes: Takes, *classes: type[nn.Module]) -> dict[str, Block]:
    return {kind.__name__: Block(kind, takes, builtin=True) for kind in classes}


YOLOV5_BLOCKS = {
    **_builtin("in, out", common.Conv, common.DWConv, common.GhostConv, common.CrossConv, common.MixConv2d),
    **_builtin("in, out", common.Focus, common.Bottleneck, common.GhostBottleneck),
    **_builtin("in, out", common.SPP, common.SPPF, common.C3SPP),
    **_builtin("in, out, repeats", common.C3, common.C3Ghost, common.C3TR, common.BottleneckCSP),
    **_builtin("nothing", routing.Concat, routing.Contract, routing.Expand),
    **_builtin("head", Detect),
    "nn.BatchNorm2d": Block(common.batch_norm, "in", builtin=True),
    "nn.MaxPool2d": Block(routing.max_pool, "nothing", builtin=True),
    "nn.Upsample": Block(routing.upsample, "nothing", builtin=True),
    "nn.ZeroPad2d": Block(routing.zero_pad, "nothing", builtin=True),
}
ATTENTION_BLOCKS = {
    **_builtin("in", attention.SE, attention.ECA, attention.CBAM, attention.CoordAtt),
    **_builtin("nothing", attention.SimAM),
}
# Forks and plugins often have other code under these names, so a checkpoint records which code it needs.
EXTRA_BLOCKS = {
    **ATTENTION_BLOCKS,
    **_builtin("in", fusion.WeightedSum, fusion.WeightedConcat),
    **_builtin("in, out", backbones.Feature),
    **_builtin("head", DecoupledDetect),
    "Backbone": Block(backbones.Backbone, "in"),
}
BLOCKS = YOLOV5_BLOCKS | EXTRA_BLOCKS
REGISTERED: dict[str, Block] = {}

_INPUT_NAME = re.compile(r"c1?|c_?in|ch|ch_?in|ch[a-z]*ls?|in[cp]?|in_?(ch|pl|dim|feat)\w*|dim|planes|num_\w+")
_OUTPUT_NAME = re.compile(r"c2|(c|ch|dim)_?out|ou[cp]|out\w*|planes")


def register_block(build: Builder, name: str | None = None, takes: Takes | None = None) -> Builder:
    """Let a model YAML name this class. It also works as a decorator, and replaces a block of the same name.

    `takes` is read from the first parameters' names unless given: `(c1, c2, n)`, `(c1, c2)`, `(c1)`, or none of these.
    """
    if takes not in (None, *get_args(Takes)):
        raise UserError(f"takes is {takes!r}. Valid: 'in, out', 'in, out, repeats', 'in', 'nothing'")
    REGISTERED[name or build.__name__] = Block(build, takes or _read_takes(build), inferred=not takes)
    return build


def register_head(build: Builder, name: str | None = None) -> Builder:
    """Let the last row of a model YAML name this subclass of `models.heads.Head`."""
    if not (isinstance(build, type) and issubclass(build, Head)):
        raise UserError(f"{build.__name__} must be a subclass of models.heads.Head")
    return register_block(build, name, "head")


def find_block(name: str, registered_blocks: list[str] | None) -> Block:
    """`registered_blocks` is a checkpoint's list of the names that came from plugins, and None for a YAML."""
    if registered_blocks is not None and name in EXTRA_BLOCKS:
        block = (REGISTERED if name in registered_blocks else BLOCKS).get(name)
    else:
        block = REGISTERED.get(name) or (None if name in (registered_blocks or []) else BLOCKS.get(name))
    if not block:
        problem = "the model has its own code for this module" if name in BLOCKS else "unknown module"
        spellings = [known for known in BLOCKS | REGISTERED if known != name and known.lower() == name.lower()]
        advice = f"Did you mean '{spellings[0]}'? If not, register" if spellings else "Register"
        raise UserError(
            f"{problem}. {advice} its class with register_block or register_head in a Python file, "
            "and pass that file as --plugin (see docs/plugins.md)"
        )
    return block


def _read_takes(build: Callable[..., nn.Module]) -> Takes:
    match [name for name in inspect.signature(build).parameters if name not in ("args", "kwargs")]:
        case [_, second, *others] if _OUTPUT_NAME.fullmatch(second):
            return "in, out, repeats" if others[:1] in (["n"], ["repeats"]) else "in, out"
        case [first, *_] if _INPUT_NAME.fullmatch(first):
            return "in"
    return "nothing"

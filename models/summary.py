"""A model's size and cost, in a line for training and as a table for `python models/yolo.py`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import PositiveInt
from tabulate import tabulate
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from models.yolo import Model
from utils.command import run_command
from utils.console import say
from utils.options.base import IMGSZ_FLAG, Options, Side, Text


class SummaryOptions(Options):
    """Print a model's layers, parameters and GFLOPs."""

    cfg: Text = "yolov5s.yaml"
    """a model YAML: a file or a bundled name"""
    imgsz: Annotated[Side, IMGSZ_FLAG] = 640
    """the image side at which operations are counted"""
    nc: PositiveInt | None = None
    """the number of classes, in place of the YAML's"""


def summarize(model: Model, imgsz: int) -> str:
    """As in "Model: 25 layers, 1,872,157 parameters, 4.5 GFLOPs at 640 px"."""
    side, flops = _count_flops(model, imgsz)
    return _totals(model, side, flops)


def layer_table(model: Model, imgsz: int) -> str:
    side, flops = _count_flops(model, imgsz)
    rows = [
        [
            index,
            *map(str, row),
            "" if layer is model.head else str(model.channels[index]),
            _parameters(layer),
            count / 1e9,
        ]
        for index, (row, layer, count) in enumerate(
            zip(model.yaml["backbone"] + model.yaml["head"], model.model, flops, strict=True)
        )
    ]
    headers = "layer", "from", "repeats", "module", "arguments", "channels", "parameters", "GFLOPs"
    return f"{tabulate(rows, headers, floatfmt='.3f', intfmt=',')}\n\n{_totals(model, side, flops)}"


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    def work(options: SummaryOptions) -> None:
        say(layer_table(Model(options.cfg, nc=options.nc), options.imgsz))

    return run_command(SummaryOptions, work, arguments, program)


def _totals(model: Model, side: int, flops: list[int]) -> str:
    cost = f"{sum(flops) / 1e9:.1f} GFLOPs at {side} px"
    return f"Model: {len(model.model)} layers, {_parameters(model):,} parameters, {cost}"


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _count_flops(model: Model, imgsz: int) -> tuple[int, list[int]]:
    """The side used, and each layer's operations for one image: two for each multiply-add of a kernel or matrix."""
    stride = int(model.stride.max())
    side = -(-imgsz // stride) * stride
    counter, running = FlopCounterMode(display=False), [0]
    hooks = [layer.register_forward_hook(lambda *_: running.append(counter.get_total_flops())) for layer in model.model]
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.no_grad(), counter:
            model.eval()(next(model.parameters()).new_zeros(1, model.yaml["ch"], side, side))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return side, [after - before for before, after in pairwise(running)]

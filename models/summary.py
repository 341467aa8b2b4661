"""A model's size and cost, in a line for training and as a table for `python models/yolo.py`."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import PositiveInt
from torch import nn

from models.flops import count_flops
from models.yolo import Model
from utils.command import run_command
from utils.console import say
from utils.options.base import IMGSZ_FLAG, Options, Side, Text
from utils.reports.tables import text_table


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
    side = _whole_cells(model, imgsz)
    return _totals(model, side, count_flops(model, side))


def layer_table(model: Model, imgsz: int) -> str:
    side = _whole_cells(model, imgsz)
    flops = count_flops(model, side)
    rows = [
        [index, *row, channels or None, f"{_parameters(layer):,}", count / 1e9]
        for index, (row, channels, layer, count) in enumerate(
            zip(model.rows, model.channels, model.model, flops, strict=True)
        )
    ]
    headers = "Layer", "From", "Repeats", "Module", "Arguments", "Channels", "Parameters", "GFLOPs"
    return f"{text_table(headers, rows)}\n\n{_totals(model, side, flops)}"


def main(arguments: Sequence[str] | None = None, program: str | None = None) -> int:
    def work(options: SummaryOptions) -> None:
        say(layer_table(Model(options.cfg, nc=options.nc), options.imgsz))

    return run_command(SummaryOptions, work, arguments, program)


def _totals(model: Model, side: int, flops: list[int]) -> str:
    cost = f"{sum(flops) / 1e9:.{1 if sum(flops) >= 1e9 else 3}f} GFLOPs at {side} px"
    return f"Model: {len(model.model)} layers, {_parameters(model):,} parameters, {cost}"


def _parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _whole_cells(model: Model, imgsz: int) -> int:
    stride = int(model.stride.max())
    return math.ceil(imgsz / stride) * stride

"""The options of simulate.py."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from utils.metrics import loss_names
from utils.options.base import Flag, OneOrMore, Options, Text

MAX_CURVES = 20  # as many as have a colour of their own
MAX_POINTS = 50_000  # ten times the paper's; their cases take about 550 MB


class SimulateOptions(Options):
    """Run the box regression simulation of the DIoU paper with the losses that training uses."""

    losses: Annotated[list[Text], OneOrMore, Flag(metavar="LOSS")] = Field(
        default=["iou", "giou", "diou", "ciou", "eiou"],
        min_length=1,
        max_length=MAX_CURVES,
        description="Losses, each with any loss keys, as in alpha_ciou or eiou:alpha=2,inner_ratio=0.8. "
        f"The bases are {', '.join(loss_names())}",
    )
    points: Annotated[int, Field(ge=1, le=MAX_POINTS)] = 5000
    """Start points, with 343 cases at each; 250 give nearly the same curves"""
    alphas: Annotated[list[PositiveFloat], OneOrMore, Field(min_length=1, max_length=MAX_CURVES)] = [0.5, 1, 2, 3, 5]
    """The powers in the plot of loss and gradient against IoU"""
    project: Path = Path("runs/simulate")
    """The folder for simulations"""
    name: Text = "exp"
    """The simulation's folder in --project, numbered where it exists"""
    exist_ok: bool = False
    """Reuse the folder, replacing its results"""

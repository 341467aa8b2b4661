"""What the options of val.py, detect.py, export.py and the Python API share."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from utils.options.base import OneOrMore, Side

NmsKind = Literal["iou", "diou", "vote", "soft"]
DEFAULT_IMGSZ = 640  # for weights that do not record the size that they were trained at


def _one_or_two(sides: list[int]) -> list[int]:
    if len(sides) not in (1, 2):
        raise ValueError("give one number, or height and width")
    return sides


Sides = Annotated[list[Side], OneOrMore, AfterValidator(_one_or_two)]

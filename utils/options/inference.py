"""What the options of several commands and the Python API share."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from utils.options.base import MAX_IMAGE_SIDE, OneOrMore, Side

NmsKind = Literal["iou", "diou", "vote", "soft"]
DEFAULT_IMGSZ = 640  # for weights that do not record the size that they were trained at
MIN_TILE = 32


def _one_or_two(sides: list[int]) -> list[int]:
    if len(sides) not in (1, 2):
        raise ValueError("give one number, or height and width")
    return sides


Sides = Annotated[list[Side], OneOrMore, AfterValidator(_one_or_two)]


def _off_or_large_enough(side: int) -> int:
    if 0 < side < MIN_TILE:
        raise ValueError(f"give a tile's side in pixels, from {MIN_TILE}, or 0 for no tiles")
    return side


TileSide = Annotated[int, Field(ge=0, le=MAX_IMAGE_SIDE), AfterValidator(_off_or_large_enough)]

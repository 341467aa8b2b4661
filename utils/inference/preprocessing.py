"""How a model's images were prepared in training, and so how they are prepared by default afterwards."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from utils.boxes import round_up
from utils.checkpoints.format import Checkpoint
from utils.console import say, warn
from utils.options.base import MAX_IMAGE_SIDE
from utils.options.inference import DEFAULT_IMGSZ

Size = tuple[int, int]


class Preprocessing(NamedTuple):
    imgsz: Size | None = None  # height and width; None where the weights do not say, as YOLOv5's do not
    pixel_scale: float | None = None  # the 16-bit value that is white
    tile: int = 0  # the side of the tiles that it was trained on, in an image's own pixels; 0 for whole images

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        side, tile = (_valid_side((checkpoint.options or {}).get(key)) for key in ("imgsz", "tile"))
        return cls((side, side) if side else None, checkpoint.pixel_scale, tile)

    def size(self, asked: Sequence[int] | None, stride: int, fixed: Size | None = None) -> Size:
        """The size to run at, given one or two sides or none. `fixed` is the only one that an export takes."""
        sides = asked or self.imgsz or [DEFAULT_IMGSZ]
        return fixed or (round_up(sides[0], stride), round_up(sides[-1], stride))

    def announce_size(self, asked: Sequence[int] | None, stride: int, fixed: Size | None = None) -> Size:
        """As `size`, and print it unless it is the one that was asked for."""
        size = self.size(asked, stride, fixed)
        if not asked:
            origin = "from the weights" if self.imgsz or fixed else "the default"
            say(f"Image size: {size_text(size)} ({origin})")
        elif size != (asked[0], asked[-1]):
            reason = "takes one size" if fixed else f"takes multiples of {stride}"
            warn(f"The model {reason}, so --imgsz is {size_text(size)}")
        return size

    def announce_tile(self, asked: int | None) -> int:
        """The tiles to run with, which are printed where the weights chose them."""
        if asked is None and self.tile:
            say(f"Tiles: {self.tile} pixels (from the weights)")
        return self.tile if asked is None else asked


def _valid_side(value: object) -> int:
    return value if isinstance(value, int) and 0 < value <= MAX_IMAGE_SIDE else 0


def size_text(size: Size) -> str:
    """As --imgsz takes it."""
    return " ".join(map(str, dict.fromkeys(size)))

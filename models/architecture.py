"""The form of a model YAML. models/layers.py builds its rows."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from utils.errors import UserError, did_you_mean, explain

DEFAULT_ACTIVATION = "nn.SiLU()"
MAX_CLASSES = 100_000
MAX_ANCHORS = 64  # on one level
MAX_BLOCKS = 1_000  # repeats included; yolov5x6 has 77. Modules take memory that a count of parameters misses

IMAGE = -1  # the source of the first layer

Multiple = Annotated[float, Field(gt=0, le=100)]
Sources = int | Annotated[list[int], Field(min_length=1)]
Repeats = Annotated[int, Field(ge=1, le=MAX_BLOCKS)]
_Scalar = None | bool | int | float | str
Argument = _Scalar | list[_Scalar]


class Row(NamedTuple):
    sources: Sources
    repeats: Repeats
    block: str
    arguments: list[Argument]

    def inputs(self, index: int) -> list[int]:
        """The layers that this row reads as layer `index`. Negative sources count back from it."""
        given = self.sources if isinstance(self.sources, list) else [self.sources]
        for source in given:
            if not -max(index, 1) <= source < index:
                raise UserError(f"'from' is {source}, but must name an earlier layer")
        return [source if source >= 0 else index + source for source in given]


class Layout(BaseModel):
    """The rows alone, which can be read even from a model that we cannot build."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    backbone: Annotated[list[Row], Field(max_length=MAX_BLOCKS)]
    head: Annotated[list[Row], Field(min_length=1, max_length=MAX_BLOCKS)]

    @classmethod
    def from_values(cls, values: Mapping[str, Any], source: str) -> Self:
        try:
            layout = cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{source}: {_explain(error)}") from None
        for index, row in enumerate(layout.rows):
            try:
                row.inputs(index)
            except UserError as error:
                raise UserError(f"{label(source, index, row)}: {error}") from None
        return layout

    @property
    def rows(self) -> list[Row]:
        return self.backbone + self.head


class Architecture(Layout):
    nc: Annotated[int, Field(ge=1, le=MAX_CLASSES)]
    depth_multiple: Multiple
    width_multiple: Multiple
    channel_multiple: PositiveInt = 8
    ch: PositiveInt = 3
    activation: str = DEFAULT_ACTIVATION
    anchors: Annotated[int, Field(ge=1, le=MAX_ANCHORS)] | list[list[PositiveFloat]]
    """A count for each level, or each level's widths and heights in pixels."""
    registered_blocks: list[str] | None = None
    """In a checkpoint: the names that must come from a plugin, even where we have a block of that name."""
    module_settings: dict[str, dict[str, Any]] = {}
    """In a checkpoint: where single modules differ from what the rows build. See models/settings.py."""

    @classmethod
    def from_values(cls, values: Mapping[str, Any], source: str) -> Self:
        """Unknown keys are ignored, as in YOLOv5, unless they look like a misspelling of ours."""
        _refuse_other_families(values, source)
        absent = cls.model_fields.keys() - values.keys() - {"registered_blocks", "module_settings"}
        for key in values.keys() - cls.model_fields.keys():
            if hint := did_you_mean(str(key), absent):
                raise UserError(f"{source}: unknown key '{key}'.{hint}")
        return super().from_values(values, source)

    @field_validator("anchors", mode="before")
    @classmethod
    def _whole_count(cls, anchors: Any) -> Any:
        return round(anchors) if isinstance(anchors, float) and abs(anchors) < 1e6 else anchors

    @field_validator("anchors")
    @classmethod
    def _even_levels(cls, anchors: int | list[list[float]]) -> int | list[list[float]]:
        if isinstance(anchors, list):
            lengths = {len(level) for level in anchors}
            if len(lengths) != 1 or lengths.pop() not in range(2, 2 * MAX_ANCHORS + 1, 2):
                raise ValueError(f"each level needs the same number of width, height pairs: 1 to {MAX_ANCHORS}")
        return anchors

    @property
    def anchor_count(self) -> int:
        return self.anchors if isinstance(self.anchors, int) else len(self.anchors[0]) // 2


def label(source: str, index: int, row: Row) -> str:
    """Names a row in an error."""
    return f"{source}: layer {index} ({row.block:.40})"


def _refuse_other_families(values: Mapping[str, Any], source: str) -> None:
    advice = "Start from a detector of YOLOv5 v6 or v7, such as yolov5s.pt or yolov5s.yaml"
    match values.get("head"):
        case [*_, [_, _, _, ["nc", *others]]] if ("anchors" not in others and not values.get("anchors")) or not others:
            kind = "a model of the ultralytics package (YOLOv8 and later, or YOLOv5u), which has no anchors"
        case [*_, [_, _, "Segment", _]]:
            kind = "a segmentation model, and only boxes are supported"
            advice = "To train a detector from its weights, add a --cfg of the same size, such as yolov5s.yaml"
        case _:
            return
    raise UserError(f"{source} is {kind}. {advice}")


def _explain(error: ValidationError) -> str:
    """Describes a fault in a row or in the anchors in the file's terms. pydantic would list every union member."""
    match error.errors()[0]["loc"]:
        case ("backbone" | "head" as part, int(row), *_):
            return (
                f"row {row + 1} of {part} is not [from, repeats, module, [arguments]], "
                f"with 1 to {MAX_BLOCKS:,} repeats and plain values as arguments"
            )
        case ("anchors", _, *_):
            return f"anchors is a count from 1 to {MAX_ANCHORS}, or for each level a list of positive sizes in pixels"
    return "; ".join(explain(error, Architecture.model_fields).splitlines())

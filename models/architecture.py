"""A model YAML, checked for its form. What its rows add up to is models/plan.py's concern."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from models.activations import DEFAULT_ACTIVATION, make_activation
from utils.errors import UserError, did_you_mean, explain

MAX_CLASSES = 100_000
MAX_ANCHORS = 64  # on one level
MAX_BLOCKS = 1_000  # with every repeat counted; yolov5x6 has 77
MAX_LIST = 32  # a row's inputs, its arguments, or the values in one argument

Multiple = Annotated[float, Field(gt=0, le=100)]
_Scalar = None | bool | int | float | str
_Short = Field(max_length=MAX_LIST)


class Row(NamedTuple):
    sources: int | Annotated[list[int], Field(min_length=1, max_length=MAX_LIST)]
    repeats: Annotated[int, Field(ge=1, le=MAX_BLOCKS)]
    block: str
    arguments: Annotated[list[_Scalar | Annotated[list[_Scalar], _Short]], _Short]


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    nc: Annotated[int, Field(ge=1, le=MAX_CLASSES)]
    depth_multiple: Multiple
    width_multiple: Multiple
    channel_multiple: PositiveInt = 8
    ch: PositiveInt = 3
    activation: str = DEFAULT_ACTIVATION
    anchors: Annotated[int, Field(ge=1, le=MAX_ANCHORS)] | list[list[PositiveFloat]]
    """A count for each level, or each level's widths and heights in pixels."""
    backbone: Annotated[list[Row], Field(max_length=MAX_BLOCKS)]
    head: Annotated[list[Row], Field(min_length=1, max_length=MAX_BLOCKS)]

    @classmethod
    def from_values(cls, values: Mapping[str, Any], source: str) -> Self:
        """Keys of the user's own are passed over, as in YOLOv5, unless they look like a slip for one of ours."""
        absent = cls.model_fields.keys() - values.keys()
        for key in values.keys() - cls.model_fields.keys():
            if hint := did_you_mean(str(key), absent):
                raise UserError(f"{source}: unknown key '{key}'.{hint}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{source}: {_explain(error)}") from None

    @field_validator("activation")
    @classmethod
    def _known_activation(cls, spelling: str) -> str:
        make_activation(spelling)
        return spelling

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
    def rows(self) -> list[Row]:
        return self.backbone + self.head

    @property
    def anchor_count(self) -> int:
        return self.anchors if isinstance(self.anchors, int) else len(self.anchors[0]) // 2

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _explain(error: ValidationError) -> str:
    """A fault inside a row or among the anchors is told in the file's terms; pydantic would list every union member."""
    first = error.errors()[0]
    match first["loc"]:
        case ("backbone" | "head" as part, int(row), *_):
            return (
                f"row {row + 1} of {part} is not [from, repeats, module, [arguments]], "
                f"with 1 to {MAX_BLOCKS:,} repeats and lists of at most {MAX_LIST} plain values"
            )
        case ("anchors", _, *_):
            return f"anchors is a count from 1 to {MAX_ANCHORS}, or for each level a list of positive sizes in pixels"
    return "; ".join(explain(error, Architecture.model_fields).splitlines())

"""The IoU family of box losses: one small function for each base, one table, and the modifiers that all share.

Most bases are sums, L = 1 - IoU + penalty terms, and return only their terms. The others return L whole. A base takes
a `BoxPair`. Each further parameter with a default is a hyp key of that loss. Without a default, it asks by name for a
key of `LossSettings`, `image_size` or `running_mean`.

`--help` lists this table, so a formula that needs more than tensors' methods imports torch inside its function.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_type_hints

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeFloat,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from utils.box_pairs import EPS, Box, BoxPair
from utils.errors import UserError, did_you_mean, explain

if TYPE_CHECKING:
    from torch import Tensor

RUNNING_MEAN_MOMENTUM = 0.01
_CONTEXT = "image_size", "running_mean"  # what a formula may ask for beside hyp keys


def _iou(pair: BoxPair) -> list[Tensor]:
    return []


def _giou(pair: BoxPair) -> list[Tensor]:
    """The share of the enclosing box that is empty (arXiv 1902.09630)."""
    enclosing = pair.cw * pair.ch
    # Enclosing minus union, in an order that gives exactly 0 for nested boxes: a root would magnify any rounding.
    return [((enclosing - pair.prediction.area) - (pair.target.area - pair.intersection)) / enclosing]


def _diou(pair: BoxPair) -> list[Tensor]:
    """The distance between the centres (arXiv 1911.08287)."""
    return [pair.distance_ratio]


def _ciou(pair: BoxPair) -> list[Tensor]:
    """DIoU, and the difference in proportions, which counts for more as the overlap grows (arXiv 1911.08287)."""
    prediction, target = pair.prediction, pair.target
    v = 4 / math.pi**2 * ((target.w / target.h).atan() - (prediction.w / prediction.h).atan()) ** 2
    weight = v / (1 - pair.iou + v).clamp(min=EPS)
    return [pair.distance_ratio, weight.detach() * v]


def _eiou(pair: BoxPair) -> list[Tensor]:
    """DIoU, and the differences in width and in height (arXiv 2101.08158)."""
    return [pair.distance_ratio, (pair.dw / pair.cw) ** 2, (pair.dh / pair.ch) ** 2]


def _siou(pair: BoxPair) -> list[Tensor]:
    """A distance cost that depends on the angle between the centres, and a shape cost (arXiv 2205.12740)."""
    angle = 2 * (pair.dx * pair.dy).abs() / pair.squared_distance.clamp(min=EPS**2)
    distance = _saturate((2 - angle) * (pair.dx / pair.cw) ** 2) + _saturate((2 - angle) * (pair.dy / pair.ch) ** 2)
    return [(distance + _shape_cost(pair, pair.dw, pair.dh)) / 2]


def _shape_iou(pair: BoxPair, shape_scale: NonNegativeFloat = 0.0) -> list[Tensor]:
    """Distance and shape costs in which errors along the target's short side weigh more (arXiv 2312.17663)."""
    kw = 2 * (shape_scale * (pair.target.w / pair.target.h).log()).sigmoid()  # 2 w^s / (w^s + h^s), without overflow
    kh = 2 - kw
    distance = (kh * pair.dx**2 + kw * pair.dy**2) / pair.squared_diagonal
    return [distance, _shape_cost(pair, kh * pair.dw, kw * pair.dh) / 2]


def _mpdiou(pair: BoxPair, image_size: tuple[float, float]) -> list[Tensor]:
    """The distances between the top-left and between the bottom-right corners (arXiv 2307.07662)."""
    left, top, right, bottom = _edge_gaps(pair)
    return [(left**2 + top**2 + right**2 + bottom**2) / math.hypot(*image_size) ** 2]


def _piou(pair: BoxPair) -> list[Tensor]:
    """The gaps between the four edges, in units of the target's sides (Neural Networks 170, 2024)."""
    left, top, right, bottom = _edge_gaps(pair)
    gap = ((left.abs() + right.abs()) / pair.target.w + (top.abs() + bottom.abs()) / pair.target.h) / 4
    return [_saturate(gap**2)]


def _interpiou(pair: BoxPair) -> list[Tensor]:
    """The IoU loss of a box most of the way to the target, which overlaps it even from afar (arXiv 2507.12420)."""
    between = Box(*(goal + 0.02 * (start - goal) for start, goal in zip(pair.prediction, pair.target, strict=True)))
    return [1 - BoxPair(between, pair.target).iou]


def _log_iou(pair: BoxPair, inner_ratio: float) -> Tensor:
    """UnitBox's loss (arXiv 1608.01471)."""
    return -pair.inner_iou(inner_ratio).clamp(min=EPS).log()


def _wiou(pair: BoxPair, inner_ratio: float, running_mean: Tensor | float) -> Tensor:
    """Wise-IoU v3, which weighs ordinary boxes above both the best and the outliers (arXiv 2301.10051)."""
    iou_loss = 1 - pair.inner_iou(inner_ratio)
    outlier_degree = iou_loss.detach() / running_mean
    gain = outlier_degree / (2.7 * 1.7 ** (outlier_degree - 2.7))
    return gain * iou_loss * (pair.squared_distance / pair.squared_diagonal.detach()).exp()


def _nwd(pair: BoxPair, nwd_pixels: PositiveFloat = 12.8) -> Tensor:
    """The Wasserstein distance between the boxes seen as Gaussians, for tiny objects (arXiv 2110.13389)."""
    return _saturate(power(pair.squared_distance + (pair.dw**2 + pair.dh**2) / 4, 0.5) / nwd_pixels)


def _shape_cost(pair: BoxPair, dw: Tensor, dh: Tensor) -> Tensor:
    wider, taller = pair.prediction.w.maximum(pair.target.w), pair.prediction.h.maximum(pair.target.h)
    return _saturate(dw.abs() / wider) ** 4 + _saturate(dh.abs() / taller) ** 4


def _edge_gaps(pair: BoxPair) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Left, top, right and bottom."""
    return pair.dx - pair.dw / 2, pair.dy - pair.dh / 2, pair.dx + pair.dw / 2, pair.dy + pair.dh / 2


def _saturate(cost: Tensor) -> Tensor:
    return 1 - (-cost).exp()


@dataclass(frozen=True)
class LossFunction:
    title: str
    function: Callable[..., Any]
    is_sum: bool = True  # the function returns penalty terms, so alpha and inner_ratio apply; otherwise it returns L
    has_score: bool = True  # 1 - L says how good a box is; otherwise objectness learns the plain IoU

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The function's parameters after the pair."""
        return tuple(inspect.signature(self.function).parameters)[1:]

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Its own hyp keys. One without a default is declared by another loss."""
        names = [name for name in self.reads if name not in (*LossSettings.model_fields, *_CONTEXT)]
        own = inspect.signature(self.function).parameters
        return {name: own[name] if own[name].default is not own[name].empty else _declared(name) for name in names}

    def checked(self, key: str, value: Any) -> Any:
        """The value of one of its own keys, converted by the parameter's annotation, or else by its default's type."""
        kind, default = self.parameters[key].annotation, self.parameters[key].default
        if isinstance(kind, str):  # resolved alone, as the other annotations may name what only a type checker imports
            hints = SimpleNamespace(__annotations__={key: kind})
            kind = get_type_hints(hints, inspect.unwrap(self.function).__globals__, include_extras=True)[key]
        elif kind is inspect.Parameter.empty:
            kind = float if type(default) is int else type(default)
        if isinstance(value, bool) and not isinstance(default, bool):
            raise ValueError(f"{key}: this key is not a switch, so it takes neither true nor false")
        try:
            return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"{key}: {error.errors()[0]['msg']}, not {value!r:.80}") from None

    def takes(self, key: str) -> bool:
        """Whether this loss key has an effect."""
        for_sums = ("alpha", "inner_ratio") if self.is_sum else ()
        return key in ("iou_type", "iou_gamma", "obj_target", *for_sums, *self.reads)

    def __call__(self, pair: BoxPair, **offered: Any) -> Any:
        """The function's result. A user's function that returns the wrong kind would otherwise broadcast silently."""
        if "image_size" in self.reads and offered["image_size"] is None:
            raise UserError(f"{self.title} needs image_size=(height, width), in the units of the boxes")
        result = self.function(pair, **{name: offered[name] for name in self.reads})
        is_list = isinstance(result, list | tuple)
        if is_list != self.is_sum or any(part.shape != pair.dx.shape for part in (result if is_list else [result])):
            expected = "a list of penalty terms" if self.is_sum else "one tensor"
            raise UserError(f"The loss {self.title} must return {expected}, with a value for each pair of boxes")
        return result


BASES = {
    "iou": LossFunction("IoU", _iou),
    "giou": LossFunction("GIoU", _giou),
    "diou": LossFunction("DIoU", _diou),
    "ciou": LossFunction("CIoU", _ciou),
    "eiou": LossFunction("EIoU", _eiou),
    "siou": LossFunction("SIoU", _siou),
    "shape_iou": LossFunction("Shape-IoU", _shape_iou),
    "mpdiou": LossFunction("MPDIoU", _mpdiou),
    "piou": LossFunction("PIoU", _piou),
    "interpiou": LossFunction("InterpIoU", _interpiou),
    "log_iou": LossFunction("Log-IoU", _log_iou, is_sum=False, has_score=False),
    "wiou": LossFunction("Wise-IoU", _wiou, is_sum=False, has_score=False),
    "nwd": LossFunction("NWD", _nwd, is_sum=False),
}


class BoxLoss(NamedTuple):
    loss: Tensor  # L for each pair
    objectness: Tensor  # what the matched cell's objectness learns: detached, in [0, 1]


def box_loss(
    pair: BoxPair,
    settings: LossSettings,
    image_size: tuple[float, float] | None = None,
    running_mean: Tensor | float = 1.0,
) -> BoxLoss:
    """A base with its modifiers. Boxes and `image_size` are in pixels; `running_mean` is Wise-IoU's mean of 1 - IoU."""
    base = BASES[settings.base]
    plain = powered = result = base(pair, **dict(settings), image_size=image_size, running_mean=running_mean)
    if base.is_sum:
        iou = pair.inner_iou(settings.inner_ratio)
        plain = powered = _alpha_sum(iou, result, 1)
        if settings.alpha != 1:
            powered = _alpha_sum(iou, result, settings.alpha)

    if settings.obj_target == "iou" or not base.has_score:
        score = pair.iou
    else:
        score = 1 - (powered if settings.obj_target == "powered" else plain)

    # The focal weight (arXiv 2101.08158) carries no gradient, or it would push poor boxes away from their targets.
    loss = pair.iou.detach() ** settings.iou_gamma * powered if settings.iou_gamma else powered
    return BoxLoss(loss, score.detach().clamp(0, 1))


def _alpha_sum(iou: Tensor, terms: list[Tensor], alpha: float) -> Tensor:
    """Alpha-IoU (arXiv 2110.13675) raises each ratio, never a length."""
    return sum((power(term, alpha) for term in terms), start=1 - power(iou, alpha))


def power(values: Tensor, exponent: float) -> Tensor:
    """`values ** exponent`, with a gradient of 0 at 0, where a root's is infinite."""
    if exponent == 1:
        return values
    vanishing = values < 1e-30  # masked before the power as well as after it, because 0 x inf is NaN
    return (values.masked_fill(vanishing, 1) ** exponent).masked_fill(vanishing, 0)


def bbox_iou(
    box1: Tensor,
    box2: Tensor,
    x1y1x2y2: bool = True,
    GIoU: bool = False,  # noqa: N803
    DIoU: bool = False,  # noqa: N803
    CIoU: bool = False,  # noqa: N803
    eps: float = EPS,
    *,
    EIoU: bool = False,  # noqa: N803
    iou_type: str | None = None,
    alpha: float | None = None,
    image_size: tuple[float, float] | None = None,
    **keys: float,
) -> Tensor:
    """1 - L, (n,), of predictions `box1`, (4,) or (4, n), against targets `box2`, (n, 4). By default that is the IoU.

    One flag or `iou_type` names the loss; `alpha` and the other `keys` are as in a hyp file. A side under `eps` counts
    as `eps`. MPDIoU needs `image_size`, NWD takes boxes in pixels, and Wise-IoU's running mean is at its start, 1.
    """
    flags = {"giou": GIoU, "diou": DIoU, "ciou": CIoU, "eiou": EIoU}
    named = [name for name, chosen in flags.items() if chosen] + ([] if iou_type is None else [iou_type])
    if len(named) > 1:
        raise UserError(f"bbox_iou takes one loss, not {' and '.join(named)}")
    if box1.shape[:1] != (4,) or box2.shape[-1:] != (4,):
        shapes = f"{tuple(box1.shape)} and {tuple(box2.shape)}"
        raise UserError(f"bbox_iou takes box1 as (4,) or (4, n), and box2 as (n, 4), not {shapes}")
    values = {"iou_type": named[0] if named else "iou", **keys} | ({} if alpha is None else {"alpha": alpha})
    read = Box.from_xyxy if x1y1x2y2 else Box.from_xywh
    pair = BoxPair(read(box1.movedim(0, -1), eps), read(box2, eps))
    return 1 - box_loss(pair, LossSettings.from_values(values, "bbox_iou"), image_size).loss


def loss_names() -> list[str]:
    """The bases, registered ones included."""
    return list(BASES)


def loss_keys() -> list[str]:
    """The hyp keys that all losses share, and those that any loss declares."""
    return list(
        dict.fromkeys([*LossSettings.model_fields, *(key for base in BASES.values() for key in base.parameters)])
    )


def _declared(key: str) -> inspect.Parameter:
    for base in BASES.values():
        parameter = inspect.signature(base.function).parameters.get(key)
        if parameter and parameter.default is not parameter.empty:
            return parameter.replace(annotation=parameter.empty)
    offered = ", ".join([*LossSettings.model_fields, *_CONTEXT])
    raise UserError(f"After the pair, a loss may take {offered}; not {key}. A default makes it a new key: {key}=0.5")


def register_loss(name: str, function: Callable[..., Any], *, is_sum: bool = True) -> None:
    """Add a base that `iou_type` can name. `function(pair)` returns a list of penalty terms, each 0 or more.

    Each further parameter with a default, as in `function(pair, upper=0.95)`, becomes a hyp key of this loss.
    With `is_sum=False` it returns L itself; then the loss takes no alpha, and objectness learns the plain IoU.
    """
    if not re.fullmatch(r"(?!alpha_|focal_)[a-z][a-z0-9_]*", name):
        raise UserError(f"'{name}' cannot name a loss: use a-z, 0-9 and _, and do not begin with alpha_ or focal_")
    if name in BASES and BASES[name].function.__module__ == __name__:
        raise UserError(f"'{name}' is a built-in loss. Choose another name")
    base = LossFunction(name, function, is_sum=is_sum, has_score=is_sum)
    for key, parameter in inspect.signature(function).parameters.items():
        shared = LossSettings.model_fields.get(key)
        if shared and parameter.default not in (parameter.empty, shared.default):
            raise UserError(f"All losses share the key {key}, so {name} cannot change its default. Use another name")
    _ = base.parameters  # refuses a parameter that nothing declares
    BASES[name] = base


class Prefix(NamedTuple):
    """A prefix of `iou_type` is short for the usual value of one key."""

    key: str
    value: float


PREFIXES = {"alpha_": Prefix("alpha", 3.0), "focal_": Prefix("iou_gamma", 0.5)}  # in the order they are written


class LossSettings(BaseModel):
    """The hyp keys that choose the box loss, with the prefixes' values and the loss's own keys filled in."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    iou_type: str = "ciou"  # [alpha_][focal_]BASE
    alpha: PositiveFloat = 1.0
    iou_gamma: NonNegativeFloat = 0.0
    obj_target: Literal["base", "powered", "iou"] = "base"
    inner_ratio: PositiveFloat = 1.0

    @classmethod
    def from_values(cls, values: Mapping[str, Any], source: str = "hyp") -> Self:
        """Errors name `source`."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            faults = explain(error, cls.model_fields).splitlines()
            raise UserError("\n".join(f"{source}: {fault}" for fault in faults)) from None

    @property
    def base(self) -> str:
        """`iou_type` without its prefixes: a key of `BASES`."""
        return _split_name(self.iou_type)[1]

    @model_validator(mode="before")
    @classmethod
    def _resolve_loss(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Expand the prefixes, and check the keys that single losses declare."""
        if not isinstance(spelling := values.get("iou_type", "ciou"), str):
            return values
        spelling = spelling.strip().lower().replace("-", "_")
        prefixes, name = _split_name(spelling)
        if name not in BASES:
            spellings = [prefix + base for prefix in ("", *PREFIXES, "".join(PREFIXES)) for base in BASES]
            hint = did_you_mean(spelling[:80], spellings)
            raise ValueError(
                f"iou_type: there is no loss '{spelling:.80}'.{hint} Valid: [alpha_][focal_]BASE, with one of the "
                f"bases {', '.join(BASES)}. For a loss of your own, give its file as --plugin"
            )
        base, known = BASES[name], [*cls.model_fields, *loss_keys()]
        if unknown := [str(key) for key in values if key not in known]:
            raise ValueError(_unknown_keys(unknown, known))
        if taken := base.parameters.keys() & cls.model_fields.keys():
            raise ValueError(f"The loss {name} has a parameter {min(taken)}, which is another hyp key. Rename it")
        for key, value in values.items():
            if key not in (*cls.model_fields, *base.parameters) and value != _declared(key).default:
                raise ValueError(_unused_key(key, name))
        own = {key: base.checked(key, values.get(key, spec.default)) for key, spec in base.parameters.items()}
        shared = {key: value for key, value in values.items() if key in cls.model_fields}
        return dict(PREFIXES[prefix] for prefix in prefixes) | shared | own | {"iou_type": spelling}

    @field_validator("obj_target", mode="before")
    @classmethod
    def _ignore_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_silent_mistakes(self) -> Self:
        prefixes, name = _split_name(self.iou_type)
        changed = self.changed_keys()
        for prefix in prefixes:
            if (key := PREFIXES[prefix].key) not in changed:
                value = f"{key}: {getattr(self, key):g}"
                raise ValueError(f"'{value}' turns off the {prefix} of {self.iou_type}. Remove the key or the prefix")
        for key in changed:
            if not BASES[name].takes(key):
                raise ValueError(_unused_key(key, name))
        if self.obj_target == "powered" and not BASES[name].is_sum:
            raise ValueError(f"obj_target: {name} takes no alpha, so it has no 'powered' target. Valid: base, iou")
        return self

    def changed_keys(self) -> dict[str, Any]:
        """The loss keys, other than `iou_type`, that differ from their defaults."""
        declared = LossSettings.model_fields | BASES[self.base].parameters
        values = dict(self)
        return {key: values[key] for key, spec in declared.items() if key != "iou_type" and values[key] != spec.default}


def _unused_key(key: str, name: str) -> str:
    takers = ", ".join(other for other, base in BASES.items() if base.takes(key))
    return f"{key}: {name} does not use this key. It goes with {takers}"


def _unknown_keys(keys: list[str], known: list[str]) -> str:
    """A line for each likely misspelling of a key, and one for the rest, such as the keys of another YOLO."""
    hints = {key: did_you_mean(key[:80], known) for key in keys[:50]}
    if "giou" in hints:  # its name until YOLOv5 v3.0
        hints["giou"] = " Did you mean 'box'?"
    lines = [f"unknown key '{key}'.{hint} If not, delete it" for key, hint in hints.items() if hint]
    if foreign := [f"'{key:.80}'" for key, hint in hints.items() if not hint]:
        advice = "key {}. Delete its line" if len(foreign) == 1 else "keys {}. Delete their lines"
        simota = ". For OTA, write assigner: simota" if "loss_ota" in keys else ""
        lines.append(f"unknown {advice.format(', '.join(foreign))}{simota}. hyp/hyp.scratch-low.yaml shows all keys")
    return "\n".join(lines)


def _split_name(name: str) -> tuple[list[str], str]:
    """The prefixes and the base."""
    prefixes = []
    for prefix in PREFIXES:
        if name.startswith(prefix):
            prefixes.append(prefix)
            name = name.removeprefix(prefix)
    return prefixes, name

"""The hyp: a run's validated hyperparameters, from a YAML file and `--set`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from models.architecture import MAX_ANCHORS
from utils.errors import UserError, did_you_mean
from utils.files import user_path
from utils.metrics import BASES, PREFIXES, LossSettings, loss_keys
from utils.yaml_file import find_yaml, parse_yaml, read_yaml

_FINE_TUNING = "Leave out --hyp, as the default suits fine-tuning, or give the path to your copy of it"
_SUCCESSORS = {  # of YOLOv5's hyp files that are not bundled
    "hyp.scratch.yaml": "Its successor is hyp.scratch-low.yaml",
    "hyp.scratch-p6.yaml": "Its successor is hyp.scratch-high.yaml",
    **{f"hyp.{name}.yaml": _FINE_TUNING for name in ("finetune", "finetune_objects365", "VOC", "Objects365")},
}

AUTO: Final = "auto"
V61: Final = "v6.1"
RECIPE_KEYS = {  # that only this recipe reads
    AUTO: ("pretrained_lr", "scratch_lr", "match_focus"),
    V61: ("lr0", "lrf", "momentum", "weight_decay", "warmup_epochs", "warmup_momentum", "warmup_bias_lr"),
}

Fraction = Annotated[float, Field(ge=0, le=1)]


class Hyp(LossSettings):
    """Every hyp key with its default. hyp/hyp.auto.yaml and hyp.scratch-low.yaml say what each one means."""

    recipe: Literal["auto", "v6.1"] | None = None  # a key of one recipe implies it; None leaves it to --optimizer
    pretrained_lr: NonNegativeFloat | None = None  # None leaves it to the automatic recipe
    scratch_lr: NonNegativeFloat | None = None
    match_focus: Annotated[float, Field(ge=0, le=8)] | None = None

    lr0: NonNegativeFloat = 0.01
    lrf: NonNegativeFloat = 0.01
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.937
    weight_decay: NonNegativeFloat = 0.0005
    warmup_epochs: Annotated[float, Field(ge=0, le=1e6)] = 3.0
    warmup_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.8
    warmup_bias_lr: NonNegativeFloat = 0.1

    box: NonNegativeFloat = 0.05
    cls: NonNegativeFloat = 0.5
    cls_pw: PositiveFloat = 1.0
    obj: NonNegativeFloat = 1.0
    obj_pw: PositiveFloat = 1.0
    fl_gamma: NonNegativeFloat = 0.0
    label_smoothing: Fraction = 0.0
    assigner: str = "yolov5"
    anchor_t: Annotated[float, Field(gt=1)] = 4.0
    anchors: Annotated[float, Field(ge=0, le=MAX_ANCHORS)] | None = None  # fractional after a search

    hsv_h: Fraction = 0.015
    hsv_s: Fraction = 0.7
    hsv_v: Fraction = 0.4
    degrees: Annotated[float, Field(ge=0, le=360)] = 0.0
    translate: Fraction = 0.1
    scale: Fraction = 0.5
    shear: Annotated[float, Field(ge=0, lt=90)] = 0.0
    perspective: Annotated[float, Field(ge=0, le=0.001)] = 0.0
    flipud: Fraction = 0.0
    fliplr: Fraction = 0.5
    mosaic: Fraction = 1.0
    mixup: Fraction = 0.0
    copy_paste: Fraction = 0.0

    @classmethod
    def from_values(cls, values: Mapping[str, Any], source: str = "hyp") -> Self:
        """From a file's or a checkpoint's values. Those of v6.1 hold `iou_t`, which nothing ever read."""
        return super().from_values({key: value for key, value in values.items() if key != "iou_t"}, source)

    def updated(self, changes: Mapping[str, Any], source: str = "hyp") -> Self:
        """A validated copy. Naming `iou_type` resets the loss keys that are not named with it."""
        reset = loss_keys() if "iou_type" in changes else ()
        kept = {key: value for key, value in self.as_dict().items() if key not in reset}
        return super().from_values(kept | dict(changes), source)

    def as_dict(self) -> dict[str, Any]:
        """Plain values that load back to an equal Hyp. The keys of a recipe that it does not use are left out."""
        return self.model_dump(
            exclude={key for recipe, keys in RECIPE_KEYS.items() if recipe != self.recipe for key in keys}
        )

    def with_optimizer(self, optimizer: str | None) -> Self:
        """With its recipe settled by `--optimizer`, or else as the automatic one."""
        recipe = (self.recipe or AUTO) if optimizer is None else AUTO if optimizer == "Muon" else V61
        if self.recipe == V61 and recipe == AUTO:
            raise UserError(
                f"--optimizer Muon belongs to the automatic recipe, but the hyp has v6.1's. {_advice_to_delete(V61)}"
            )
        if self.recipe == AUTO and recipe == V61:
            raise UserError(
                f"--optimizer {optimizer} belongs to v6.1's recipe, but the hyp has the automatic one. "
                + _advice_to_delete(AUTO)
            )
        return self.updated({"recipe": recipe})

    @property
    def loss_name(self) -> str:
        """One short name for all spellings of a loss, such as `alpha_ciou` or `eiou:alpha=2,obj_target=iou`."""
        changed = self.changed_keys()
        prefixes = ""
        for prefix, (key, usual) in PREFIXES.items():
            if changed.get(key) == usual:
                prefixes += prefix
                del changed[key]
        keys = ",".join(f"{key}={_shown(value)}" for key, value in changed.items())
        return f"{prefixes}{self.base}:{keys}".removesuffix(":")

    def describe_loss(self) -> str:
        """The resolved loss, such as `Alpha-EIoU (alpha 3, obj_target base)`."""
        base, changed = BASES[self.base], self.changed_keys()
        prefixes = "".join(f"{prefix[:-1].title()}-" for prefix, (key, _) in PREFIXES.items() if key in changed)
        shown = {*changed, *base.reads, "obj_target"}
        keys = ", ".join(f"{key} {_shown(value)}" for key, value in self if key in shown)
        return f"{prefixes}{base.title} ({keys})"

    @model_validator(mode="before")
    @classmethod
    def _imply_recipe(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A rate that was chosen for one optimizer must never reach another."""
        recipe = values.get("recipe")
        for owner, keys in RECIPE_KEYS.items():
            if given := [key for key in keys if values.get(key) is not None]:
                if recipe is not None and recipe != owner and recipe in list(RECIPE_KEYS):
                    raise ValueError(
                        f"the recipe is {recipe}, but only the recipe {owner} reads {', '.join(given)}. "
                        f"Keep the keys of one recipe: {recipe} has {', '.join(RECIPE_KEYS[recipe])}"
                    )
                recipe = recipe or owner
        return values | {"recipe": recipe}

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):  # pydantic would read `alpha: true` as 1, which is no alpha at all
            raise ValueError("this key is not a switch, so it takes neither true nor false")
        return value

    @field_validator("assigner")
    @classmethod
    def _known_assigner(cls, name: str) -> str:
        if name == cls.model_fields["assigner"].default:
            return name
        from utils.assign import ASSIGNERS  # it imports torch

        known = {other.lower(): other for other in ASSIGNERS}
        if name.lower() not in known:
            raise ValueError(
                f"there is no assigner '{name:.80}'.{did_you_mean(name[:80], ASSIGNERS)} Valid: "
                f"{', '.join(ASSIGNERS)}. For an assigner of your own, give its file as --plugin"
            )
        return known[name.lower()]

    @field_validator("anchors")
    @classmethod
    def _zero_keeps_the_anchors(cls, count: float | None) -> float | None:
        if count and round(count) == 0:
            raise ValueError(f"a level needs at least one anchor, not {count}. 0 keeps the model's own")
        return count or None


def load_hyp(file: str | Path = "hyp.auto.yaml", overrides: Sequence[str] = ()) -> Hyp:
    """The defaults, then what a file lists, then overrides of the form `key=value`. A bare name may be bundled."""
    path = _find_hyp(file)
    if not (values := read_yaml(path)):  # more likely unsaved than meant, and it would train with CIoU
        raise UserError(f"{path} has no keys. Write those that differ from the defaults, such as iou_type: eiou")
    return Hyp.from_values(values, str(path)).updated(parse_overrides(overrides), "--set")


def _find_hyp(file: str | Path) -> Path:
    """YOLOv5's own paths, such as data/hyps/hyp.scratch-low.yaml, mean the bundled files."""
    path = user_path(file)
    if not path.is_file() and path.parent in map(Path, ("", "hyp", "data", "data/hyps")):
        if advice := _SUCCESSORS.get(path.name):
            raise UserError(f"YOLOv5's {path.name} is not bundled. {advice}")
        if path.parent.parts[:1] == ("data",):
            file = Path("hyp", path.name)
    return find_yaml(file, "hyp")


def parse_overrides(overrides: Sequence[str], source: str = "--set") -> dict[str, Any]:
    """`key=value` words as a mapping, with each value read as it would be in a file."""
    changes = {}
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"{source}: expected KEY=VALUE, as in iou_type=eiou, not '{override}'")
        changes[key.strip()] = parse_yaml(value, f"{source} {key}")
    return changes


def parse_loss(text: str, source: str) -> dict[str, Any]:
    """The hyp values in a name such as `eiou` or `eiou:alpha=2,box=0.1`: the reverse of `Hyp.loss_name`."""
    name, _, overrides = text.partition(":")
    return {"iou_type": name} | parse_overrides(overrides.split(",") if overrides else [], source)


def _advice_to_delete(recipe: str) -> str:
    return f"Leave out --optimizer, or delete these keys from the hyp: recipe, {', '.join(RECIPE_KEYS[recipe])}"


def _shown(value: float | str) -> str:
    return str(value).removesuffix(".0")

"""What a study varies, as the user wrote it: the words of `--losses`, or the changes in a `--design` file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from utils.errors import UserError, explain
from utils.files import user_path
from utils.hyp import parse_overrides
from utils.options.compare import MAX_ARMS, CompareOptions
from utils.yaml_file import find_yaml, read_yaml

BASELINE = "baseline"
FILE_KEYS = "hyp", "cfg", "weights"


@dataclass(frozen=True)
class ArmRequest:
    label: str
    values: dict[str, Any]  # hyp keys, training options, `edits` and `first_seed`
    source: str  # names it in an error
    changes: frozenset[str] = frozenset()  # those of the design that it has


@dataclass(frozen=True)
class Design:
    arms: list[ArmRequest]  # the baseline first
    changes: list[str] = field(default_factory=list)  # their names; none for --losses

    @property
    def combined_ticks(self) -> np.ndarray | None:
        """(changes, arms) bool. None where no arm combines changes, as each effect is then an arm's own difference."""
        if all(len(arm.changes) < 2 for arm in self.arms):
            return None
        return np.array([[change in arm.changes for arm in self.arms] for change in self.changes])


class _DesignFile(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    combine: Literal["alone", "cumulative", "all"] = "alone"
    baseline: dict[str, Any] | None = None
    changes: Annotated[dict[str, Any], Field(min_length=1)]


def read_design(options: CompareOptions) -> Design:
    return _from_file(find_yaml(options.design, "designs")) if options.design else _from_words(options.losses)


def _from_words(words: Sequence[str]) -> Design:
    file_names = Counter(Path(word).name for word in words)
    arms = []
    for word in words:
        source = f"--losses {word}"
        match = None if user_path(word).is_file() else re.fullmatch(r"(.*?):(\s*[\w-]+\s*=.*)", word, re.DOTALL)
        head, overrides = match.groups() if match else (word, "")
        is_file = Path(head).suffix.lower() in (".yaml", ".yml")
        if not is_file and not match:
            head, _, overrides = word.partition(":")
        values: dict[str, Any] = {"hyp" if is_file else "iou_type": head}
        for override in re.split(r",(?=\s*[\w-]+\s*=)", overrides) if overrides else []:  # a list keeps its commas
            ((key, value),) = _spelled(parse_overrides([override], source)).items()
            if key in values:
                raise UserError(f"{source}: {key} is given twice")
            values[key] = value
        is_unique_file = is_file and not overrides and file_names[Path(word).name] == 1
        arms.append(ArmRequest(Path(word).name if is_unique_file else word, values, source))
    return Design(arms)


def _from_file(path: Path) -> Design:
    try:
        file = _DesignFile.model_validate(read_yaml(path))
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error, _DesignFile.model_fields)}") from None
    for name, values in file.changes.items():
        if not isinstance(values, dict) or not values:
            raise UserError(f"{path}: the change '{name}' needs keys and values, as in EIoU: {{iou_type: eiou}}")
        if not name.strip() or " + " in name:
            raise UserError(f"{path}: a change needs a name without ' + ', which joins the changes of an arm")
        if name == BASELINE:
            raise UserError(f"{path}: '{BASELINE}' is not a change. Put it beside 'changes', and not under it")
    names = list(file.changes)
    if (count := 2 ** min(len(names), 30) if file.combine == "all" else len(names) + 1) > MAX_ARMS:
        raise UserError(f"{path}: its changes make {count:,} arms or more, and a study may have {MAX_ARMS}")
    groups: Sequence[Sequence[str]]
    if file.combine == "all":
        groups = [group for size in range(len(names) + 1) for group in combinations(names, size)]
    else:
        groups = [[], *(names[0 if file.combine == "cumulative" else end : end + 1] for end in range(len(names)))]

    baseline = _located(file.baseline or {}, path.parent)
    changes = {name: _located(values, path.parent) for name, values in file.changes.items()}
    arms = []
    for group in groups:
        label = " + ".join(group) or BASELINE
        values = _combined(baseline, {name: changes[name] for name in group}, path)
        arms.append(ArmRequest(label, values, f"{path}: {label}", frozenset(group)))
    return Design(arms, names)


def _combined(baseline: dict[str, Any], changes: dict[str, dict[str, Any]], path: Path) -> dict[str, Any]:
    """Edits add up. Any other key may come from one change only, or a tick would stand for a change that is undone."""
    values, owners = dict(baseline), dict[str, str]()
    for name, change in changes.items():
        for key, value in change.items():
            if key != "edits" and owners.setdefault(key, name) != name:
                raise UserError(
                    f"{path}: '{owners[key]}' and '{name}' both set {key}, so they cannot be combined. "
                    "Compare them with 'combine: alone'"
                )
            values[key] = values.get(key, []) + value if key == "edits" else value
    return values


def _located(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The files that a design names are looked for beside it first."""

    def beside(name: Any) -> Any:
        return str(folder / name) if isinstance(name, str) and (folder / name).is_file() else name

    values = _spelled(values)
    values |= {key: beside(values[key]) for key in FILE_KEYS if key in values}
    return values | ({"edits": list(map(beside, values["edits"]))} if "edits" in values else {})


def _spelled(values: dict[str, Any]) -> dict[str, Any]:
    """In one spelling: an option may be written as its flag is, and a single edit needs no list."""
    values = {str(key).replace("-", "_"): value for key, value in values.items()}
    values = {{"img": "imgsz", "batch": "batch_size"}.get(key, key): value for key, value in values.items()}
    values |= {key: "" for key in FILE_KEYS if key in values and values[key] is None}
    return values | ({"edits": [values["edits"]]} if not isinstance(values.get("edits", []), list) else {})

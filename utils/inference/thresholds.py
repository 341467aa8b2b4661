"""A confidence threshold for each class: the file that val.py writes, and that detect.py and the Python API apply."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from utils.errors import UserError, did_you_mean
from utils.files import user_path
from utils.options.base import Fraction
from utils.yaml_file import read_yaml

_THRESHOLD: TypeAdapter[float] = TypeAdapter(Fraction)


def read_thresholds(file: str | Path) -> dict[str, float]:
    """By class name."""
    if not (path := user_path(file)).is_file():
        raise UserError(f"There is no file {path}. val.py and train.py write thresholds.yaml into their run folders")
    if not (values := read_yaml(path, as_text=True)):
        raise UserError(f"{path}: expected a line such as 'person: 0.4' for each class")
    return {name: _checked(value, name, path) for name, value in values.items()}


def class_thresholds(values: Mapping[Any, Any], names: Sequence[str], default: float, source: str) -> list[float]:
    """One for each of `names`, from `values` by class name or number. Classes that are left out get `default`.

    As everywhere, letter case counts only where it tells two classes apart.
    """
    classes_of: dict[str | int, list[int]] = {index: [index] for index in range(len(names))}
    folded: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        classes_of.setdefault(name, []).append(index)
        folded.setdefault(name.casefold(), []).append(index)

    thresholds: dict[int, float] = {}
    for key, value in values.items():
        if not (classes := classes_of.get(key) or (isinstance(key, str) and folded.get(key.casefold()))):
            raise UserError(f"{source}: there is no class named {key!r}.{did_you_mean(str(key), names)}")
        if thresholds.keys() & classes:
            raise UserError(f"{source}: the class {key!r} is given twice")
        thresholds |= dict.fromkeys(classes, _checked(value, key, source))
    return [thresholds.get(index, default) for index in range(len(names))]


def _checked(value: Any, key: str | int, source: str | Path) -> float:
    try:
        return _THRESHOLD.validate_python(value)
    except ValidationError:
        raise UserError(f"{source}: {key!r} needs a number from 0 to 1, such as 0.25, not {value!r:.80}") from None

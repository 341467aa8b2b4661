"""A confidence threshold for each class: the file that val.py writes, and that detect.py and the Python API apply."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from utils.errors import UserError, did_you_mean
from utils.files import user_path
from utils.inference.classes import ClassMap
from utils.options.base import Fraction
from utils.yaml_file import read_yaml

_THRESHOLD: TypeAdapter[float] = TypeAdapter(Fraction)
_RENAMING_HINT = " If that is a dataset's name for it, give detect.py that --data, or set `names` in the Python API"


def read_thresholds(file: str | Path) -> dict[str, float]:
    """By class name."""
    if not (path := user_path(file)).is_file():
        raise UserError(f"There is no file {path}. val.py and train.py write thresholds.yaml into their run folders")
    if not (values := read_yaml(path, as_text=True)):
        raise UserError(f"{path}: expected a line such as 'person: 0.4' for each class")
    return {name: _checked(value, name, path) for name, value in values.items()}


def class_thresholds(
    values: Mapping[Any, Any], classes: ClassMap, model_names: Sequence[str], default: float, source: str
) -> list[float]:
    """One for each of `classes`, from `values` by class name or number. Classes that are left out get `default`.

    A renamed class also goes by the model's name for it. As everywhere, letter case counts only where it tells two
    classes apart.
    """
    names = classes.names
    numbers_of: dict[Any, list[int | None]] = {index: [index] for index in range(len(names))}
    folded: dict[str, list[int | None]] = {}
    for spellings, places in (model_names, classes.numbers), (names, range(len(names))):  # the second wins
        pairs = list(zip(spellings, places, strict=True))
        numbers_of |= _grouped(pairs)
        folded |= _grouped((name.casefold(), number) for name, number in pairs)

    thresholds: dict[int | None, float] = {}
    for key, value in values.items():
        if not (numbers := numbers_of.get(key) or (isinstance(key, str) and folded.get(key.casefold()))):
            hint = did_you_mean(str(key), names) or _RENAMING_HINT
            raise UserError(f"{source}: there is no class named {key!r}.{hint}")
        if (thresholds.keys() & numbers) - {None}:
            raise UserError(f"{source}: the class {key!r} is given twice")
        thresholds |= dict.fromkeys(numbers, _checked(value, key, source))
    return [thresholds.get(index, default) for index in range(len(names))]


def _grouped(pairs: Iterable[tuple[str, int | None]]) -> dict[str, list[int | None]]:
    groups: dict[str, list[int | None]] = {}
    for name, number in pairs:
        groups.setdefault(name, []).append(number)
    return groups


def _checked(value: Any, key: str | int, source: str | Path) -> float:
    try:
        return _THRESHOLD.validate_python(value)
    except ValidationError:
        raise UserError(f"{source}: {key!r} needs a number from 0 to 1, such as 0.25, not {value!r:.80}") from None

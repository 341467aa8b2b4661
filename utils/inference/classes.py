"""Giving a model's classes the numbers and names that a dataset has for them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from utils.checkpoints.classes import match_classes
from utils.console import say
from utils.errors import UserError
from utils.wording import counted

_NAMES_SHOWN = 5


class ClassMap(NamedTuple):
    names: Sequence[str]
    numbers: Sequence[int | None]  # for each of the model's classes, its place in `names`; None leaves it out
    merged: Sequence[str] = ()  # the model's names, where --single-cls makes one class of them all

    @classmethod
    def in_order(cls, names: Sequence[str]) -> Self:
        """Each of the model's classes keeps its number."""
        return cls(names, range(len(names)))


def map_classes(own: Sequence[str], names: Sequence[str], data: str | Path) -> ClassMap:
    """Match the model's `own` classes by name. One of the two lists must be found whole in the other."""
    numbers = match_classes(own, names)
    if len(own) == len(names) and (renamed := sorted({*range(len(own))} - {*numbers, *numbers.values()})):
        say(f"Matched by number, since the weights name them differently: {_some([names[index] for index in renamed])}")
        numbers |= {index: index for index in renamed}
    unknown = [name for index, name in enumerate(names) if index not in numbers.values()]
    unused = [name for index, name in enumerate(own) if index not in numbers]
    if unknown and unused:
        raise UserError(
            f"The classes differ: the weights lack {_some(unknown)}, and {data} lacks {_some(unused)}. "
            "Pass the --data that these weights were trained on. val.py --single-cls scores the boxes alone"
        )
    if unknown:
        say(f"The weights lack {counted(len(unknown), 'class')} of {data}, and never find {_some(unknown)}")
    elif unused:
        say(f"Left out {counted(len(unused), 'class')} of the weights that {data} lacks: {_some(unused)}")
    if any(old != new for old, new in numbers.items()):
        say(f"Classes are matched by name, and numbered as in {data}")
    return ClassMap(names, [numbers.get(index) for index in range(len(own))])


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"'{name}'" for name in names[:_NAMES_SHOWN]) + rest

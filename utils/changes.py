"""The one check of whether settings changed, for resumed runs, studies and searches."""

from collections.abc import Callable, Mapping
from typing import Any


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """A key that is absent counts as None."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def describe_changes(
    before: Mapping[str, Any], after: Mapping[str, Any], name: Callable[[str], str] = str
) -> list[str]:
    """A line for each change, such as "--epochs was 2, and is now 3" where `name` is `flag_of`."""
    return [f"{name(key)} was {before.get(key)}, and is now {after.get(key)}" for key in changed_keys(before, after)]

"""The one rule by which the class names of weights and of a dataset are matched."""

from collections.abc import Sequence


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[int, int]:
    """Maps the index of each of `names` to its index in `known`, where it has one. No index is used twice.

    Equal names are matched first, and then names that differ only in letter case. Repeated names pair up in order.
    """
    matches: dict[int, int] = {}
    for spell in str, str.casefold:
        taken = set(matches.values())
        free: dict[str, list[int]] = {}
        for index in reversed(range(len(known))):
            if index not in taken:
                free.setdefault(spell(known[index]), []).append(index)
        for index, name in enumerate(names):
            if index not in matches and (candidates := free.get(spell(name))):
                matches[index] = candidates.pop()
    return dict(sorted(matches.items()))

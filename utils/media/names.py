"""File names for results: safe whatever they are made from, and never shared by two sources."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

MAX_NAME_BYTES = 150
MAX_STEM_BYTES = 225  # leaves room for two suffixes and the numbers of a frame and a crop, within the usual 255


def safe_name(text: str) -> str:
    """`text` as one file name that is valid on every system, and leads nowhere else."""
    name = text.encode(errors="replace")[-MAX_NAME_BYTES:].decode(errors="ignore")
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[. ]|[. ]$', "_", name)
    is_device = re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", name, re.IGNORECASE)  # on Windows
    return f"_{name}" if is_device or not name else name


def short_stem(stem: str) -> str:
    """A file's own stem, cut at its end if the names of its results would be too long."""
    encoded = os.fsencode(stem)
    return stem if len(encoded) <= MAX_STEM_BYTES else encoded[:MAX_STEM_BYTES].decode(errors="ignore")


def unique_names(names: Iterable[PurePath]) -> list[PurePath]:
    """A name that is taken, in any letter case, gains -2, -3, ... before its suffix."""
    unique, uses = [], Counter[str]()
    for wanted in names:
        name = wanted
        while uses[_key(name)]:
            uses[_key(wanted)] += 1
            name = wanted.with_stem(f"{wanted.stem}-{uses[_key(wanted)]}")
        uses[_key(name)] += 1
        unique.append(name)
    return unique


def unique_stems(names: Sequence[PurePath], videos: Iterable[PurePath]) -> list[str]:
    """Each of the unique `names` without its suffix, or with it where that tells it apart: 1.jpg beside 1.png.

    The frames of the `videos` are numbered, so clip_7.jpg keeps its suffix too beside clip.mp4.
    """
    uses = Counter(_key(spelling) for name in names for spelling in (name, name.with_suffix("")))
    numbered = {_key(spelling) for name in videos for spelling in (name, name.with_suffix(""))}

    def is_ambiguous(stem: str) -> bool:
        return uses[stem] > 1 or (without_number(stem) != stem and without_number(stem) in numbered)

    return [(name if is_ambiguous(_key(name.with_suffix(""))) else name.with_suffix("")).as_posix() for name in names]


def without_number(stem: str) -> str:
    """`clip` for `clip_7`: frames and crops are numbered so."""
    return re.sub(r"_\d+$", "", stem)


def _key(name: PurePath) -> str:
    return name.as_posix().casefold()

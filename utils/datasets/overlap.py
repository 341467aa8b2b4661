"""Finding the images that two splits share: the same file, or a copy of it under any name."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from utils.media.images import read_checksum

Checksums = Mapping[str, int]  # by path


def file_digest(path: str | Path) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums_of(files: Iterable[str]) -> Checksums:
    checksums = {}
    for path in files:
        with suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
            checksums[path] = read_checksum(file)
    return checksums


def common_images(first: Checksums, second: Checksums) -> dict[str, str]:
    """Each image of `first` that is in `second` too, with its path there. Only files of equal checksum are read."""
    candidates = defaultdict(list)
    for file, checksum in second.items():
        candidates[checksum].append(file)
    digest = cache(file_digest)

    @cache
    def by_digest(checksum: int) -> dict[str, str]:
        return {digest(file): file for file in candidates[checksum]}

    pairs: Iterable[tuple[str, str | None]] = (
        (file, file if file in second else by_digest(checksum).get(digest(file)))
        for file, checksum in first.items()
        if checksum in candidates
    )
    return {file: twin for file, twin in pairs if twin}

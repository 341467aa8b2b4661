"""Downloading or generating a dataset that is not there yet. It appears whole or not at all."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from utils.console import say
from utils.datasets.description import Description
from utils.datasets.locations import Locator, as_path, candidates, short_digest
from utils.datasets.shapes import generate_shapes
from utils.errors import UserError

_URL = re.compile(r"https?://[^\s\[\]]+")


def provide(description: Description, splits: Sequence[str]) -> Locator:
    """Find the files of `splits`, after fetching or making the dataset if need be. One that exists is left alone."""
    locator = description.locator()
    missing = [entry for entry in description.entries(splits) if not locator.find(entry)]
    if not missing or not (description.download or description.generate):
        return locator
    if not all(map(_URL.fullmatch, description.download)):
        try:
            locator.require(missing[0])
        except UserError as error:
            raise UserError(f"{error}\n'download' holds a script, which is never run: only URLs are followed") from None
    if description.generate not in (None, "shapes"):
        raise UserError(f"{description.file}: 'generate' can only be 'shapes', not '{description.generate}'")

    home = locator.home
    if locator.roots != [home] and any(map(locator.find, description.entries())):
        return locator  # the user's own copy lacks a part; a second copy elsewhere would hide that
    home.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(home.with_name(f".{home.name}.lock")):  # ranks and studies start at the same moment
        if not home.exists() or not any(home.iterdir()):
            with tempfile.TemporaryDirectory(prefix=f".{home.name}.", dir=home.parent) as scratch:
                staged = Path(scratch, home.name)
                if description.generate:
                    say(f"Generating the shapes dataset in {home}")
                    generate_shapes(staged)
                else:
                    staged = _fetch(description, missing[0], staged, home)
                if home.exists():
                    home.rmdir()
                staged.rename(home)
    return description.locator()


def _fetch(description: Description, entry: str, staged: Path, home: Path) -> Path:
    """Unpack the archives into `staged`, and return the folder there that holds `entry`."""
    from utils.downloads import download, unpack

    staged.mkdir()
    for url in description.download:
        archive = home.with_name(f"{short_digest([url])}-{as_path(urlsplit(url).path).name[-80:]}")
        fetched_by_hand = archive.exists()  # a failed download asks for that
        download(url, archive)
        try:
            unpack(archive, staged)
        finally:
            if not fetched_by_hand:
                archive.unlink()
    for root in (staged, *sorted(staged.iterdir())):  # most archives wrap everything in one folder
        if any(path.is_relative_to(staged) and path.exists() for path in candidates(root, entry)):
            return root
    raise UserError(f"{description.file}: the download does not hold '{entry}'")

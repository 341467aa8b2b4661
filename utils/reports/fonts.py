"""Finding a font that has a text's glyphs. ASCII, the usual case, imports no matplotlib and searches nothing."""

import string
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from utils.console import warn

_SPECIAL_STYLES = ("bold", "italic", "oblique", "light", "thin", "black", "condensed", "serif", "mono")
_ASCII = frozenset(string.ascii_letters + string.digits + string.punctuation + " ")
_UNUSABLE = ("lastresort", "coloremoji")  # placeholders for every character; bitmaps of one size


def font_file(text: str) -> Path:
    """DejaVu Sans where it can show `text`; otherwise the plainest installed font that shows the most of it."""
    return _default_font() if text.isascii() else _best_font(_visible(text) - _ASCII)


def can_show(text: str) -> bool:
    """Whether `font_file(text)` has every glyph of `text`."""
    return text.isascii() or not _missing(font_file(text), _visible(text))


def _visible(text: str) -> frozenset[str]:
    return frozenset(character for character in text if character.isprintable())


@cache
def _default_font() -> Path:
    return Path(str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")))


@cache
def _best_font(characters: frozenset[str]) -> Path:
    """For `characters` and ASCII, so that a caption's digits cause no new search."""
    characters |= _ASCII
    if not _missing(_default_font(), characters):
        return _default_font()
    missing = {font: _missing(font, characters) for font in (_default_font(), *_installed_fonts())}
    if frozenset.intersection(*missing.values()):
        _advise_once()
    foreign = missing[_default_font()]  # these come first: a font for one script may lack Latin letters
    return min(missing, key=lambda font: (len(missing[font] & foreign), len(missing[font])))


def _missing(font: Path, characters: frozenset[str]) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    try:
        face = FT2Font(str(font))
    except (OSError, RuntimeError):  # a damaged or unreadable font has nothing for us
        return characters
    return frozenset(one for one in characters if not (face.scalable and face.get_char_index(ord(one))))


@cache
def _installed_fonts() -> list[Path]:
    """Upright sans-serif faces first, judged by their file names."""
    from matplotlib.font_manager import findSystemFonts

    fonts = [Path(name) for name in sorted(findSystemFonts())]
    fonts = [font for font in fonts if not any(word in font.stem.lower() for word in _UNUSABLE)]
    return sorted(fonts, key=lambda font: sum(word in font.stem.lower() for word in _SPECIAL_STYLES))


@cache
def _advise_once() -> None:
    warn("No installed font can show some of the names in pictures. Install one for their script, such as Noto Sans")

"""The one rule for finding and decoding images: upright by EXIF, alpha dropped, RGB uint8 (height, width, 3)."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from utils.errors import UserError, require_extra
from utils.media.listing import HEIC_SUFFIXES, list_files

IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"),
    *(HEIC_SUFFIXES if find_spec("pillow_heif") else ()),
)
FIRST_PAGE_ONLY = "images with several pages, of which only the first is read"
MAX_PIXELS = 170_000_000  # half a gigabyte once decoded, and just under the count at which Pillow gives up

_OTHER_FORMATS = ("PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")  # not all of Pillow's: it hands EPS to Ghostscript
_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_HEIC_BRANDS = (b"ftypheic", b"ftypheix")
_REDUCTIONS = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
_SENSOR_BITS = (8, 10, 12, 14, 16)
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, RuntimeError, struct.error, cv2.error)

# EXIF orientation: whether to swap the axes, and then the steps along rows and columns.
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Header(NamedTuple):
    size: tuple[int, int]  # upright height and width
    deep: bool  # whether a value has more than 8 bits
    multipage: bool
    checksum: int


def list_images(folder: str | Path) -> list[str]:
    """Sorted absolute paths of the images in `folder` and below, without hidden files and system folders."""
    return list_files(folder, IMAGE_SUFFIXES)


def read_header(path: str | Path) -> Header:
    with _reporting(path), open(path, "rb") as file:  # noqa: PTH123
        checksum = read_checksum(file)
        picture = _open(file)
        if picture.format == "JPEG":
            return Header(_upright_size(picture), False, False, checksum)
        return Header(_upright_size(picture), _is_deep(picture), getattr(picture, "is_animated", False), checksum)


def read_checksum(file: BinaryIO) -> int:
    """Of the file's length and first bytes. It tells most images apart without another read from the disk."""
    return os.fstat(file.fileno()).st_size << 32 | zlib.crc32(file.read(2048))


def read_image(
    path: str | Path,
    at_least: tuple[int, int] | None = None,
    size: tuple[int, int] | None = None,
    pixel_scale: float | None = None,
) -> np.ndarray:
    """Decode a file by its content, whatever its suffix.

    With `at_least`, a JPEG comes at 1/2, 1/4 or 1/8 of its size where that is exact and no smaller. `size` is the
    result of an earlier `read_header`, so the header is not read again. `pixel_scale` is the value that becomes white
    in an image of more than 8 bits; without it, each such image is scaled by itself.
    """
    with _reporting(path), open(path, "rb") as file:  # noqa: PTH123
        size = size or _upright_size(_open(file))
        if _is_jpeg(file):
            return _decode_jpeg(file.read(), size, at_least or size)
        return _checked(_to_rgb(_pixels(_open(file)), pixel_scale), size)


def read_pixel_scale(path: str | Path) -> float | None:
    """The scale that this image would get by itself. None where it needs none."""
    with _reporting(path), open(path, "rb") as file:  # noqa: PTH123
        return _own_scale(_colours(_pixels(_open(file))))


def to_rgb(image: np.ndarray | Image.Image, pixel_scale: float | None = None) -> np.ndarray:
    """An image in memory, by the same rule. An array is gray, RGB or RGBA, with its channels last or first."""
    with _reporting(getattr(image, "filename", "") or "The image"):
        if isinstance(image, Image.Image):
            _check_pixel_count(image)
            return _to_rgb(_pixels(image), pixel_scale)
        channels_first = image.ndim == 3 and image.shape[0] <= 4 < image.shape[2]
        return _to_rgb(image.transpose(1, 2, 0) if channels_first else image, pixel_scale)


def write_image(path: str | Path, rgb: np.ndarray) -> None:
    """Save in the format that the suffix names."""
    path = Path(path)
    suffix = ".jpg" if path.suffix.lower() in (".jfif", ".mpo") else path.suffix
    if suffix.lower() in HEIC_SUFFIXES:
        require_extra("heic", "pillow_heif")
        from pillow_heif import from_pillow

        return from_pillow(Image.fromarray(rgb)).save(path, quality=90, enc_params={"preset": "ultrafast"})
    if suffix.lower() == ".avif":  # OpenCV 4 has no writer for it
        return Image.fromarray(rgb).save(path, quality=90, speed=10)
    if not cv2.haveImageWriter(f"image{suffix}"):
        raise UserError(f"{path}: cannot write images of this kind. Use .jpg or .png")
    # cv2.imwrite would hide a full disk, and fails on Windows with names outside the code page.
    encoded, content = cv2.imencode(suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    if not encoded:
        raise UserError(f"{path}: this format cannot hold an image of {rgb.shape[1]}x{rgb.shape[0]} pixels")
    path.write_bytes(content.data)


@contextmanager
def _reporting(source: str | Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UserError(f"{source}: an image may have at most {MAX_PIXELS:,} pixels. Shrink or tile it") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{source}: damaged, or not a JPEG, {', '.join(_OTHER_FORMATS)} image") from None
    except _DECODING_ERRORS as error:
        raise UserError(f"{source}: cannot read the image: {getattr(error, 'strerror', None) or error}") from None


def _is_jpeg(file: BinaryIO) -> bool:
    file.seek(0)
    start = file.read(len(_JPEG_START))
    if not start:
        raise ValueError("the file is empty")
    file.seek(0)
    return start == _JPEG_START


def _open(file: BinaryIO) -> Image.Image:
    picture = JpegImageFile(file) if _is_jpeg(file) else _open_other(file)
    _check_pixel_count(picture)
    return picture


def _open_other(file: BinaryIO) -> Image.Image:
    is_heic = file.read(12)[4:] in _HEIC_BRANDS
    file.seek(0)
    if not is_heic:
        return Image.open(file, formats=_OTHER_FORMATS)
    try:
        require_extra("heic", "pillow_heif")
    except UserError as error:
        raise ValueError(f"it is HEIC. {error}") from None
    from pillow_heif import HeifImageFile

    return HeifImageFile(file)


def _check_pixel_count(picture: Image.Image) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _orientation(picture: Image.Image) -> tuple[bool, int, int]:
    """Not `getexif`, which decodes a whole PNG and, unlike OpenCV, obeys XMP. Pillow turns a TIFF by itself."""
    if "exif" not in picture.info:
        return _ORIENTATIONS[1]
    exif = Image.Exif()
    try:
        exif.load(picture.info["exif"])
        return _ORIENTATIONS[exif[ExifTags.Base.Orientation]]
    except (KeyError, *_DECODING_ERRORS):  # broken metadata does not spoil the pixels
        return _ORIENTATIONS[1]


def _upright_size(picture: Image.Image) -> tuple[int, int]:
    swapped, _, _ = _orientation(picture)
    return picture.size if swapped else (picture.height, picture.width)


def _checked(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] != tuple(size):
        raise ValueError("its size has changed since its header was read. Was it replaced during the run?")
    return image


def _decode_jpeg(content: bytes, size: tuple[int, int], at_least: tuple[int, int]) -> np.ndarray:
    height, width = size
    # A side that does not divide is padded, which would shift the picture against its labels by up to a pixel.
    exact = (n for n in _REDUCTIONS if height % n == width % n == 0)
    factor = next((n for n in exact if height >= n * at_least[0] and width >= n * at_least[1]), 1)
    # Despite their names the reduction flags hold only the scale, and combine with any colour order.
    flags = cv2.IMREAD_COLOR_RGB | _REDUCTIONS.get(factor, 0)
    image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if image is None and not _lacks_data(body := content.rstrip(b"\0")):  # some cameras leave out the end marker
        content = body + _JPEG_END
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if image is None or _is_cut_short(content, image):
        raise ValueError("the JPEG is truncated or damaged")
    if image.shape[:2] == (height // factor, width // factor):
        return image
    return _checked(_to_rgb(_pixels(_open(io.BytesIO(content)))), size)  # OpenCV overlooks some unusual EXIF blocks


def _is_cut_short(content: bytes, image: np.ndarray) -> bool:
    """libjpeg takes the zeros of an unfinished copy for data, and after an early end marker leaves the rest gray."""
    body = content.rstrip(b"\0")
    if len(body) < len(content) and not body.endswith(_JPEG_END):
        return _lacks_data(body)
    has_gray_corner = any(image[row, column].tolist() == [128] * 3 for row in (0, -1) for column in (0, -1))
    return has_gray_corner and _lacks_data(content[: content.rfind(_JPEG_END)])


def _lacks_data(body: bytes) -> bool:
    """Bytes inserted before the end marker change the pixels only if the decoder needed more data."""
    pixels = []
    for filler in (b"", b"\x55" * 256):
        picture = JpegImageFile(io.BytesIO(body + filler + _JPEG_END))
        if not picture.info.get("progressive"):  # whose last bytes hold the finest detail
            picture.draft("L", (1, 1))
        pixels.append(picture.tobytes())
    return pixels[0] != pixels[1]


def _pixels(picture: Image.Image) -> np.ndarray:
    """Upright, at the depth that they are stored in."""
    swapped, row_step, column_step = _orientation(picture)
    if _has_deep_colour(picture):
        pixels = _decode_deep_colour(picture.fp)  # type: ignore[attr-defined]
    elif picture.mode == "RGB" or _is_deep(picture):
        pixels = np.array(picture)
    else:
        pixels = np.array(picture.convert("RGBA" if picture.has_transparency_data else "RGB"))
    return (pixels.swapaxes(0, 1) if swapped else pixels)[::row_step, ::column_step]


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F")) or _has_deep_colour(picture)


def _has_deep_colour(picture: Image.Image) -> bool:
    """Of 16-bit colour Pillow keeps only the high bytes, which leaves 12-bit data nearly black."""
    tiles = getattr(picture, "tile", None)  # how the file stores the pixels, until they are loaded
    return picture.format in ("PNG", "TIFF") and picture.mode in ("RGB", "RGBA") and ";16" in str(tiles)


def _decode_deep_colour(file: BinaryIO) -> np.ndarray:
    file.seek(0)
    pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is truncated or damaged")
    return pixels[..., 2::-1] if pixels.ndim == 3 else pixels


def _colours(pixels: np.ndarray) -> np.ndarray:
    """(height, width, 1 or 3), without alpha."""
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size or pixels.dtype.kind not in "buif":
        raise ValueError(f"expected numbers as (height, width, 1 to 4 channels), not {pixels.dtype} {pixels.shape}")
    colours = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    if colours.dtype != np.uint8 and not 0 <= colours.min() <= float(colours.max()) < 2 ** _SENSOR_BITS[-1]:
        raise ValueError(f"its values run from {colours.min():g} to {colours.max():g}. Scale them to 0-255")
    return colours


def _to_rgb(pixels: np.ndarray, pixel_scale: float | None = None) -> np.ndarray:
    colours = _colours(pixels)
    if _holds_fractions(colours):
        colours = np.rint(colours.clip(0, 1) * np.float32(255)).astype(np.uint8)
    elif colours.dtype != np.uint8 and (white := pixel_scale or _own_scale(colours)):
        colours = (colours * np.float32(256 / (white + 1))).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(colours if colours.shape[2] == 3 else colours.repeat(3, axis=2))


def _holds_fractions(colours: np.ndarray) -> bool:
    return colours.dtype.kind in "bf" and colours.max() < 1.5  # resampling overshoots 1 a little


def _own_scale(colours: np.ndarray) -> float | None:
    """White at the smallest usual sensor depth that holds the brightest 3x3 patch. Stuck pixels and lines fill none."""
    if colours.dtype == np.uint8 or _holds_fractions(colours):
        return None
    brightest = cv2.erode(colours.astype(np.uint16), np.ones((3, 3), np.uint8)).max()
    return next(2.0**bits - 1 for bits in _SENSOR_BITS if brightest < 2**bits)

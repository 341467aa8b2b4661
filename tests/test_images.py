import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from utils.errors import UserError
from utils.media import images
from utils.media.images import read_header, read_image, to_rgb, write_image

# 48x80, with four differently coloured quarters, so that every turn and mirror shows.
UPRIGHT = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [220, 220, 30]]], np.uint8)
UPRIGHT = UPRIGHT.repeat(24, 0).repeat(40, 1)
GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)

# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: np.fliplr(UPRIGHT),
    3: np.rot90(UPRIGHT, 2),
    4: np.flipud(UPRIGHT),
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: np.rot90(UPRIGHT, 2).swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


def every_way(path):
    """As training, detection and the Python API decode a file."""
    with Image.open(path) as picture:
        decoded = [read_image(path, size=read_header(path).size), read_image(path), to_rgb(picture)]
    assert all(image.dtype == np.uint8 and image.flags.c_contiguous and image.flags.writeable for image in decoded)
    return decoded


def jpeg(pixels, **settings):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", **settings)
    return content.getvalue()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
def test_every_exif_orientation_comes_out_upright(tmp_path, suffix):
    for orientation, stored in STORED.items():
        exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
        exif[0x0112] = orientation
        Image.fromarray(stored).save(path, exif=exif)
        assert read_header(path).size == (48, 80)
        assert max(difference(image, UPRIGHT) for image in every_way(path)) < 6


def exif_block(kind, value):
    return b"Exif\0\0MM\0*" + struct.pack(">IHHHI4sI", 8, 1, 0x0112, kind, 1, value, 0)


@pytest.mark.parametrize(
    ("settings", "stored"),
    [
        ({"xmp": b'<x tiff:Orientation="6"/>'}, 1),
        ({"exif": b"Exif\0\0nonsense"}, 1),
        ({"exif": exif_block(3, b"\0\0\0\0")}, 1),
        ({"exif": exif_block(4, b"\0\0\0\6")}, 6),  # a long where the standard has a short
    ],
)
def test_odd_metadata_gives_one_size_to_header_and_pixels(tmp_path, settings, stored):
    path = tmp_path / "a.jpg"
    path.write_bytes(jpeg(STORED[stored], **settings))
    assert max(difference(image, UPRIGHT) for image in every_way(path)) < 6


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "jpg"), ("L", "png"), ("LA", "png"), ("P", "png"), ("P", "bmp"), ("RGBA", "png"), ("CMYK", "jpg")],
)
def test_colour_modes(tmp_path, mode, suffix):
    colours = np.dstack([GRAY] * 3) if mode[0] == "L" else UPRIGHT
    picture = Image.fromarray(colours).quantize() if mode == "P" else Image.fromarray(colours).convert(mode)
    if "A" in mode:
        picture.putalpha(90)
    picture.save(path := tmp_path / f"a.{suffix}")
    assert max(difference(image, colours) for image in every_way(path)) <= (1 if suffix == "jpg" else 0)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("colour", [False, True])
def test_deep_images_keep_their_brightness(tmp_path, suffix, bits, colour):
    expected = np.dstack([GRAY, GRAY.T, 255 - GRAY] if colour else [GRAY] * 3)
    deep = (expected if colour else GRAY).astype(np.uint16) << (bits - 8)
    cv2.imwrite(path := tmp_path / f"a.{suffix}", deep[..., ::-1] if colour else deep)
    assert all(np.array_equal(image, expected) for image in [*every_way(path), to_rgb(deep)])


def test_arrays():
    with_alpha = np.dstack([UPRIGHT, UPRIGHT[..., 0]])
    for array in (UPRIGHT, with_alpha, UPRIGHT.transpose(2, 0, 1), UPRIGHT / 255, UPRIGHT.astype(np.float32)):
        assert np.array_equal(to_rgb(array), UPRIGHT)
    for array in (UPRIGHT - 99.0, UPRIGHT * np.nan, UPRIGHT[None], UPRIGHT[:0], np.array([["a"]])):
        with pytest.raises(UserError):
            to_rgb(array)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_the_content_decides_and_not_the_suffix(tmp_path, kind):
    Image.fromarray(UPRIGHT).save(path := tmp_path / "a.jpg", kind, lossless=True)
    assert np.array_equal(read_image(path, at_least=(6, 10)), UPRIGHT)


NOISE = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)


@pytest.mark.parametrize("tail", [b"\0", b"\xff", b"a video clip \xff\xd9 and more", b"a clip \xff\xda\0\0"])
@pytest.mark.parametrize("progressive", [False, True])
def test_bytes_after_the_end_of_a_jpeg_change_nothing(tmp_path, tail, progressive):
    framed = np.pad(NOISE, [(32, 32), (32, 32), (0, 0)], constant_values=128)  # as gray as a missing part would be
    content = jpeg(framed, progressive=progressive)
    (path := tmp_path / "a.jpg").write_bytes(content + tail)
    assert difference(read_image(path), np.array(Image.open(io.BytesIO(content)))) < 0.1
    assert path.read_bytes() == content + tail


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(tmp_path, progressive):
    content = jpeg(NOISE, progressive=progressive)
    (path := tmp_path / "a.jpg").write_bytes(content[:-2])
    assert difference(read_image(path), np.array(Image.open(io.BytesIO(content)))) < 0.1


@pytest.mark.parametrize(
    ("progressive", "tail"),
    [(False, b""), (True, b""), (False, bytes(3000)), (True, bytes(3000)), (False, b"\xff\xd9")],
    ids=range(5),
)
@pytest.mark.parametrize("at_least", [None, (24, 24)])
def test_a_truncated_jpeg_is_reported(tmp_path, progressive, tail, at_least):
    content = jpeg(NOISE, progressive=progressive)
    (path := tmp_path / "cut.jpg").write_bytes(content[: len(content) // 2] + tail)
    assert read_header(path).size == (96, 96)
    with pytest.raises(UserError, match=r"cut\.jpg: .*truncated"):
        read_image(path, at_least, (96, 96))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")  # about the metadata
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tiff", "webp", "avif"])
def test_damage_gives_an_image_or_our_error(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(images, "MAX_PIXELS", 10**6)  # a damaged header may claim any size
    Image.fromarray(NOISE[:24, :24]).save(path := tmp_path / f"a.{suffix}")
    sound, random = path.read_bytes(), np.random.default_rng(0)
    for length in (0, 2, 20, len(sound) // 2):
        path.write_bytes(sound[:length])
        with pytest.raises(UserError, match=path.name):
            read_image(path)
    for _ in range(40):
        content = np.frombuffer(sound, np.uint8).copy()
        content[random.integers(300)] ^= 1 << random.integers(8)
        path.write_bytes(content)
        try:
            image = read_image(path)
        except UserError:
            continue
        assert image.shape == (*read_header(path).size, 3)


def test_an_image_replaced_since_the_scan_is_reported(tmp_path):
    write_image(path := tmp_path / "a.jpg", UPRIGHT)
    with pytest.raises(UserError, match="replaced"):
        read_image(path, size=(100, 200))


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg(UPRIGHT).replace(struct.pack(">HH", 48, 80), b"\xea\x60" * 2, 1))
    Image.fromarray(UPRIGHT).save(path := tmp_path / "a.bmp")
    path.write_bytes(path.read_bytes().replace(struct.pack("<ii", 80, 48), struct.pack("<ii", 60000, 60000), 1))
    for path in tmp_path.iterdir():
        for read in (read_header, read_image):
            with pytest.raises(UserError, match="at most 170,000,000 pixels"):
                read(path)


def test_postscript_is_not_handed_to_an_interpreter(tmp_path):
    Image.fromarray(UPRIGHT).save(path := tmp_path / "a.jpg", "EPS")
    with pytest.raises(UserError, match="not a JPEG"):
        read_image(path)


def test_a_jpeg_of_known_size_is_decoded_without_pillow(tmp_path, monkeypatch):
    write_image(path := tmp_path / "a.jpg", UPRIGHT)
    monkeypatch.delattr(images, "JpegImageFile")
    assert difference(read_image(path, size=(48, 80)), UPRIGHT) < 3


@pytest.mark.parametrize(
    ("at_least", "shape"),
    [((6, 10), (6, 10)), ((7, 10), (12, 20)), ((24, 21), (24, 40)), ((25, 1), (48, 80)), ((99, 99), (48, 80))],
)
def test_a_reduced_jpeg_is_upright_and_no_smaller_than_asked(tmp_path, at_least, shape):
    (path := tmp_path / "a.jpg").write_bytes(jpeg(STORED[6], exif=exif_block(3, b"\0\6\0\0"), subsampling=0))
    assert difference(read_image(path, at_least), cv2.resize(UPRIGHT, shape[::-1], interpolation=cv2.INTER_AREA)) < 3


@pytest.mark.parametrize("size", [(1200, 1600), (1204, 1602), (1203, 1601)])
def test_reduced_decoding_is_within_three_levels_of_shrinking_the_whole(tmp_path, shared, size):
    photo = read_image(shared("datasets/coco128/images/train2017/000000000009.jpg"))
    write_image(path := tmp_path / "a.jpg", cv2.resize(photo, size[::-1], interpolation=cv2.INTER_CUBIC))
    whole = read_image(path)
    for factor in (2, 4, 8):
        target = size[0] // factor, size[1] // factor
        reduced = read_image(path, target)
        assert reduced.shape[0] * size[1] == reduced.shape[1] * size[0]
        shrunk = [cv2.resize(image, target[::-1], interpolation=cv2.INTER_AREA) for image in (whole, reduced)]
        assert difference(*shrunk) < 3


def test_writing(tmp_path):
    for suffix in images.IMAGE_SUFFIXES:
        write_image(path := tmp_path / f"사진{suffix.upper()}", UPRIGHT)
        assert difference(read_image(path), UPRIGHT) < 6
    with pytest.raises(UserError, match="cannot write"):
        write_image(tmp_path / "a.txt", UPRIGHT)

"""The still images that `--source` can name, and the names that their results get."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import detect
from tests.detect_support import GIRAFFES, LOGIN, PHOTOS, ZEBRA, files_in, names_in, predictions, rows_of, serving
from tests.support import run_script
from utils.errors import UserError
from utils.media import frames
from utils.media.sources import find_sources


@pytest.fixture
def run(yolov5n, shared, tmp_path, monkeypatch):
    """Detects in a working directory with a zebra in photos/a/1.jpg and giraffes in photos/b/1.jpg."""
    monkeypatch.chdir(tmp_path)
    for folder, photo in (("photos/a", ZEBRA), ("photos/b", GIRAFFES)):
        Path(folder).mkdir(parents=True)
        shutil.copyfile(shared(PHOTOS) / photo, f"{folder}/1.jpg")
    return lambda source, **options: detect.run(weights=yolov5n, source=source, imgsz=256, save_json=True, **options)


@pytest.fixture
def touch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create(*names):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).touch()

    return create


def shown(*entries):
    return [Path(source.shown).as_posix() for source in find_sources(entries)]


@pytest.mark.parametrize(
    "source", ["photos", "photos/*/1.jpg", "**/*.jpg", ["photos/a", "photos/b/1.jpg", "photos"], "list.txt"]
)
def test_two_images_of_one_name_give_two_outputs(run, source):
    Path("list.txt").write_text("photos/a/1.jpg\nphotos/b\n")
    folder = run(source, save_txt=True)
    assert files_in(folder) == ["a/1.jpg", "b/1.jpg", "labels/a/1.txt", "labels/b/1.txt", "predictions.json"]
    assert [names_in(entry)[0] for entry in predictions(folder)] == ["zebra", "giraffe"]
    assert [(folder / f"labels/{name}/1.txt").read_text()[:3] for name in "ab"] == ["22 ", "23 "]


def test_results_get_names_of_their_own(touch):
    names = "1.jpg", "1.png", "2.jpg", "clip.avi", "clip.mp4", "film.mov", "film_7.jpg"
    touch(*names)
    assert [(str(source.name), source.stem) for source in find_sources(["."])] == [
        ("1.jpg", "1.jpg"),
        ("1.png", "1.png"),
        ("2.jpg", "2"),
        ("clip.avi.mp4", "clip.avi"),
        ("clip.mp4", "clip.mp4"),
        ("film.mp4", "film"),
        ("film_7.jpg", "film_7.jpg"),  # film_7.txt belongs to the film's seventh frame
    ]


def test_a_folder_yields_its_images_and_nothing_else(touch):
    touch(
        "in/사진 1.JPG", "in/[1].png", "in/._1.jpg", "in/Thumbs.db", "in/notes.txt", "in/__MACOSX/1.jpg", "~draft.jpg"
    )
    assert shown("in") == ["in/[1].png", "in/사진 1.JPG"]
    assert shown("in/[1].png", "~draft.jpg") == ["in/[1].png", "~draft.jpg"]


def test_a_glob_starts_in_a_folder_with_brackets_in_its_name(touch):
    touch("day [1]/a.jpg", "day 1/b.jpg")
    assert shown("day [1]/*.jpg") == ["day [1]/a.jpg"]
    assert shown("day [12]/*.jpg") == ["day 1/b.jpg"]


def test_a_list_as_people_save_it(touch):
    touch("lists/1.jpg", "1.jpg", "2.jpg", "lists/sub/3.jpg", "lists/a b.jpg", "lists/4.png")
    lines = "1.jpg", "", "# a comment", " 2.jpg ", "sub\\3.jpg", '"a b.jpg"', "*.png"
    Path("lists/all.txt").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
    assert shown("lists/all.txt") == ["lists/1.jpg", "2.jpg", "lists/sub/3.jpg", "lists/a b.jpg", "lists/4.png"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1.jpg\n2.jpg\n\n3.jpg", r"2 faults:\n  all.txt:2: .*'2.jpg' does not exist\n  all.txt:4: "),
        (b"all.txt", "all.txt:1: a list cannot name another list"),
        ("1.jpg".encode("utf-16"), "Save it as UTF-8"),
        (b"\n", "expected one image"),
    ],
)
def test_a_faulty_list_is_refused(touch, content, message):
    touch("1.jpg")
    Path("all.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        find_sources(["all.txt"])


@pytest.mark.parametrize(
    ("entry", "message"),
    [("gone/*.jpg", "does not exist"), ("", "does not exist"), ("docs", "no images"), ("file:///1.jpg", "not read")],
)
def test_a_source_that_names_nothing_is_refused(touch, entry, message):
    touch("docs/report.pdf")
    with pytest.raises(UserError, match=message):
        find_sources([entry])


def test_a_damaged_image_fails_the_command_after_the_others_are_done(run, yolov5n):
    Path("photos/a/0.jpg").write_bytes(Path("photos/a/1.jpg").read_bytes()[:20_000])
    result = run_script("detect.py", "--weights", yolov5n, "--source", "photos", "--img", 64, status=2)
    assert "1 of 3 sources could not be read" in result.stderr
    assert "0.jpg: cannot read the image" in result.stderr
    assert files_in(Path("runs/detect/exp")) == ["a/1.jpg", "b/1.jpg"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_name_that_is_not_utf_8(run):
    for name in (b"caf\xe9.jpg", b"caf\xe9.mp4"):
        shutil.copyfile("photos/a/1.jpg", os.fsdecode(name))
    with pytest.raises(UserError, match=r"(?s)1 of 2 sources.*path of a video must be UTF-8"):
        run("caf*", save_csv=True)
    assert [(one["source"], names_in(one)) for one in predictions(Path("runs/detect/exp"))] == [
        ("caf\\xe9.jpg", ["zebra"])
    ]


def test_every_way_to_store_an_image_gives_the_same_boxes(run):
    Path("same").mkdir()
    gray = Image.open("photos/a/1.jpg").convert("L").resize((256, 170))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for mode in ("RGB", "RGBA", "L", "P"):
        gray.convert(mode).save(f"same/{mode}.png")
    for bits in (12, 16):
        Image.fromarray(np.array(gray, np.uint16) << bits - 8).save(f"same/{bits}.tif")
    gray.rotate(90, expand=True).save("same/turned.png", exif=exif)
    gray.rotate(90, expand=True).save("same/turned.jpg", exif=exif, quality=100)
    folder = run("same")
    entries = predictions(folder)
    assert [(names_in(one), one["width"], one["height"]) for one in entries] == [(["zebra"], 256, 170)] * 8
    for entry in entries:
        tolerance = 0.5 if entry["source"].endswith(".jpg") else 0.011
        assert rows_of(entry) == pytest.approx(rows_of(entries[0]), abs=tolerance)
    assert Image.open(folder / "turned.jpg").size == (256, 170)


def test_urls_give_the_boxes_of_their_files_and_keep_their_secrets(run, capsys):
    zebra, giraffes = (Path(f"photos/{name}/1.jpg").read_bytes() for name in "ab")
    with serving({"/a/1.jpg": zebra, "/b/1.jpg": giraffes, "/%2E%2E%5C%EC%82%AC.jpg": zebra}, LOGIN) as host:
        paths = "/a/1.jpg?token=s3cret", "/b/1.jpg", "/%2E%2E%5C%EC%82%AC.jpg"
        folder = run([f"http://{LOGIN}@{host}{path}" for path in paths])
    assert files_in(folder) == ["1-2.jpg", "1.jpg", "_._사.jpg", "predictions.json"]
    for fetched, local in zip(predictions(folder)[:2], predictions(run("photos")), strict=True):
        assert rows_of(fetched) == pytest.approx(rows_of(local), abs=0.011)
    assert "s3cret" not in "".join(capsys.readouterr()) + str(predictions(folder))


def test_urls_that_fail_are_reported_together(run, monkeypatch):
    monkeypatch.setattr(frames, "MAX_IMAGE_DOWNLOAD", 1 << 20)
    with serving({"/page.jpg": b"<html>", "/huge.jpg": bytes(2 << 20)}, LOGIN) as host:
        urls = [f"http://{LOGIN}@{host}/{name}.jpg" for name in ("gone", "page", "huge")]
        with pytest.raises(UserError, match="4 of 4 sources") as caught:
            run([*urls, f"http://admin:s3cret-old@{host}/page.jpg"])
    reasons = (
        "the server answered with status 404",
        "(page): damaged",
        "huge.jpg: could not be fetched: more than 1 MB",
        "401",
    )
    assert all(reason in str(caught.value) for reason in reasons)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("source", [".", "**/*.jpg", "**"])
@pytest.mark.parametrize("project", ["runs/detect", "out"])
def test_earlier_results_are_no_input_unless_they_are_named(run, source, project, capsys):
    folders = [run(source, project=project, save_crop=True) for _ in range(3)]
    assert [len(predictions(folder)) for folder in folders] == [2, 2, 2]
    assert "run folder" in capsys.readouterr().out
    assert len(shown(str(folders[0] / "**/1.jpg"))) == 2
    assert len(shown(str(folders[0]))) == 2 + 3  # and the crops


def test_every_file_is_read_or_counted(run, capsys):
    zebra = Image.open("photos/a/1.jpg")
    zebra.save("photos/pages.tif", save_all=True, append_images=[zebra, zebra])
    for name in "1.dng", "2.DNG", "notes.txt":
        Path("photos", name).touch()
    for source in "photos", "photos/*":
        assert len(predictions(run(source))) == 3
        printed = capsys.readouterr()
        assert "Skipped: 2 .dng files, 1 .txt file" in printed.out
        assert "Only the first page was read of 1 image" in printed.err
    with pytest.raises(UserError, match=r"no images or videos here\. Skipped: 1 \.dng file"):
        run("photos/1.dng")


def test_a_heic_photo_is_read(run):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(Image.open("photos/a/1.jpg").resize((256, 170))).save("IMG_1.HEIC")
    folder = run("IMG_1.HEIC")
    assert names_in(predictions(folder)[0]) == ["zebra"]
    assert Image.open(folder / "IMG_1.jpg").size == (256, 170)


def test_images_that_lose_detections_to_the_limit_are_counted(run, capsys):
    run("photos", max_det=2)  # there are exactly two giraffes
    assert not capsys.readouterr().err
    run("photos", max_det=1)
    assert "1 image had more than 1 detection, and the rest were dropped. Raise --max-det" in capsys.readouterr().err


@pytest.mark.parametrize("stem", ["a" * 250, "사" * 83])
def test_names_at_the_file_system_s_limit(run, stem):
    for name in f"{stem}.jpg", f"{stem[:-1]}b.jpg":
        shutil.copyfile("photos/a/1.jpg", name)
    folder = run("*.jpg", save_crop=True, save_txt=True)
    assert [len(files_in(folder / part)) for part in ("crops", "labels", ".")] == [2, 2, 7]

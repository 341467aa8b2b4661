"""Videos, streams and cameras as sources of detect.py."""

import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import detect
from tests.detect_support import LOGIN, PHOTOS, ZEBRA, files_in, names_in, play, predictions, serving, write_video
from tests.support import command, run_script
from utils.errors import UserError
from utils.inference.runtime import NetworkRuntime
from utils.media.streams import BUFFER_FRAMES

BLANK = np.full((128, 192, 3), 128, np.uint8)


@pytest.fixture(scope="module")
def zebra(shared):
    """In BGR, as OpenCV's readers and writers have it."""
    return cv2.resize(cv2.imread(str(shared(PHOTOS) / ZEBRA)), (192, 128), interpolation=cv2.INTER_AREA)


@pytest.fixture
def run(yolov5n, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    defaults = {"weights": yolov5n, "imgsz": 192, "save_json": True}
    return lambda source, **options: detect.run(source=source, **defaults | options)


def ramp(count):
    """Frames that can be told apart after compression: frame n has the gray level 5n."""
    return [np.full((32, 48, 3), 5 * number, np.uint8) for number in range(1, count + 1)]


def numbers_in(frames):
    """Of a ramp's frames, each less the first's. Codecs darken all of them a little."""
    return [round((frame.mean() - frames[0].mean()) / 5) for frame in frames]


def jpegs(frames):
    return [cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames]


def sightings(folder):
    return [(entry["frame"], names_in(entry)) for entry in predictions(folder)]


class Camera:
    """Stands in for the capture of a webcam, which knows neither its rate nor its length."""

    def __init__(self, frames):
        self.frames, self.released = iter(frames), threading.Event()

    def grab(self):
        self.frame = next(self.frames, None)
        return self.frame is not None

    def retrieve(self):
        return True, self.frame

    def get(self, key):
        return -1

    def set(self, key, value):
        return False

    def release(self):
        self.released.set()


def plug_in(monkeypatch, number, camera):
    capture = cv2.VideoCapture

    def open_source(source, *settings):
        return {number: camera}[source] if isinstance(source, int) else capture(source, *settings)

    monkeypatch.setattr(cv2, "VideoCapture", open_source)


@pytest.mark.parametrize(("name", "rate"), [("clip.mp4", 25), ("clip.mov", 29.97), ("clip.avi", 119.937)])
def test_a_video_keeps_its_frames_and_its_rate(run, name, rate):
    folder = run(write_video(Path(name), ramp(21), rate), imgsz=32)
    frames, written_rate = play(folder / "clip.mp4")
    assert numbers_in(frames) == list(range(21))
    assert written_rate == pytest.approx(rate, abs=0.005)
    assert sightings(folder) == [(number, []) for number in range(1, 22)]


def test_vid_stride_keeps_the_frames_numbers_and_the_duration(run):
    folder = run(write_video(Path("clip.mp4"), ramp(10), 30), vid_stride=3, imgsz=32)
    frames, rate = play(folder / "clip.mp4")
    assert (numbers_in(frames), rate) == ([0, 3, 6, 9], 10)
    assert [number for number, _ in sightings(folder)] == [1, 4, 7, 10]


def test_each_frame_gets_its_own_results_and_exist_ok_replaces_them(run, zebra):
    options = {"save_txt": True, "save_crop": True, "save_csv": True, "exist_ok": True}
    folder = run(write_video(Path("clip.mp4"), [BLANK, zebra, zebra]), **options)
    assert sightings(folder) == [(1, []), (2, ["zebra"]), (3, ["zebra"])]
    rows = (folder / "predictions.csv").read_text().splitlines()[1:]
    assert [row.split(",")[1] for row in rows] == ["1", "2", "3"]
    assert files_in(folder / "labels") == ["clip_2.txt", "clip_3.txt"]
    drawn = play(folder / "clip.mp4")[0][1].astype(int)
    assert np.abs(drawn - zebra)[:, 150:].mean() < 12  # the grass keeps its colour
    assert np.abs(drawn - zebra)[:20, :80].mean() > 40  # the caption

    run("clip.mp4", vid_stride=2, **options)
    assert files_in(folder / "labels") == ["clip_3.txt"]
    assert files_in(folder / "crops") == ["zebra/clip_3_1.jpg"]


def test_a_video_from_a_phone_is_turned_upright(run, zebra):
    path = write_video(Path("phone.mp4"), [np.rot90(zebra).copy()])
    content, one = bytearray(path.read_bytes()), 1 << 16
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, 0, one, 0, -one, 0)  # the display matrix
    path.write_bytes(content)
    folder = run(path)
    assert sightings(folder) == [(1, ["zebra"])]
    assert play(folder / "phone.mp4")[0][0].shape == zebra.shape


def test_a_gif_with_odd_sides(run):
    first, *rest = (Image.fromarray(frame[:31, :47]) for frame in ramp(4))
    first.save("loop.gif", save_all=True, append_images=rest, duration=200)
    frames, rate = play(run("loop.gif", imgsz=32) / "loop.mp4")
    assert (len(frames), frames[0].shape, rate) == (4, (32, 48, 3), 5)


def test_a_broken_video_is_reported_and_the_others_go_on(run, capsys):
    Path("a.mp4").write_bytes(b"no video")
    whole = write_video(Path("b.avi"), ramp(40)).read_bytes()
    Path("b.avi").write_bytes(whole[: (whole.index(b"movi") + whole.index(b"idx1")) // 2])
    write_video(Path("c.mp4"), ramp(3))
    with pytest.raises(UserError, match=r"1 of 3 sources could not be read:\s+a.mp4: no video"):
        run(".", imgsz=32)
    assert "of its 40 frames could be read" in capsys.readouterr().err
    assert 15 < len(play("runs/detect/exp/b.mp4")[0]) < 25
    assert len(play("runs/detect/exp/c.mp4")[0]) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_a_video_that_plays(yolov5n, tmp_path, stop):
    video = write_video(tmp_path / "long.mp4", ramp(1) * 3000)
    line = command("detect.py", "--weights", yolov5n, "--source", video, "--img", 64, "--save-json")
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any("frame 20:" in printed for printed in process.stdout)
        process.send_signal(stop)
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, errors.strip()) == (130, "Stopped. The results so far are in runs/detect/exp")
    frames, rate = play(tmp_path / "runs/detect/exp/long.mp4")
    assert 20 <= len(frames) == len(predictions(tmp_path / "runs/detect/exp")) < 3000
    assert rate == 10


def test_a_video_url_is_fetched(run):
    with serving({"/clip.mp4": write_video(Path("local.mp4"), ramp(5)).read_bytes()}) as host:
        frames, rate = play(run(f"http://{host}/clip.mp4", imgsz=32) / "clip.mp4")
    assert (numbers_in(frames), rate) == ([0, 1, 2, 3, 4], 10)


@pytest.mark.parametrize(("path", "output"), [("video.jpg", "video.jpg.mp4"), ("live.mp4", "live.mp4")])
def test_motion_jpeg_under_a_file_s_name_is_a_stream(run, path, output):
    with serving({f"/{path}": jpegs(ramp(7))}) as host:
        folder = run(f"http://{host}/{path}", imgsz=32)
    assert numbers_in(play(folder / output)[0]) == list(range(7))


@pytest.mark.parametrize("patience", [0, 60])
def test_a_video_of_unknown_length_is_a_stream_once_its_download_goes_on(run, monkeypatch, capsys, patience):
    monkeypatch.setattr("utils.media.urls.LIVE_SECONDS", patience)
    with serving({"/live.avi": bytearray(write_video(Path("local.avi"), ramp(5)).read_bytes())}) as host:
        folder = run(f"http://{host}/live.avi", imgsz=32)
    assert numbers_in(play(folder / "live.mp4")[0]) == list(range(5))
    assert ("the stream ended" in capsys.readouterr().out) == (not patience)


def test_streams_are_read_side_by_side_to_their_ends(run, zebra, capsys):
    with serving({"/one": jpegs([zebra] * 2), "/two": jpegs(ramp(7))}) as host:
        Path("streams.txt").write_text(f"http://{host}/one\nhttp://{host}/two\n")
        folder = run("streams.txt", save_txt=True)
    assert len(play(folder / "stream.mp4")[0]) == 2
    assert numbers_in(play(folder / "stream-2.mp4")[0]) == list(range(7))
    assert files_in(folder / "labels") == ["stream_1.txt", "stream_2.txt"]
    assert len({entry["source"] for entry in predictions(folder)}) == 2
    printed = capsys.readouterr().out
    assert "the stream ended after 2 frames" in printed
    assert "the stream ended after 7 frames" in printed


def test_a_stream_s_password_is_used_and_never_shown(yolov5n, tmp_path):
    with serving({"/live": jpegs(ramp(3))}, LOGIN) as host:
        urls = f"http://{LOGIN}@{host}/live?key=s3cret", f"http://admin:s3cret-old@{host}/live"
        flags = "--weights", yolov5n, "--img", 32, "--save-csv", "--source", *urls
        result = run_script("detect.py", *flags, status=2, cwd=tmp_path)
    assert "the stream ended after 3 frames" in result.stdout
    assert "Check the address, the password and the connection" in result.stderr
    assert "s3cret" not in result.stdout + result.stderr + (tmp_path / "runs/detect/exp/predictions.csv").read_text()


def test_a_number_is_a_webcam(run, zebra, monkeypatch):
    camera = Camera([zebra, zebra, BLANK])
    plug_in(monkeypatch, 2, camera)
    folder = run(2, vid_stride=2)
    assert sightings(folder) == [(1, ["zebra"]), (3, [])]
    frames, rate = play(folder / "camera2.mp4")
    assert (len(frames), rate) == (2, 15)
    assert camera.released.is_set()


def test_a_missing_webcam_is_named(run, monkeypatch):
    plug_in(monkeypatch, 0, Camera([]))
    with pytest.raises(UserError, match="camera 0: no video"):
        run("0")


def test_detection_that_falls_behind_a_camera_drops_old_frames_and_keeps_the_duration(run, monkeypatch, capsys):
    is_busy, candidates = threading.Event(), NetworkRuntime.candidates

    def live():
        yield BLANK
        is_busy.wait(60)
        yield from [BLANK] * (BUFFER_FRAMES + 9)

    def slow(*given):
        is_busy.set()
        camera.released.wait(60)
        return candidates(*given)

    camera = Camera(live())
    plug_in(monkeypatch, 0, camera)
    monkeypatch.setattr(NetworkRuntime, "candidates", slow)
    folder = run(0, imgsz=32)
    assert [number for number, _ in sightings(folder)] == [1, *range(11, BUFFER_FRAMES + 11)]
    assert len(play(folder / "camera0.mp4")[0]) == BUFFER_FRAMES + 10
    assert "9 were dropped" in capsys.readouterr().out

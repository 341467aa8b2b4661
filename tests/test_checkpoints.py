"""Our checkpoint format, and files that are damaged or hold code."""

import errno
import os
import pathlib
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

import train
from tests.checkpoint_support import Call, pickled, refusal
from tests.model_support import REFERENCE, around, as_checkpoint, lively_model, pictures, saved, two_levels
from tests.training_support import results, tiny_setup
from utils.checkpoints.format import VERSION, save_checkpoint
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.errors import UserError
from utils.files import new_run_folder
from utils.hyp import Hyp
from utils.options.train import TrainOptions

PETS = ["cat", "dog", "bird"]


@pytest.fixture
def model():
    return lively_model(two_levels(), PETS)


def test_a_checkpoint_comes_back_as_it_was_saved(model, tmp_path):
    model.names = ["고양이", "007", "=SUM(A1)"]
    training = {"step": 7, "momentum": [torch.arange(3.0)]}
    original = replace(as_checkpoint(model), hyp={"iou_type": "eiou"}, options={"imgsz": 64}, training=training)
    save_checkpoint(original, path := tmp_path / "가중치 1.pt")

    reopened = load_checkpoint(path)
    assert replace(reopened, weights=None, training=None) == replace(original, weights=None, training=None)
    torch.testing.assert_close([reopened.weights, reopened.training], [original.weights, training], rtol=0, atol=0)
    assert torch.equal(build_model(reopened)(pictures())[0], model(pictures())[0])
    assert torch.load(path, weights_only=True)["version"] == VERSION  # with none of our classes


@pytest.mark.parametrize(
    ("name", "last_row"),
    [
        ("best", [24.02434, 21.45664, 23.44853, 49.29410, 0.003549265, 0.2511654, 0.2457666, 0.1662252]),
        ("last", [24.18911, 21.42638, 22.05626, 47.36144, 0.003513411, 0.2600042, 0.2497039, 0.1580060]),
    ],
)
def test_files_of_the_first_format_open_whole(name, last_row):
    """Two epochs of `two_levels` on shapes. Users have such files: if this fails, fix the reader, not the files."""
    checkpoint = load_checkpoint(REFERENCE / f"format-1-{name}.pt")
    model = build_model(checkpoint)
    assert model.names == ["ellipse", "rectangle", "triangle"]
    assert Hyp.from_values(checkpoint.hyp).iou_type == "ciou"
    assert TrainOptions.from_keywords(checkpoint.options).imgsz == 64
    decoded, _ = model(torch.linspace(0, 1, 3 * 32 * 32).view(1, 3, 32, 32))
    assert decoded[0, -1].tolist() == pytest.approx(last_row, rel=1e-4)
    assert (checkpoint.training is None) == (name == "best")


def test_a_run_of_the_first_format_resumes(tmp_path):
    (tmp_path / "exp/weights").mkdir(parents=True)
    for name in "best.pt", "last.pt":
        (tmp_path / "exp/weights" / name).write_bytes((REFERENCE / f"format-1-{name}").read_bytes())
    train.run(resume=tmp_path / "exp", data=tiny_setup(tmp_path)["data"], epochs=3)
    assert [row["epoch"] for row in results(tmp_path / "exp")] == [0, 1, 2]


def test_a_full_disk_leaves_the_previous_file(model, tmp_path, monkeypatch):
    path = saved(model, tmp_path / "last.pt")
    before = path.read_bytes()

    def fill_up(self, content):
        with self.open("wb") as file:
            file.write(content[:1000])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pathlib.Path, "write_bytes", fill_up)
    with pytest.raises(UserError, match=r"last\.pt: No space left"):
        saved(lively_model(two_levels(), seed=1), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_what_could_not_be_opened_is_not_saved(model, tmp_path):
    with pytest.raises(TypeError, match="numpy"):
        save_checkpoint(replace(as_checkpoint(model), training={"best": np.float64(1)}), tmp_path / "last.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": VERSION + 1}, "Upgrade yolov5-iou"),
        ({"names": ["cat"]}, "1 class name, but nc is 3"),
        ({"weights": None}, "'weights' is missing"),
        ({"weights": {"model.0.conv.weight": 1}}, "not all ordinary tensors"),
        ({"architecture": around()}, "its weights do not fit its layers"),
        ({"architecture": around([-1, 1, "Conv", [16, "print(1)"]])}, "argument k: "),
        ({"architecture": around([-1, 999, "C3", [16]], depth_multiple=100)}, "at most 1,000 blocks"),
        ({"names": [[[0] * 1000] * 1000] * 3}, "too large"),
        ({"names": [["x" * 10_000] * 10_000] * 3}, "too large"),
    ],
)
def test_a_faulty_part_is_named(model, tmp_path, change, message):
    path = saved(model, tmp_path / "changed.pt")
    torch.save(torch.load(path) | change, path)
    assert message in refusal(path)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_refused(model, tmp_path, share):
    path = saved(model, tmp_path / "cut.pt")
    os.truncate(path, int(share * path.stat().st_size))
    assert "cut short" in refusal(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_is_not_run(model, tmp_path, zipped):
    content = {"model": pickled(model), "extra": Call(os.mkdir, str(tmp_path / "ran"))}
    torch.save(content, path := tmp_path / "code.pt", _use_new_zipfile_serialization=zipped)
    assert "mkdir" in refusal(path)
    assert not (tmp_path / "ran").exists()


def test_a_function_of_ours_in_a_file_is_not_run(model, tmp_path):
    torch.save({"model": pickled(model), "extra": Call(new_run_folder, tmp_path, "ran")}, tmp_path / "code.pt")
    assert load_checkpoint(tmp_path / "code.pt").names == PETS
    assert not (tmp_path / "ran").exists()


def test_a_file_that_expands_too_far_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(65 << 20))
    assert "unpacks to more than" in refusal(path)


def test_a_bare_state_dict_is_refused(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert "holds only a state dict" in refusal(tmp_path / "state.pt")


def test_missing_weights_get_a_hint(tmp_path):
    assert "Did you mean 'yolov5s.pt'" in refusal("yolo5s.pt")
    assert "is a folder" in refusal(tmp_path)

"""Faults around a run lose no work. Stand-ins raise what Windows, a Mac or a GPU would."""

import errno
import io
import shutil
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import train
from tests.training_support import assert_same_run, learner_state, results, tiny_setup, train_in
from utils.checkpoints.format import save_checkpoint
from utils.checkpoints.loading import load_checkpoint
from utils.devices import memory_format
from utils.errors import OutOfMemory, UserError
from utils.evaluation.validation import Validator
from utils.options.train import TrainOptions
from utils.training import workflow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("tiny")) | {"batch_size": 16}


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("runs") / "plain", tiny)


@pytest.fixture
def hold(monkeypatch):
    """`hold(name, times)`: that many renames onto this file fail, as while another program has it open on Windows."""
    monkeypatch.setattr("utils.files.RETRY_SECONDS", (0, 0))
    left, replace = {}, Path.replace

    def refusing(self, target):
        if left.get(target.name, 0) > 0:
            left[target.name] -= 1
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", refusing)
    return left.__setitem__


@pytest.mark.parametrize("name", ["best.pt", "last.pt", "results.csv"])
@pytest.mark.parametrize("times", [2, 3], ids=["for a moment", "for an epoch"])
def test_a_file_that_is_held_for_a_while_is_written_later(tiny, plain, tmp_path, hold, name, times):
    hold(name, times)
    assert_same_run(plain, train_in(tmp_path / "run", tiny))


@pytest.mark.parametrize("name", ["results.csv", "metrics.json"])
def test_a_report_that_stays_open_does_not_end_the_run(tiny, plain, tmp_path, hold, capsys, name):
    hold(name, 1000)
    folder = train_in(tmp_path / "run", tiny)
    assert f"{name} is open in another program" in capsys.readouterr().err
    torch.testing.assert_close(learner_state(folder)["model"], learner_state(plain)["model"], rtol=0, atol=0)


def test_weights_that_stay_open_are_saved_beside_their_file(tiny, plain, tmp_path, hold):
    hold("best.pt", 1000)
    saved = train_in(tmp_path / "run", tiny) / "weights/best-new.pt"
    torch.testing.assert_close(*(load_checkpoint(file).weights for file in (saved, plain / "weights/best.pt")))


def test_exist_ok_mixes_no_two_runs(tiny, tmp_path):
    folder = train_in(tmp_path / "run", tiny, epochs=3, save_period=1)
    (folder / "weights/mine.pt").touch()
    (folder / "PR_curve.png").touch()
    train_in(folder, tiny, epochs=1, exist_ok=True, weights=folder / "weights/epoch2.pt")
    assert {file.name for file in folder.glob("weights/*")} == {"best.pt", "last.pt", "mine.pt"}
    assert not (folder / "PR_curve.png").exists()


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "deleted"])
def test_an_image_that_is_damaged_during_a_run(tiny, tmp_path, split, damage):
    data = shutil.copytree(tiny["data"].parent, tmp_path / "data")
    image = sorted(data.glob(f"images/{split}/*"))[3]

    def spoil(finished):
        if finished == 1:
            content = image.read_bytes()
            image.write_bytes(content[: len(content) * 3 // 4 if damage == "cut" else 0])
            if damage == "deleted":
                image.unlink()

    options = tiny | {"data": data / "data.yaml", "cache": "none", "skip_bad": True, "project": tmp_path}
    folder = workflow.train(TrainOptions.from_keywords(options), on_epoch=spoil).folder
    assert len(results(folder)) == 2
    assert image.name in (folder / "skipped.txt").read_text()

    image.unlink(missing_ok=True)
    train.run(resume=folder, epochs=3)
    assert len(results(folder)) == 3
    assert image.name in (folder / "skipped.txt").read_text()


@pytest.mark.parametrize("changes", [{"noautoanchor": True}, {}], ids=str)
@pytest.mark.parametrize("count", ["3", "3.44", "2.6"])
def test_a_hyp_with_the_models_own_count_of_anchors_keeps_them(tiny, plain, tmp_path, count, changes):
    start = {"weights": plain / "weights/best.pt", "cfg": "", "epochs": 1, "set": [f"anchors={count}"]}
    before, after = (learner_state(run)["model"] for run in (plain, train_in(tmp_path / "run", tiny | start | changes)))
    torch.testing.assert_close(after["model.24.anchors"], before["model.24.anchors"])


class FillingDisk(io.FileIO):
    """Takes `room` bytes. As on a real disk, the last write is short, and only the next one fails."""

    room = 0

    def write(self, data):
        if not self.room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = super().write(data[: self.room])
        self.room -= written
        return written


@pytest.mark.parametrize("room", [0, 100_000, 16 * 64 * 64 * 3 - 1], ids=["at once", "halfway", "at the last byte"])
def test_a_temporary_folder_that_fills_changes_no_result(tiny, plain, tmp_path, monkeypatch, capsys, room):
    monkeypatch.setattr("utils.training.data.AUTOMATIC_CACHE_BYTES", 0)
    monkeypatch.setattr(FillingDisk, "room", room)
    monkeypatch.setattr("utils.loading.store._shared_temporary_file", lambda *_: FillingDisk(tmp_path / "pixels", "w+"))
    assert_same_run(plain, train_in(tmp_path / "run", tiny))
    assert "without a cache of decoded images" in capsys.readouterr().err


def test_an_automatic_batch_leaves_room_to_validate(tiny, tmp_path, monkeypatch):
    sizes, validate = [], Validator.__call__
    monkeypatch.setattr("utils.training.preparation.choose_batch_size", lambda *_: 256)
    monkeypatch.setattr(
        Validator, "__call__", lambda self, *rest: sizes.append(self.batch_size) or validate(self, *rest)
    )
    train_in(tmp_path / "run", tiny, batch_size=-1, freeze=[24], epochs=1)
    assert sizes == [32]


@pytest.mark.parametrize("optimizer", ["Muon", "SGD"])
def test_weights_whose_model_cannot_be_built_still_start_a_cfg(tiny, plain, tmp_path, capsys, optimizer):
    checkpoint = load_checkpoint(plain / "weights/best.pt")
    checkpoint.architecture["backbone"][9][2] = "BlockOfAFork"
    save_checkpoint(checkpoint, tmp_path / "fork.pt")
    folder = train_in(tmp_path / "run", tiny, weights=tmp_path / "fork.pt", epochs=1, freeze=[1], optimizer=optimizer)
    assert "The starting weights cannot be run" in capsys.readouterr().out
    first = "model.0.conv.weight"
    torch.testing.assert_close(learner_state(folder)["model"][first], checkpoint.weights[first].float())


@pytest.mark.parametrize("step", ["preparation.Learner", "preparation.NetworkRuntime.candidates", "run.train_epoch"])
def test_a_full_gpu_is_explained(tiny, plain, tmp_path, monkeypatch, step):
    """With the error on which a study tries again with fewer runs at a time."""
    monkeypatch.setattr(f"utils.training.{step}", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(OutOfMemory, match="GPU"):
        train_in(tmp_path / "run", tiny, weights=plain / "weights/best.pt")


@pytest.mark.parametrize("optimizer", ["Muon", "SGD", "Adam"])
def test_a_run_moves_to_a_device_with_another_memory_layout(tiny, tmp_path, monkeypatch, optimizer):
    """As from a Mac's GPU. Fused optimizers read their state in the order of the parameter's memory."""
    with monkeypatch.context() as patch:
        patch.setattr("utils.training.loop.memory_format", lambda _: torch.contiguous_format)
        stayed = train_in(tmp_path / "stayed", tiny, optimizer=optimizer, precision="fp32", epochs=2)
        moved = shutil.copytree(stayed, tmp_path / "moved")
        before = learner_state(stayed)["model"]
        train.run(resume=stayed, epochs=3)
    train.run(resume=moved, epochs=3)
    kernel = "model.1.conv.weight"
    expected, step = (learner_state(run)["model"][kernel] - before[kernel] for run in (stayed, moved))
    assert (step - expected).norm() < 0.02 * expected.norm()


def test_tensors_are_contiguous_on_a_mac():
    assert memory_format(torch.device("mps")) == torch.contiguous_format


def test_ranks_wait_for_a_slow_start_and_say_when_torch_cannot_join_them(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    join = Mock(side_effect=RuntimeError("use_libuv was requested but PyTorch was build without libuv support"))
    monkeypatch.setattr(torch.distributed, "init_process_group", join)
    with pytest.raises(UserError, match="Train on one device"):
        train_in(tmp_path / "run", tiny)
    assert join.call_args.kwargs["timeout"] > timedelta(hours=2)


def test_compile_without_a_compiler(tiny, tmp_path):
    def without_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend=without_compiler),
        pytest.raises(UserError, match="leave out --compile"),
    ):
        train_in(tmp_path / "run", tiny, compile=True)
    torch.compiler.reset()


def test_the_advice_to_resume_suits_cmd_exe(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "sys", Mock(platform="win32"))
    options = TrainOptions.from_keywords(tiny | {"project": tmp_path / "my runs"})
    with pytest.raises(KeyboardInterrupt) as stopped:
        workflow.train(options, on_epoch=Mock(side_effect=KeyboardInterrupt))
    assert str(stopped.value).endswith(f'--resume "{tmp_path / "my runs/exp"}"')

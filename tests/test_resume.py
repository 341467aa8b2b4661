"""A run that is stopped, in any way, ends as the unbroken one does."""

import os
import random
import shutil
import signal
import subprocess
import time
from unittest.mock import Mock

import pytest
import torch

import train
from tests.support import command, run_script
from tests.training_support import as_flags, assert_same_run, results, tiny_setup, train_in
from utils.errors import UserError
from utils.files import exclusively
from utils.options.train import TrainOptions
from utils.training import workflow
from utils.yaml_file import read_yaml, write_yaml

KILLS = int(os.environ.get("YOLOV5_IOU_TEST_KILLS", 3))
STATEFUL = {"epochs": 4, "set": ["iou_type=wiou", "mixup=0.5"], "image_weights": True, "label_noise": 0.1}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("tiny"))


def stopped_run(folder, options, after):
    def stop(finished):
        if finished == after:
            raise KeyboardInterrupt

    options = TrainOptions.from_keywords(options | {"project": folder.parent, "name": folder.name})
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        workflow.train(options, on_epoch=stop)
    return folder


@pytest.fixture(scope="module")
def stopped_once(tiny, tmp_path_factory):
    return stopped_run(tmp_path_factory.mktemp("runs") / "stopped", tiny, after=1)


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run after one of its two epochs, moved away from where it began."""
    return shutil.copytree(stopped_once, tmp_path / "moved")


def test_an_earlier_runs_checkpoint_is_not_taken_for_that_of_the_run_that_replaced_it(tiny, stopped, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("utils.training.run.train_epoch", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train_in(stopped, tiny, epochs=3, exist_ok=True)
    with pytest.raises(UserError, match="of an earlier run"):
        train.run(resume=stopped)
    train_in(stopped, tiny, epochs=1, exist_ok=True)
    assert len(results(train.run(resume=stopped, epochs=2).folder)) == 2


@pytest.mark.parametrize("changes", [{}, {"optimizer": "SGD"}, {"optimizer": "AdamW", "freeze": [3], "val_period": 3}])
def test_two_epochs_and_two_more_equal_four(tiny, tmp_path, changes):
    options = tiny | STATEFUL | changes
    folder = stopped_run(tmp_path / "broken", options, after=2)
    train.run(resume=folder / "weights/last.pt", workers=0)
    assert_same_run(train_in(tmp_path / "whole", options), folder)


def test_a_run_stopped_before_its_first_checkpoint_starts_again(tiny, stopped, tmp_path):
    shutil.rmtree(stopped / "weights")
    train.run(resume=stopped)
    assert_same_run(train_in(tmp_path / "whole", tiny), stopped)


@pytest.mark.parametrize("epochs", [1, 2])
def test_last_pt_alone_is_enough(stopped, tmp_path, epochs):
    (tmp_path / "carried/weights").mkdir(parents=True)
    last = shutil.copy(stopped / "weights/last.pt", tmp_path / "carried/weights")
    assert len(results(train.run(resume=last, epochs=epochs).folder)) == epochs
    assert (tmp_path / "carried/weights/best.pt").exists()


def test_a_bare_resume_takes_the_latest_run_and_a_finished_run_can_be_extended(stopped):
    assert train.run(resume=True, project=stopped.parent).folder == stopped
    two = results(stopped)
    train.run(resume=stopped)
    assert results(stopped) == two
    train.run(resume=stopped, epochs=3)
    assert results(stopped)[:-1] == two
    assert read_yaml(stopped / "opt.yaml")["epochs"] == 3
    with pytest.raises(UserError, match="--epochs 2 is fewer"):
        train.run(resume=stopped, epochs=2)


def test_the_whole_first_command_may_be_repeated(tiny, stopped):
    assert len(results(train.run(**tiny, hyp="hyp.auto.yaml", resume=stopped).folder)) == 2


def test_the_loss_may_be_spelled_another_way(tiny, tmp_path):
    folder = stopped_run(tmp_path / "run", tiny | {"set": ["iou_type=alpha_eiou"]}, after=1)
    with pytest.raises(UserError, match="alpha was 3"):
        train.run(resume=folder, set=["iou_type=eiou"])
    assert len(results(train.run(resume=folder, set=["iou_type=eiou", "alpha=3"]).folder)) == 2


def test_an_edited_opt_yaml_is_applied(stopped):
    write_yaml(stopped / "opt.yaml", read_yaml(stopped / "opt.yaml") | {"epochs": 3})
    assert len(results(train.run(resume=stopped).folder)) == 3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"imgsz": 96}, "--imgsz"),
        ({"optimizer": "Adam"}, "--optimizer"),
        ({"set": ["lr0=0.1"]}, "lr0"),
        ({"set": ["scratch_lr=0.1"]}, "scratch_lr"),
        ({"hyp": "hyp.eiou.yaml"}, "iou_type"),
    ],
)
def test_what_cannot_change_is_refused_by_name(stopped, changes, named):
    with pytest.raises(UserError, match=named):
        train.run(resume=stopped, **changes)


def test_the_dataset_may_move_but_not_change(tiny, stopped, tmp_path):
    data = shutil.copytree(tiny["data"].parent, tmp_path / "data")
    train.run(resume=stopped, data=data / "data.yaml")
    (data / "labels/train/00000.txt").write_text("1 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match="have changed"):
        train.run(resume=stopped, epochs=3)


def test_what_is_no_run_is_refused(stopped, tmp_path):
    for path in stopped / "weights/best.pt", tmp_path / "gone/weights/last.pt", tmp_path:
        with pytest.raises(UserError, match=r"--resume takes|no run"):
            train.run(resume=path)
    with pytest.raises(UserError, match="exp7 does not exist"):
        train.run(resume=tmp_path / "exp7")
    with exclusively(stopped), pytest.raises(UserError, match="Another process"):
        train.run(resume=stopped)


def started(arguments, marker):
    """A training process that has printed `marker`."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.Popen(
        command("train.py", *arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    )
    assert any(marker in line for line in process.stdout), process.stderr.read()
    return process


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_end_the_run_cleanly(tiny, tmp_path, number):
    process = started(as_flags(tiny | {"epochs": 1000, "project": tmp_path}), "1/1000")
    process.send_signal(number)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert errors.strip() == f"Stopped. To go on, train with: --resume {tmp_path / 'exp'}"


def test_kills_at_random_moments(tiny, tmp_path):
    options = tiny | STATEFUL | {"epochs": 4 * KILLS, "patience": 0}
    start = time.perf_counter()
    whole = train_in(tmp_path / "whole", options)
    epoch_seconds = (time.perf_counter() - start) / options["epochs"]

    rng, arguments = random.Random(0), as_flags(options | {"project": tmp_path, "name": "killed"})
    for _ in range(KILLS):
        with started(arguments, "Run folder") as process:
            time.sleep(rng.uniform(0, 4 * epoch_seconds))
            process.kill()
        arguments = ["--resume", tmp_path / "killed", "--workers", rng.choice([0, 1, 4])]
    run_script("train.py", *arguments, env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())})
    assert_same_run(whole, tmp_path / "killed")
    assert sorted(file.name for file in (tmp_path / "killed/weights").iterdir()) == ["best.pt", "last.pt"]

"""Callbacks and trackers. What a tracker got is read back with its own library, and compared with results.csv."""

import json
import os
import re
import socket
import struct
import subprocess
import sys
import textwrap

import pytest

import train
from tests.support import ROOT
from tests.training_support import as_flags, assert_same_run, results, tiny_setup, train_in
from utils import errors, trackers, tracking
from utils.errors import UserError
from utils.tracking import register_callback

ALL = dict.fromkeys(("tensorboard", "mlflow", "wandb"), True)
LOSS = "train/box_loss"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_setup(tmp_path_factory.mktemp("tiny"), images=4)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One for all tests, since MLflow takes seconds to create it."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow') / 'mlflow.db'}"


@pytest.fixture(autouse=True)
def offline(store, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracking, "CALLBACKS", {})
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


def stop_after(count):
    @register_callback
    def stop(epoch):
        if epoch.number == count:
            raise KeyboardInterrupt


def column(folder, name=LOSS):
    return [(row["epoch"], pytest.approx(row[name], rel=1e-4, abs=1e-9)) for row in results(folder)]


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(LOSS)]


def mlflow_runs():
    from mlflow import MlflowClient

    experiment = MlflowClient().get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    return MlflowClient().search_runs([experiment.experiment_id])


def in_mlflow(run, name=LOSS):
    from mlflow import MlflowClient

    return sorted((point.step, point.value) for point in MlflowClient().get_metric_history(run.info.run_id, name))


def wandb_records(file):
    """A header of 7 bytes, then LevelDB's log format: blocks of 32 kB, in which a record may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start, pieces = file.read_bytes(), 7, b""
    while start + 7 <= len(content):
        if (room := -start % 32768) and room < 7:
            start += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, start)
        pieces, start = pieces + content[start + 7 : start + 7 + length], start + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def in_wandb(place):
    """The ids of the runs, and their points."""
    records = [record for file in place.glob("wandb/offline-run-*/*.wandb") for record in wandb_records(file)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    ids = {record.run.run_id for record in records if record.HasField("run")}
    return ids, sorted((row["_step"], row[LOSS]) for row in rows)


def test_the_command_feeds_all_trackers_and_the_documented_callback_without_telemetry(tiny, tmp_path):
    """In a new process, without the variables by which MLflow knows a test. A hook stops any use of the network."""
    [plugin] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tracking.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "keep_best.py").write_text(plugin)
    script = """
        import os, sys
        def watch(event, arguments):
            if event == "socket.getaddrinfo" or event == "socket.connect" and not isinstance(arguments[1], str):
                os._exit(99)
        sys.addaudithook(watch)
        import train
        sys.exit(train.main())
    """
    flags = map(str, as_flags(tiny | ALL | {"plugin": "keep_best.py", "set": "iou_type=eiou"}))
    kept = "PATH", "HOME", "OMP_NUM_THREADS", "YOLOV5_IOU_CACHE", "WANDB_MODE", "MLFLOW_TRACKING_URI"
    environment = {name: os.environ[name] for name in (*kept, "MLFLOW_EXPERIMENT_NAME") if name in os.environ}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *flags],
        env=environment | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "failed" not in done.stderr
    folder, [run], (ids, points) = tmp_path / "runs/train/exp", mlflow_runs(), in_wandb(tmp_path)
    for found in in_tensorboard(folder), in_mlflow(run), points:
        assert found == column(folder)
    assert len(ids) == 1
    assert in_mlflow(run, "metrics/mAP_0.5-0.95") == column(folder, "metrics/mAP_0.5:0.95")
    assert (run.info.run_name, run.info.status) == ("train/exp", "FINISHED")
    assert {"hyp.iou_type": "eiou", "imgsz": "64", "cfg": "narrow.yaml"}.items() <= run.data.params.items()
    assert list(tmp_path.glob("best-1-0.*.pt"))

    [for_wandb] = [file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert b"hyp.iou_type" in for_wandb
    for private in str(tmp_path.parent), str(ROOT), "Run folder":
        assert private.encode() not in for_wandb
        assert private not in str(run.data)
    assert not list(tmp_path.glob("wandb/offline-run-*/files/*"))
    assert not list(tmp_path.glob("home/**/telemetry.json"))  # where MLflow would keep an identifier


def test_a_resumed_run_continues_the_same_tracked_runs(tiny, tmp_path):
    stop_after(2)
    with pytest.raises(KeyboardInterrupt):
        train_in(tmp_path / "run", tiny | ALL, epochs=3)
    assert [run.info.status for run in mlflow_runs()] == ["KILLED"]
    folder = train.run(resume=tmp_path / "run", epochs=4).folder
    [run], (ids, points) = mlflow_runs(), in_wandb(tmp_path)
    assert len(results(folder)) == 4
    for found in in_tensorboard(folder), in_mlflow(run), points:
        assert found == column(folder)
    assert len(ids) == 1
    assert (run.info.status, run.data.params["epochs"], run.data.tags["resumed.epochs"]) == ("FINISHED", "3", "4")


def test_trackers_are_off_unless_asked_for_and_a_late_one_gets_all_epochs(tiny, tmp_path):
    folder = train_in(tmp_path / "run", tiny)
    assert not [*tmp_path.glob("wandb"), *folder.glob("events*"), *folder.glob("tracking.yaml")]
    train.run(resume=folder, tensorboard=True, mlflow=True)
    [run] = mlflow_runs()
    assert in_tensorboard(folder) == column(folder)
    assert in_mlflow(run) == column(folder)


def test_a_deleted_run_and_a_reused_folder_each_start_a_new_tracked_run(tiny, tmp_path):
    folder = train_in(tmp_path / "run", tiny, mlflow=True, tensorboard=True)
    from mlflow import MlflowClient

    MlflowClient().delete_run(mlflow_runs()[0].info.run_id)
    train.run(resume=folder, epochs=3)
    assert [in_mlflow(run) for run in mlflow_runs()] == [column(folder)]
    train_in(folder, tiny, mlflow=True, tensorboard=True, epochs=1, exist_ok=True)
    assert sorted(len(in_mlflow(run)) for run in mlflow_runs()) == [1, 3]
    assert in_tensorboard(folder) == column(folder)


def test_a_server_that_is_down_costs_a_warning_and_resuming_sends_the_rest(tiny, store, tmp_path, monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and it does not listen
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        folder = train_in(tmp_path / "run", tiny, mlflow=True)
    warnings = capsys.readouterr().err
    assert (warnings.count("--mlflow failed"), warnings.count("--mlflow lacks 2 epochs")) == (1, 1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    train.run(resume=folder)
    assert [in_mlflow(run) for run in mlflow_runs()] == [column(folder)]


def test_runs_that_start_together_create_one_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'new.db'}")
    script = "import pathlib, utils.trackers as t; t.TRACKERS['mlflow'](t.TrackedRun(pathlib.Path(), {}), None, 0)"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    starts = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [process.wait() for process in starts] == [0, 0]
    assert len(mlflow_runs()) == 2


def test_wandb_without_a_login_asks_no_question(tiny, tmp_path, monkeypatch, capsys):
    from wandb.errors import term

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(term, "can_use_terminput", lambda: pytest.fail("At a terminal, it would wait for a key"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        folder = train_in(tmp_path / "run", tiny, wandb=True)
    assert "--wandb failed, and training goes on. You are not logged in" in capsys.readouterr().err
    assert len(results(folder)) == 2


def test_a_failing_tracker_is_tried_ever_less_often_and_catches_up(tiny, tmp_path, monkeypatch):
    log, finished, tries = trackers._TensorBoard.log, [0], []
    register_callback(lambda epoch: finished.append(epoch.number))  # it is called after the trackers

    def unsteady(tracker, values, step):
        tries.append(len(finished))
        if len(finished) < 6:
            raise OSError("no space")
        log(tracker, values, step)

    monkeypatch.setattr(trackers._TensorBoard, "log", unsteady)
    folder = train_in(tmp_path / "run", tiny, tensorboard=True, epochs=7, noval=True)
    assert sorted(set(tries)) == [1, 2, 4, 7]
    assert in_tensorboard(folder) == column(folder)


def test_a_callback_sees_each_saved_epoch(tiny, tmp_path):
    seen = []
    register_callback(lambda epoch: seen.append("replaced"), "watch")
    register_callback(lambda epoch: seen.append((epoch, len(results(epoch.folder)))), "watch")
    folder = train_in(tmp_path / "run", tiny, epochs=3, val_period=2)
    assert [(epoch.number, saved, epoch.is_last) for epoch, saved in seen] == [(1, 1, 0), (2, 2, 0), (3, 3, 1)]
    assert [(epoch.is_best, "fitness" in epoch.results) for epoch, _ in seen[:2]] == [(False, False), (True, True)]
    assert [(row["epoch"], row[LOSS]) for row in seen[-1][0].history] == column(folder)


@pytest.mark.parametrize("error", [ZeroDivisionError("oh"), SystemExit(1)])
def test_a_callback_cannot_change_or_end_a_run(tiny, tmp_path, capsys, error):
    plain = train_in(tmp_path / "plain", tiny)

    @register_callback
    def vandal(epoch):
        epoch.results[LOSS] = 0
        epoch.history.clear()
        raise error

    assert_same_run(train_in(tmp_path / "run", tiny), plain)
    assert capsys.readouterr().err.count(f"vandal failed, and training goes on. {type(error).__name__}") == 1


def test_a_missing_library_is_refused_before_the_run_has_a_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install '.\[wandb\]'"):
        train_in(tmp_path / "run", tiny, wandb=True)
    assert not (tmp_path / "run").exists()

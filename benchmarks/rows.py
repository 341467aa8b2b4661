"""The work that is timed. Both sides get the same flags."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.process import Job, run
from benchmarks.sides import Side, ours
from utils.yaml_file import ROOT

STUDY_LOSSES, STUDY_SEEDS = ("ciou", "eiou"), 2
EXPORT_SUFFIXES = {"onnx": ".onnx", "torchscript": ".torchscript", "openvino": "_openvino_model"}


@dataclass(frozen=True)
class Row:
    title: str
    work: Callable[[Side], Job]
    unit: str = "s"
    against_ourselves: Callable[[Side], Job] | None = None  # the baseline, where it is another way to use this trainer

    @property
    def scale(self) -> int:
        return {"s": 1, "ms": 1000}[self.unit]


def _train(side: Side, *flags: object) -> Job:
    return side.job("train", "--data", side.workspace.data, "--weights", side.workspace.weights, *flags)


def _train_in_float32(side: Side) -> Job:
    """The peer has no such flag: on a CPU it knows no other precision."""
    return _train(side, "--epochs", 3, "--batch-size", 16, *([] if side.is_peer else ["--precision", "fp32"]))


def _val(side: Side, *flags: object, weights: Path | None = None) -> Job:
    return side.job("val", "--data", side.workspace.data, "--weights", weights or side.workspace.weights, *flags)


def _detect(side: Side, weights: Path | None = None, source: Path | None = None) -> Job:
    workspace = side.workspace
    return side.job("detect", "--weights", weights or workspace.weights, "--source", source or workspace.images)


def _train_small(side: Side, *flags: object) -> Job:
    return _train(side, "--weights", "", "--cfg", ROOT / "models/yolov5s.yaml", "--epochs", 1, *flags)


def _small_weights(side: Side) -> Path:
    """A yolov5s in this side's own format, barely trained."""
    project = side.workspace.folder / side.title[:8]
    if not project.exists():
        run(_train_small(side, "--imgsz", 64, "--noplots", "--project", project))
    return project / "exp/weights/last.pt"


def _on_other_data(side: Side, epochs: int) -> list[object]:
    workspace = side.workspace
    return ["--data", workspace.other_data, "--weights", workspace.weights, "--imgsz", 320, "--epochs", epochs]


def _detect_exported(kind: str, side: Side) -> Job:
    """Both sides run the file that we export."""
    weights = side.workspace.weights
    exported = weights.with_name(weights.stem + EXPORT_SUFFIXES[kind])
    if not exported.exists():
        run(ours(side.workspace).job("export", "--weights", weights, "--include", kind))
    return _detect(side, exported)


def _samples(cache: str, side: Side, large: bool = False) -> Job:
    return side.probe("samples", side.workspace.large_data if large else side.workspace.data, cache)


def _one_image(side: Side) -> Job:
    return side.probe("api", side.workspace.weights, min(side.workspace.images.iterdir()), side.workspace.device)


def _study(side: Side) -> Job:
    return side.job("compare", *_on_other_data(side, 3), "--losses", *STUDY_LOSSES, "--seeds", STUDY_SEEDS)


def _runs_one_by_one(side: Side) -> Job:
    jobs = [
        side.job("train", *_on_other_data(side, 3), "--set", f"iou_type={loss}", "--seed", seed)
        for loss in STUDY_LOSSES
        for seed in range(STUDY_SEEDS)
    ]
    return Job([command for job in jobs for command in job.commands], side.environment)


ROWS = {
    "train": Row("`train.py --epochs 3 --batch 16`", lambda side: _train(side, "--epochs", 3, "--batch-size", 16)),
    "train-fp32": Row("The same with `--precision fp32`", _train_in_float32),
    "val": Row("`val.py`", _val),
    "val-map-only": Row("`val.py --map-only`", lambda side: _val(side, *([] if side.is_peer else ["--map-only"]))),
    "detect": Row("`detect.py`", _detect),
    "help": Row("`train.py --help`", lambda side: side.job("train", "--help")),
    "mistake": Row("`train.py --epochz 3`", lambda side: side.job("train", "--epochz", 3, status=2)),
    "samples": Row("A sample, default flags", partial(_samples, ""), "ms"),
    "samples-cached": Row("A sample, `--cache ram`", partial(_samples, "ram"), "ms"),
    "samples-uncached": Row("A sample, `--cache none`", partial(_samples, "none"), "ms"),
    "large": Row("A sample from 12 MP, default flags", partial(_samples, "", large=True), "ms"),
    "large-uncached": Row("A sample from 12 MP, `--cache none`", partial(_samples, "none", large=True), "ms"),
    "train-s": Row("yolov5s: `train.py --epochs 1`", _train_small),
    "val-s": Row("yolov5s: `val.py`", lambda side: _val(side, weights=_small_weights(side))),
    "detect-s": Row("yolov5s: `detect.py`", lambda side: _detect(side, _small_weights(side))),
    "train-320": Row(
        "Other data: `train.py --img 320 --epochs 3`", lambda side: side.job("train", *_on_other_data(side, 3))
    ),
    "train-batch-1": Row(
        "`train.py --epochs 1 --batch 1`", lambda side: _train(side, "--epochs", 1, "--batch-size", 1)
    ),
    "val-batch-1": Row("`val.py --batch 1`", lambda side: _val(side, "--batch-size", 1)),
    "video": Row("`detect.py` on 300 frames of 720p", lambda side: _detect(side, source=side.workspace.video)),
    "api": Row("The Python API on one image", _one_image, "ms"),
    **{kind: Row(f"`detect.py` with the {kind} export", partial(_detect_exported, kind)) for kind in EXPORT_SUFFIXES},
    "study": Row("`compare.py` with four runs, against four `train.py`", _study, against_ourselves=_runs_one_by_one),
}

"""Made-up scores, from which the statistics and reports of a study are tested without training."""

import csv
import tarfile

import numpy as np

from tests.support import ROOT
from utils.study.analysis import analyse
from utils.study.decision import Rules
from utils.study.facts import ArmFacts, Context
from utils.study.scores import METRIC_TITLES, RunScores, SplitScores


def made_up_run(score, classes):
    """A run that ends at `score`, or that diverges after its first epoch where that is None."""
    if score is None:
        return RunScores(device="cpu", by_epoch={1: 0.1}, divergence="The loss is NaN")
    split = SplitScores(
        metrics={metric: score for metric in METRIC_TITLES if metric != "map_small"} | {"map50": score + 0.2},
        by_iou=(score * np.linspace(1.5, 0.5, 10)).tolist(),
        by_class={index: score + 0.01 * index for index in range(classes)},
    )
    test = split.model_copy(update={"metrics": dict.fromkeys(METRIC_TITLES, 1 - score)})
    return RunScores(device="cpu", by_epoch={1: 0.1, 2: score}, splits={"val": split, "test": test})


def made_up_findings(
    scores, classes=(("cat", 5), ("dog", 7)), notes=(), command="python compare.py", latencies=None, **rules
):
    """`scores` maps each arm's label to its score with each seed. Labels such as `A + B` make a design."""
    runs = [[made_up_run(score, len(classes)) for score in arm] for arm in scores.values()]
    is_design = "baseline" in scores
    changes = [frozenset(label.split(" + ")) - {"baseline"} if is_design else frozenset() for label in scores]
    names = sorted(frozenset().union(*changes))
    if max(map(len, changes)) > 1:
        rules["ticks"] = np.array([[name in own for own in changes] for name in names])
    arms = [
        ArmFacts(label, label, own, 0, 1_760_000, 4_120_000_000, latency, 0.987)
        for label, own, latency in zip(scores, changes, latencies or [0.0123] * len(scores), strict=True)
    ]
    settings = {"Dataset": "pets.yaml"}
    context = Context("A study", settings, arms, names, "val", "on val", "a CPU", list(classes), list(notes), command)
    return analyse(runs, Rules(**rules), context)


def unpack_released_study(folder):
    """What version 0.1 stored: a study of 2 seeds, stopped in a third, with its data and starting weights.

    Returns the options that began it. Its model has four convolutions, so other tests use them for their speed.
    """
    with tarfile.open(ROOT / "tests/reference/format-1-study.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    options = {"data": folder / "shapes/data.yaml", "weights": folder / "start.pt", "imgsz": 64, "batch_size": 4}
    return options | {"epochs": 2, "noplots": True, "device": "cpu", "project": folder}


def csv_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))

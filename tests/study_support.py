"""Made-up scores, from which the statistics and reports of a study are tested without training."""

import numpy as np

from utils.study.analysis import Context, analyse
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


def made_up_findings(scores, classes=(("cat", 5), ("dog", 7)), notes=(), command="python compare.py"):
    """`scores` maps each arm's label to its score with each seed."""
    runs = [[made_up_run(score, len(classes)) for score in arm] for arm in scores.values()]
    context = Context("A study", {"Dataset": "pets.yaml"}, list(scores), list(notes), command)
    return analyse(list(scores), runs, classes, context)

"""Labels that are probably wrong or missing: where the model disagrees with them far more than it usually does.

Two things can surprise: a confident false alarm, and a label with less support than most labels like it. Each surprise
is -ln of a probability, so they add up: a label with the wrong class or box causes both.
"""

import numpy as np

from utils.evaluation.matching import MATCH_IOU
from utils.evaluation.scenes import Scene, Scenes

SUSPICIONS = "wrong class", "wrong box", "missing label", "double label", "no object"
WRONG_CLASS, WRONG_BOX, MISSING_LABEL, DOUBLE_LABEL, NO_OBJECT = range(len(SUSPICIONS))

# `row` is the label's row in the split, or -1 where it is missing. `detection` is NaN where there is none.
SUSPECT = np.dtype([("score", "f4"), ("suspicion", "i1"), ("image", "i4"), ("row", "i8"), ("detection", "f4", 6)])
MIN_SURPRISE = np.log(10)  # a label that no detection disputes is suspect where nine in ten like it are found
TWIN_IOU = 0.85  # two labels that overlap so much are on one object
MOVED_IOU = 0.2  # a box that overlaps a label less is more often a neighbour than the same object


def find_suspects(scenes: Scenes, thresholds: np.ndarray) -> np.ndarray:
    """A `SUSPECT` for each, with the likeliest first. Only detections above their class's threshold accuse a label."""
    surprises = _label_surprises(scenes)
    found = [_suspects(scene, thresholds, surprises[scene.rows]) for scene in scenes]
    suspects = np.concatenate([np.empty(0, SUSPECT), *found])
    return suspects[np.argsort(-suspects["score"], kind="stable")]


def _label_surprises(scenes: Scenes) -> np.ndarray:
    """(m,) for the split's rows: how rare so little support is among labels of that class, and of that size."""
    split = scenes.split
    support = np.full(len(split.classes), np.nan)
    for scene in scenes:
        support[scene.rows] = scene.support
    scored = ~np.isnan(support)
    octaves = np.floor(np.log2((split.boxes[:, 2:] - split.boxes[:, :2]).prod(1)) / 2)  # of the side
    shares = [_share_at_most(support[scored], groups[scored]) for groups in (split.classes, octaves)]
    surprises = np.zeros(len(support))
    surprises[scored] = -np.log(shares).mean(0)
    return surprises


def _share_at_most(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each of the `values` in [0, 1], the share of its group that is no higher."""
    floors = 2.0 * groups
    ordered = np.sort(floors + values)
    start, own, end = (ordered.searchsorted(floors + offset, "right") for offset in (-0.5, values, 1))
    return (own - start) / (end - start)


def _suspects(scene: Scene, thresholds: np.ndarray, label_surprise: np.ndarray) -> np.ndarray:
    support, confident = scene.support, scene.above(thresholds)
    rows, pairs = confident.detections, confident.near_misses()
    alarm_surprise = -np.log1p(-rows[:, 4].clip(max=0.999))

    # A false alarm accuses a label that it outweighs: one of another class in its place, or one of its class nearby.
    same = rows[pairs.detection, 5] == scene.classes[pairs.label]
    is_near = pairs.iou >= np.where(same, MOVED_IOU, MATCH_IOU)
    accusing = pairs.closest(is_near & (rows[pairs.detection, 4] > support[pairs.label]))
    accused, first = np.unique(accusing.label, return_index=True)
    accusers = accusing.detection[first]
    is_alone = ~confident.hits
    is_alone[accusing.detection] = is_alone[pairs.detection[pairs.iou >= MATCH_IOU]] = False

    is_found, is_open = confident.support > 0, np.ones(len(support), bool)
    is_open[accused] = False
    (unfound,) = (is_open & ~is_found).nonzero()
    twins, others, _ = scene.labels_near(scene.boxes[unfound], scene.label_images[unfound], TWIN_IOU)
    doubled = np.unique(unfound[twins[is_found[others]]])
    is_open[doubled] = False
    is_unseen = is_open & (support == 0) & (label_surprise >= MIN_SURPRISE) & (thresholds[scene.classes] < 1)

    kinds = np.where(rows[accusers, 5] == scene.classes[accused], WRONG_BOX, WRONG_CLASS)

    def labels(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scene.label_images[chosen], scene.rows[chosen]

    groups = (
        (alarm_surprise[accusers] + label_surprise[accused], kinds, *labels(accused), rows[accusers]),
        (alarm_surprise[is_alone], MISSING_LABEL, confident.detection_images[is_alone], -1, rows[is_alone]),
        (label_surprise[doubled] + MIN_SURPRISE, DOUBLE_LABEL, *labels(doubled), np.nan),
        (label_surprise[is_unseen], NO_OBJECT, *labels(is_unseen), np.nan),
    )
    tables = [np.empty(len(group[0]), SUSPECT) for group in groups]
    for table, group in zip(tables, groups, strict=True):
        table["score"], table["suspicion"], table["image"], table["row"], table["detection"] = group
    return np.concatenate(tables)

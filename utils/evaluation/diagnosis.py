"""What a validation says beyond its scores: the thresholds to use, the errors, and the labels to check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from utils.evaluation.advice import Advice, advise
from utils.evaluation.error_kinds import ErrorCosts, error_costs
from utils.evaluation.scenes import Scenes
from utils.evaluation.scoring import Metrics
from utils.evaluation.suspects import find_suspects
from utils.evaluation.validation import Validation, Validator
from utils.inference.classes import ClassMap

COUNTS = "image", "labels", "hits", "false_alarms", "misses"


@dataclass(frozen=True)
class Diagnosis:
    metrics: Metrics
    advice: Advice
    detect_flags: str  # with which detect.py gives the `scenes`
    costs: ErrorCosts  # of the detections behind the mAP
    scenes: Scenes  # with detect.py's detections, at every confidence
    counts: np.ndarray  # a record of `COUNTS` for each scored image, at the advised thresholds
    suspects: np.ndarray  # see `find_suspects`
    merged: Sequence[str]  # see `ClassMap`

    @property
    def thresholds(self) -> dict[str, float]:
        """The advice, by the names that detect.py has for the classes."""
        if self.merged:
            return dict.fromkeys(self.merged, self.advice.classes[0].threshold)
        return {row.name: row.threshold for row in self.advice.classes}

    @property
    def names(self) -> list[str]:
        return [row.name for row in self.metrics.per_class]


def diagnose(validator: Validator, validation: Validation, min_precision: float | None = None) -> Diagnosis | None:
    """None unless `validation` has been through `as_detected`."""
    if validation.delivered is None:
        return None
    split, names, metrics = validator.reader.split, validator.names, validation.metrics
    classes = validator.classes or ClassMap.in_order(names)
    known = {index for index in classes.numbers if index is not None}
    advice = advise(metrics.curves, names, known or range(len(names)), min_precision)
    thresholds, scenes = advice.thresholds(len(names)), Scenes(split, validation.delivered, metrics.matches)
    return Diagnosis(
        metrics,
        advice,
        validation.detect_flags,
        error_costs(Scenes(split, validation.detections, metrics.ap_matches), len(names)),
        scenes,
        _count(scenes, thresholds),
        find_suspects(scenes, thresholds),
        classes.merged,
    )


def _count(scenes: Scenes, thresholds: np.ndarray) -> np.ndarray:
    labels, hits, found = np.zeros((3, len(scenes.split)), int)
    for scene in (scene.above(thresholds) for scene in scenes):
        np.add.at(labels, scene.label_images, 1)
        np.add.at(hits, scene.detection_images[scene.hits], 1)
        np.add.at(found, scene.detection_images, 1)
    columns = np.arange(len(labels)), labels, hits, found - hits, labels - hits
    return np.rec.fromarrays(columns, [(name, int) for name in COUNTS])[scenes.images]

"""What a validation says beyond its scores: the thresholds to use, the errors, and the labels to check."""

from dataclasses import dataclass

import numpy as np

from utils.evaluation.advice import Advice, advise
from utils.evaluation.error_kinds import ErrorCosts, error_costs
from utils.evaluation.scenes import Scene, Scenes
from utils.evaluation.scoring import Metrics
from utils.evaluation.suspects import find_suspects
from utils.evaluation.validation import Validation, Validator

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

    @property
    def names(self) -> list[str]:
        return [row.name for row in self.metrics.per_class]


def diagnose(validator: Validator, validation: Validation, min_precision: float | None = None) -> Diagnosis | None:
    """None unless `validation` has been through `as_detected`."""
    if validation.delivered is None:
        return None
    split, names, metrics = validator.reader.split, validator.names, validation.metrics
    known = {index for index in validator.classes.numbers if index is not None} if validator.classes else None
    advice = advise(metrics.curves, names, known or range(len(names)), min_precision)
    thresholds, scenes = advice.thresholds(len(names)), Scenes(split, validation.delivered, metrics.matches)
    return Diagnosis(
        metrics,
        advice,
        validation.detect_flags,
        error_costs(Scenes(split, validation.detections, metrics.ap_matches), len(names)),
        scenes,
        np.array([_count(scene.above(thresholds)) for scene in scenes], [(name, "i4") for name in COUNTS]),
        find_suspects(scenes, thresholds),
    )


def _count(scene: Scene) -> tuple[int, ...]:
    labels, hits = len(scene.rows), int(scene.hits.sum())
    return scene.image, labels, hits, len(scene.detections) - hits, labels - hits

"""Scoring an export on val, beside the model that it was made from."""

from pathlib import Path
from typing import NamedTuple

import torch

from utils.console import say, silence, warn
from utils.datasets.split import Dataset
from utils.evaluation.validation import Validator
from utils.inference.classes import map_classes
from utils.inference.preprocessing import Size
from utils.inference.runtime import ExportedRuntime, LoadedModel, NetworkRuntime, Runtime

NOTABLE_LOSS = 2.0  # points of mAP50-95; int8 usually loses under 1


class Scores(NamedTuple):
    """mAP50-95, in points from 0 to 100."""

    model: float
    export: float

    def report(self) -> None:
        lost = round(self.model, 2) - round(self.export, 2)  # so that the printed figures add up
        change = f"lost {lost:.2f}" if lost >= 0 else f"gained {-lost:.2f}"
        say(f"It {change} points of mAP50-95 on val: {self.model:.2f} for the model, {self.export:.2f} for the export")
        if lost > NOTABLE_LOSS:
            warn("That is a large loss. Unless val is very small, use a float export of this model")


class AccuracyCheck:
    """The model is scored on the same canvas as the export, so that only the conversion makes a difference."""

    def __init__(self, network: LoadedModel, dataset: Dataset, size: Size, device: torch.device) -> None:
        self.network, self.device = network, device
        with silence():
            classes = map_classes(network.model.names, dataset.names, dataset.description)
        split, tile = dataset.splits["val"], network.preprocessing.tile
        self.validator = Validator(split, dataset.names, imgsz=max(size), batch_size=8, classes=classes, tile=tile)
        self._model_scores: dict[Size | None, float] = {}

    def __call__(self, path: Path) -> Scores:
        """An export that has lost over half of the mAP is broken, and raises a ValueError."""
        exported = ExportedRuntime(path, self.device)
        if exported.input_size not in self._model_scores:
            runtime = NetworkRuntime(self.network.model, self.device, self.network.preprocessing)
            runtime.input_size = exported.input_size
            self._model_scores[exported.input_size] = self._score(runtime)
        scores = Scores(self._model_scores[exported.input_size], self._score(exported))
        if scores.model - scores.export > max(scores.model / 2, NOTABLE_LOSS):
            raise ValueError(f"its mAP50-95 on val is {scores.export:.1f}, and the model's is {scores.model:.1f}")
        return scores

    def _score(self, runtime: Runtime) -> float:
        return 100 * self.validator(runtime).metrics.map

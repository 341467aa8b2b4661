"""What study.json holds, and how it tells that an arm is no longer the one whose runs are stored."""

import hashlib
import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from utils.changes import describe_changes
from utils.hyp import AUTO, RECIPE_KEYS, V61
from utils.metrics import BASES
from utils.study.arms import Arm
from utils.study.conditions import Conditions
from utils.study.decision import FIRST_LOOK
from utils.study.networks import Network
from utils.study.probes import Probe, same

# What a study of format 1 did without storing it.
_SCORING_OF_FORMAT_1 = {"score_on": "val", "nms": "iou"}
_HYP_OF_FORMAT_1 = {"assigner": "yolov5", "recipe": V61} | dict.fromkeys(RECIPE_KEYS[AUTO])


class _ArmRecord(BaseModel):
    label: str
    folder: str = Field(pattern=r"^\w[\w.-]*$")  # so that it lies inside the study
    settings: dict[str, Any]
    probe: Probe | None = None
    model_probe: Probe | None = None
    source: str | None = None  # a digest of the loss function, which format 1 stored in place of a probe


class StudyRecord(BaseModel):
    format: Literal[2] = 2
    conditions: Conditions
    is_sequential: bool = False  # once scores have decided how many runs were made, all later intervals allow for it
    first_look: int | None = Field(default=None, ge=FIRST_LOOK)  # the seeds from which --minutes may stop
    folds: list[int] = []  # with --folds, that of each image of train and val
    arms: list[_ArmRecord] = []

    def arm_changes(self, arms: Sequence[Arm], networks: Sequence[Network]) -> list[str]:
        """A label that now means other settings, or settings whose code now computes something else."""
        before = {arm.label: arm.settings for arm in self.arms}
        labels_by_change: dict[str, list[str]] = {}
        for arm, network in zip(arms, networks, strict=True):
            changes = [_without_digests(line) for line in describe_changes(before.get(arm.label, {}), arm.settings)]
            changes = changes if arm.label in before else []
            entry = self._entry_of(arm)
            if entry and _loss_was_edited(entry, arm):
                changes.append("the code of the loss or the assigner changed")
            if entry and entry.model_probe and not same(entry.model_probe, network.probe):
                changes.append("the code of the model changed: it computes other values from the same weights")
            for change in changes:
                labels_by_change.setdefault(change, []).append(arm.label)
        return [f"{change}, in {', '.join(labels)}" for change, labels in labels_by_change.items()]

    def enter(self, arm: Arm, network: Network) -> str:
        """The name of the arm's folder, after adding the arm where it is new."""
        entry = self._entry_of(arm)
        if not entry:
            name = re.sub(r"[^a-z0-9_.]+", "-", arm.label.lower().removesuffix(".yaml"))[:60].strip("-.") or "arm"
            if re.search(r"\.[a-z]+$", name):  # it must not look like a file, such as study.json
                name = name.replace(".", "-")
            taken = {other.folder for other in self.arms}
            numbered = (f"{name}-{number}" for number in itertools.count(2))
            name = next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)
            self.arms.append(entry := _ArmRecord(label=arm.label, folder=name, settings=arm.settings))
        entry.probe, entry.model_probe = entry.probe or arm.probe, entry.model_probe or network.probe
        return entry.folder

    def _entry_of(self, arm: Arm) -> _ArmRecord | None:
        return next((entry for entry in self.arms if entry.settings == arm.settings), None)

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, record: Any) -> Any:
        match record:
            case {"format": 1, "conditions": {"settings": {**settings}} as conditions, "arms": [*arms]}:
                conditions = {**conditions, "settings": settings | _SCORING_OF_FORMAT_1}
                return {"format": 2, "conditions": conditions, "arms": list(map(_arm_of_format_1, arms))}
        return record


def _arm_of_format_1(arm: Any) -> Any:
    match arm:
        case {"recipe": {"loss source": source, **settings}}:
            return arm | {"settings": settings | _HYP_OF_FORMAT_1, "source": source}
    return arm


def _without_digests(change: str) -> str:
    return re.sub(r"^--(cfg|weights) was .*", r"the content of its \1 changed", change)


def _loss_was_edited(entry: _ArmRecord, arm: Arm) -> bool:
    if entry.probe:
        return not same(entry.probe, arm.probe)
    if entry.source and arm.is_registered:
        source = inspect.getsource(BASES[arm.hyp.base].function)
        return not hashlib.sha256(source.encode()).hexdigest().startswith(entry.source)
    return False

"""A study on disk.

study.json          the conditions, and each arm's folder and recipe
ARM/hyp.yaml        what the arm's runs train with
ARM/seed0/          an ordinary run folder
ARM/seed0.json      its scores; a run is finished once this exists
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from utils.errors import UserError
from utils.files import exclusively, remove_partial_files, replacing
from utils.study.arms import Arm, changed_keys
from utils.study.conditions import Conditions
from utils.study.scores import RunScores
from utils.training.folder import RunFolder
from utils.yaml_file import write_yaml

Stored = TypeVar("Stored", bound=BaseModel)

_RECORD = "study.json"
_ELSEWHERE = "start a new study with another --name"


class _ArmRecord(BaseModel):
    label: str
    folder: str = Field(pattern=r"^\w[\w.-]*$")  # so that it lies inside the study
    recipe: dict[str, Any]


class _StudyRecord(BaseModel):
    format: Literal[1] = 1
    conditions: Conditions
    arms: list[_ArmRecord] = []


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    label: str
    seed: int
    arm_folder: Path

    @property
    def folder(self) -> Path:
        return self.arm_folder / f"seed{self.seed}"

    @property
    def hyp_file(self) -> Path:
        return self.arm_folder / "hyp.yaml"

    @property
    def files(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def is_finished(self) -> bool:
        return self._scores_file.exists()

    def read_scores(self) -> RunScores:
        return _read(self._scores_file, RunScores, "Delete it, and the run is scored again")

    def write_scores(self, scores: RunScores) -> None:
        _write(self._scores_file, scores)

    @property
    def _scores_file(self) -> Path:
        return self.folder.with_suffix(".json")


@dataclass(frozen=True)
class Plan:
    runs: list[list[Run]]  # by arm and seed
    left_out: list[str]  # finished runs in the folder that were not asked for this time, as ARM/seedN


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold `folder`, which is new or a study, for this process alone."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / _RECORD).exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"{folder} holds other files, and no {_RECORD}. Leave it, and {_ELSEWHERE}")
    with exclusively(folder):
        remove_partial_files(folder)
        yield


def plan_runs(folder: Path, conditions: Conditions, arms: Sequence[Arm], seeds: int) -> Plan:
    """Start a study in `folder`, or add `arms` to the one that is there."""
    record = _StudyRecord(conditions=conditions)
    # A study that never saved anything, as after a batch too large for the GPU, binds nobody.
    if any(folder.glob("*/seed*.json")) or any(folder.glob("*/seed*/weights/last.pt")):
        record = _read(folder / _RECORD, _StudyRecord, f"Restore it, or {_ELSEWHERE}")
    changes = conditions.changes_since(record.conditions) + _arm_changes(record, arms)
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{folder} holds a study that was run under other conditions:{listed}\n"
            f"Its runs cannot be compared with new ones. Undo this to continue it, or {_ELSEWHERE}"
        )

    arm_folders = [folder / _enter(record, arm) for arm in arms]
    _write(folder / _RECORD, record)
    runs = [
        [Run(arm.label, seed, place) for seed in range(seeds)] for arm, place in zip(arms, arm_folders, strict=True)
    ]
    for arm, (first, *_) in zip(arms, runs, strict=True):
        first.arm_folder.mkdir(exist_ok=True)
        write_yaml(first.hyp_file, arm.hyp.as_dict())
    finished = {path.with_suffix("") for path in folder.glob("*/seed*.json")}
    left_out = finished - {run.folder for arm_runs in runs for run in arm_runs}
    return Plan(runs, sorted(path.relative_to(folder).as_posix() for path in left_out))


def _arm_changes(record: _StudyRecord, arms: Sequence[Arm]) -> list[str]:
    """A label that now means another hyp: its file or its function was edited, or --hyp or --set changed."""
    before = {arm.label: arm.recipe for arm in record.arms}
    labels_by_change: dict[str, list[str]] = {}
    for arm in arms:
        for key in changed_keys(before.get(arm.label, arm.recipe), arm.recipe):
            change = f"{key} was {before[arm.label].get(key)}, and is now {arm.recipe.get(key)}"
            labels_by_change.setdefault(change, []).append(arm.label)
    return [f"{change}, in {', '.join(labels)}" for change, labels in labels_by_change.items()]


def _enter(record: _StudyRecord, arm: Arm) -> str:
    """The name of the arm's folder, after adding the arm to `record` where it is new."""
    if known := next((entry for entry in record.arms if entry.recipe == arm.recipe), None):
        return known.folder
    name = re.sub(r"[^a-z0-9_.]+", "-", arm.label.lower().removesuffix(".yaml"))[:60].strip("-.") or "arm"
    taken = {entry.folder for entry in record.arms}
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    name = next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)
    record.arms.append(_ArmRecord(label=arm.label, folder=name, recipe=arm.recipe))
    return name


def _read(path: Path, kind: type[Stored], way_out: str) -> Stored:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        if any(fault["loc"] == ("format",) for fault in error.errors()):
            raise UserError(f"{path} has a format that this version does not read. Update yolov5-iou") from None
        raise UserError(f"{path} is damaged. {way_out}") from None


def _write(path: Path, content: BaseModel) -> None:
    with replacing(path) as partial:
        partial.write_text(content.model_dump_json(indent=1) + "\n", encoding="utf-8")

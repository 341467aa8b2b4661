"""A study on disk.

study.json          the conditions, and each arm's folder and settings
ARM/seed0/          an ordinary run folder
ARM/seed0.json      its scores; a run is finished once this exists
"""

import hashlib
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from utils.changes import describe_changes
from utils.errors import UserError
from utils.files import RUN_MARKER, exclusively, remove_partial_files, replacing
from utils.hyp import V61, Hyp
from utils.metrics import BASES
from utils.study.arms import Arm
from utils.study.conditions import Conditions
from utils.study.probes import Probe, same
from utils.study.scores import RunScores
from utils.training.folder import RunFolder

Stored = TypeVar("Stored", bound=BaseModel)

_RECORD = "study.json"
_ADDED_IN_FORMAT_2 = {"assigner": "yolov5", "recipe": V61, "pretrained_lr": None, "scratch_lr": None}
_ELSEWHERE = "start a new study with another --name"


class _ArmRecord(BaseModel):
    label: str
    folder: str = Field(pattern=r"^\w[\w.-]*$")  # so that it lies inside the study
    settings: dict[str, Any]
    probe: Probe | None = None
    source: str | None = None  # a digest of the loss function, which format 1 stored in place of a probe


class StudyRecord(BaseModel):
    format: Literal[2] = 2
    conditions: Conditions
    model_probe: Probe | None = None
    arms: list[_ArmRecord] = []

    @model_validator(mode="before")
    @classmethod
    def _read_format_1(cls, record: Any) -> Any:
        match record:
            case {"format": 1, "arms": [*arms]}:
                return record | {"format": 2, "arms": list(map(_arm_of_format_1, arms))}
        return record


def _arm_of_format_1(arm: Any) -> Any:
    match arm:
        case {"recipe": {"loss source": source, **settings}}:
            return arm | {"settings": settings | _ADDED_IN_FORMAT_2, "source": source}
    return arm


@dataclass(frozen=True)
class StudyRun:
    """One arm with one seed."""

    label: str
    seed: int
    arm_folder: Path
    hyp: Hyp = field(compare=False)

    @property
    def folder(self) -> Path:
        return self.arm_folder / f"seed{self.seed}"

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
class StudyRuns:
    by_arm: list[list[StudyRun]]  # and then by seed
    left_out: list[str]  # finished runs in the folder that were not asked for this time, as ARM/seedN


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold `folder`, which is new or a study, for this process alone."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / _RECORD).exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"{folder} holds other files, and no {_RECORD}. Leave it, and {_ELSEWHERE}")
    with exclusively(folder):
        remove_partial_files(folder)
        (folder / RUN_MARKER).touch()
        yield


def stored_study(folder: Path) -> StudyRecord | None:
    """None until a run has saved something, so an empty study folder accepts any options, such as a smaller batch."""
    if (folder / _RECORD).exists() and (
        any(folder.glob("*/seed*.json")) or any(folder.glob("*/seed*/weights/last.pt"))
    ):
        return _read(folder / _RECORD, StudyRecord, f"Restore it, or {_ELSEWHERE}")
    return None


def plan_runs(folder: Path, conditions: Conditions, model_probe: Probe, arms: Sequence[Arm], seeds: int) -> StudyRuns:
    """Start a study in `folder`, or add `arms` to the one that is there."""
    record = stored_study(folder) or StudyRecord(conditions=conditions)
    record.model_probe = record.model_probe or model_probe
    record.conditions.settings.setdefault("precision", conditions.settings["precision"])  # format 1 stored none
    changes = conditions.changes_since(record.conditions) + _arm_changes(record, arms)
    if not changes and not same(record.model_probe, model_probe):
        changes.append("the code of the model changed: it computes other values from the same weights")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{folder} holds a study that was run under other conditions:{listed}\n"
            f"Its runs cannot be compared with new ones. Undo this to continue it, or {_ELSEWHERE}"
        )

    arm_folders = [folder / _enter(record, arm) for arm in arms]
    _write(folder / _RECORD, record)
    runs = [
        [StudyRun(arm.label, seed, place, arm.hyp) for seed in range(seeds)]
        for arm, place in zip(arms, arm_folders, strict=True)
    ]
    finished = {path.with_suffix("") for path in folder.glob("*/seed*.json")}
    left_out = finished - {run.folder for arm_runs in runs for run in arm_runs}
    return StudyRuns(runs, sorted(path.relative_to(folder).as_posix() for path in left_out))


def _arm_changes(record: StudyRecord, arms: Sequence[Arm]) -> list[str]:
    """A label that now means another hyp, or a hyp whose loss now computes something else."""
    before = {arm.label: arm.settings for arm in record.arms}
    labels_by_change: dict[str, list[str]] = {}
    for arm in arms:
        changes = describe_changes(before.get(arm.label, arm.settings), arm.settings)
        if (entry := _entry_of(record, arm)) and _was_edited(entry, arm):
            changes.append("the code of the loss or the assigner changed")
        for change in changes:
            labels_by_change.setdefault(change, []).append(arm.label)
    return [f"{change}, in {', '.join(labels)}" for change, labels in labels_by_change.items()]


def _entry_of(record: StudyRecord, arm: Arm) -> _ArmRecord | None:
    return next((entry for entry in record.arms if entry.settings == arm.settings), None)


def _was_edited(entry: _ArmRecord, arm: Arm) -> bool:
    if entry.probe:
        return not same(entry.probe, arm.probe)
    if entry.source and arm.is_registered:
        source = inspect.getsource(BASES[arm.hyp.base].function)
        return not hashlib.sha256(source.encode()).hexdigest().startswith(entry.source)
    return False


def _enter(record: StudyRecord, arm: Arm) -> str:
    """The name of the arm's folder, after adding the arm to `record` where it is new."""
    if known := _entry_of(record, arm):
        known.probe = known.probe or arm.probe
        return known.folder
    name = re.sub(r"[^a-z0-9_.]+", "-", arm.label.lower().removesuffix(".yaml"))[:60].strip("-.") or "arm"
    taken = {entry.folder for entry in record.arms}
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    name = next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)
    record.arms.append(_ArmRecord(label=arm.label, folder=name, settings=arm.settings, probe=arm.probe))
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

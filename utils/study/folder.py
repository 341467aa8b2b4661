"""A study on disk.

study.json          the conditions, and each arm's folder and settings
latency.json        the latest measurement of the networks
ARM/model.yaml      the architecture, where the arm has edits
ARM/seed0/          an ordinary run folder
ARM/seed0.json      its scores; a run is finished once this exists
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel, ValidationError

from utils.errors import UserError
from utils.files import RUN_MARKER, exclusively, remove_partial_files, replacing
from utils.hyp import Hyp
from utils.options.train import RunSettings
from utils.study.arms import Arm
from utils.study.conditions import Conditions, model_digests
from utils.study.latency import Latencies, measure_latencies
from utils.study.networks import Network
from utils.study.probes import Probe
from utils.study.record import StudyRecord
from utils.study.scores import RunScores
from utils.training.folder import RunFolder
from utils.training.precision import resolve_precision, unrecorded_precision
from utils.yaml_file import write_yaml

Stored = TypeVar("Stored", bound=BaseModel)

_RECORD = "study.json"
_ELSEWHERE = "start a new study with another --name"


@dataclass(frozen=True, eq=False)
class ArmFolder:
    """An arm as its runs need it, in whatever process or on whatever machine."""

    label: str
    path: Path  # absolute, as are the paths in `options`
    hyp: Hyp
    options: RunSettings
    first_seed: int
    digests: dict[str, str]  # of the files that each run reads anew
    probe: Probe

    def count_finished(self) -> int:
        return len(list(self.path.glob("seed*.json")))


@dataclass(frozen=True)
class StudyRun:
    """One arm with one seed."""

    arm: ArmFolder
    index: int  # among the arm's runs
    fold: int | None = field(compare=False)

    def __str__(self) -> str:
        return f"{self.arm.label}, seed {self.seed}" + ("" if self.fold is None else f", fold {self.fold}")

    @property
    def seed(self) -> int:
        return self.arm.first_seed + self.index

    @property
    def folder(self) -> Path:
        return self.arm.path / f"seed{self.seed}"

    @property
    def files(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def is_finished(self) -> bool:
        return self._scores_file.exists()

    def saved_epochs(self) -> int:
        try:
            return max(len(self.files.results.read_bytes().splitlines()) - 1, 0)
        except OSError:  # not there yet, or being replaced
            return 0

    def read_scores(self) -> RunScores:
        return _read_scores(self._scores_file)

    def write_scores(self, scores: RunScores) -> None:
        _write(self._scores_file, scores)

    @property
    def _scores_file(self) -> Path:
        return self.folder.with_suffix(".json")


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


def stored_study(folder: Path, device: torch.device) -> StudyRecord | None:
    """None until a run has saved something, so an empty study folder accepts any options, such as a smaller batch."""
    finished = finished_runs(folder)
    if not (folder / _RECORD).exists() or not (finished or any(folder.glob("*/seed*/weights/last.pt"))):
        return None
    record = _read(folder / _RECORD, StudyRecord, f"Restore it, or {_ELSEWHERE}")
    if "precision" not in record.conditions.settings:  # in format 1 it followed from the kind of device
        kind = _read_scores(min(finished).with_suffix(".json")).device if finished else device.type
        record.conditions.settings["precision"] = resolve_precision(unrecorded_precision(torch.device(kind)), device)
    return record


def save_record(folder: Path, record: StudyRecord) -> None:
    _write(folder / _RECORD, record)


def finished_runs(folder: Path) -> set[Path]:
    """Their folders."""
    return {path.with_suffix("") for path in folder.absolute().glob("*/seed*.json")}


def enter_arms(
    folder: Path, record: StudyRecord, conditions: Conditions, arms: Sequence[Arm], networks: Sequence[Network]
) -> list[ArmFolder]:
    """Add `arms` to the study of this `record`, unless their runs could not be compared with its earlier ones."""
    if changes := conditions.changes_since(record.conditions) or record.arm_changes(arms, networks):
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{folder} holds a study that was run under other conditions:{listed}\n"
            f"Its runs cannot be compared with new ones. Undo this to continue it, or {_ELSEWHERE}"
        )
    record.conditions = conditions  # with the options that are newer than the study
    paths = [folder.absolute() / record.enter(arm, network) for arm, network in zip(arms, networks, strict=True)]
    save_record(folder, record)

    places = []
    for arm, network, path in zip(arms, networks, paths, strict=True):
        options = arm.options.with_absolute_paths().model_copy(update={"imgsz": network.imgsz})
        if arm.edited:
            path.mkdir(exist_ok=True)
            with replacing(path / "model.yaml") as partial:
                write_yaml(partial, arm.edited)
            options = options.model_copy(update={"cfg": str(path / "model.yaml")})
        places.append(ArmFolder(arm.label, path, arm.hyp, options, arm.first_seed, model_digests(options), arm.probe))
    return places


def latencies_of(folder: Path, networks: Sequence[Network], device: torch.device) -> Latencies:
    """Stored, so that a report does not change with the machine on which it is made again."""
    path = folder / "latency.json"
    stored = _read(path, Latencies, "Delete it, and the latency is measured again") if path.exists() else None
    if stored and all(network.identity in stored.seconds for network in networks):
        return stored
    _write(path, measured := measure_latencies(networks, device))
    return measured


def _read_scores(path: Path) -> RunScores:
    return _read(path, RunScores, "Delete it, and the run is scored again")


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

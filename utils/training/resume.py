"""Finding the run that `--resume` means, and settling its options. A changed option is applied or refused by name."""

from dataclasses import dataclass

from utils.changes import describe_changes
from utils.checkpoints.format import Checkpoint
from utils.checkpoints.loading import load_checkpoint
from utils.devices import select_device
from utils.errors import UserError
from utils.files import user_path
from utils.hyp import AUTO, RECIPE_KEYS, Hyp, load_hyp, parse_overrides
from utils.options.base import flag_of
from utils.options.train import AUTOMATIC_BATCH, LATEST_RUN, TrainOptions
from utils.trackers import TRACKERS
from utils.training.folder import RunFolder
from utils.training.precision import unrecorded_precision
from utils.wording import listed
from utils.yaml_file import read_yaml

# `data` may name the dataset at a new place; the run itself checks that the labels are the same.
CHANGEABLE = (
    *("epochs", "patience", "batch_size", "close_mosaic", "data", "device", "workers", "cache", "sync_bn", "compile"),
    *("noval", "val_period", "nosave", "save_period", "noplots", "precision", "skip_bad", *TRACKERS),
)
_SETTLED_ELSEWHERE = {"resume", "exist_ok", "project", "name", "hyp", "set"}
_FRESH_START = "To train on with other settings, start a new run from these weights: --weights"


@dataclass(frozen=True)
class Resumption:
    folder: RunFolder
    options: TrainOptions
    hyp: Hyp
    checkpoint: Checkpoint | None  # None where the run was stopped before its first


def find_run(given: TrainOptions) -> Resumption:
    folder = _named_folder(given)
    if folder.superseded.exists():
        raise UserError(
            f"{folder.last} is of an earlier run: the one that took its folder with --exist-ok saved no epoch. Give "
            "that run's command again or, to resume the earlier run, copy last.pt to weights/ in a new folder"
        )
    checkpoint = load_checkpoint(str(folder.last)) if folder.last.exists() else None
    if checkpoint and not checkpoint.training:
        raise UserError(f"{folder.last} holds no training state of ours. {_FRESH_START} {folder.last}")
    if not checkpoint and not folder.options.exists():
        raise UserError(f"There is no run to resume in {folder.path}")

    # People edit opt.yaml and hyp.yaml before they resume, so those count as flags do.
    on_file = read_yaml(folder.options) if folder.options.exists() else {}
    recorded = checkpoint.training["options"] if checkpoint and checkpoint.training else on_file
    stored = TrainOptions.from_keywords(recorded)
    flags = given.with_absolute_paths().model_dump(include=given.model_fields_set, exclude_none=True)
    if flags.get("batch_size") == AUTOMATIC_BATCH:
        del flags["batch_size"]
    wanted = TrainOptions.from_keywords(stored.as_dict() | on_file | flags)
    if "precision" not in recorded | on_file | flags:
        wanted = wanted.model_copy(update={"precision": unrecorded_precision(select_device(wanted.device))})
    free = {*CHANGEABLE, *_SETTLED_ELSEWHERE}
    refused = describe_changes(stored.model_dump(exclude=free), wanted.model_dump(exclude=free), flag_of)

    hyp = Hyp.from_values(checkpoint.hyp or {}) if checkpoint else load_hyp(folder.hyp)
    if "hyp" in flags:
        wanted_hyp = load_hyp(given.hyp).updated({"label_smoothing": hyp.label_smoothing})
    else:
        wanted_hyp = load_hyp(folder.hyp) if folder.hyp.exists() else hyp
    wanted_hyp = wanted_hyp.updated(parse_overrides(given.set), "--set")
    # What the hyp leaves open, the run has settled. A prefix of `iou_type` only stands for another key's value.
    settled = {key for key in ("recipe", *RECIPE_KEYS[AUTO]) if getattr(wanted_hyp, key) is None}
    settled |= {"iou_type"} if wanted_hyp.base == hyp.base else set()
    before, after = (one.model_dump(exclude=settled) for one in (hyp, wanted_hyp))
    refused += describe_changes(before, after, "The hyp's {}".format)
    if refused:
        raise UserError(f"A resumed run cannot change these settings:\n{listed(refused)}\n{_FRESH_START} {folder.last}")
    place = {"project": folder.path.parent, "name": folder.path.name, "hyp": stored.hyp, "set": stored.set}
    return Resumption(folder, wanted.model_copy(update=place), hyp, checkpoint)


def _named_folder(given: TrainOptions) -> RunFolder:
    if given.resume == LATEST_RUN:
        if "name" in given.model_fields_set:
            return RunFolder(given.project / given.name)
        traces = [*given.project.glob("*/opt.yaml"), *given.project.glob("*/results.csv")]
        if not traces:
            raise UserError(f"There is no run to resume in {given.project}")
        return RunFolder(max(traces, key=lambda file: file.stat().st_mtime_ns).parent)

    path = user_path(given.resume)
    if path.is_dir():
        return RunFolder(path)
    place = path.absolute() if len(path.parts) < 3 else path
    if place.parts[-2:] != ("weights", "last.pt"):
        if not path.exists():
            raise UserError(f"There is no run to resume: {path} does not exist")
        raise UserError(f"--resume takes a run folder or its weights/last.pt, not {path}. {_FRESH_START} {path}")
    return RunFolder(place.parents[1])

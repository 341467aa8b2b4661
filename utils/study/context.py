"""What a study's report says was run, and what a reader must know before trusting its verdict."""

from collections.abc import Iterator, Sequence

from utils.checkpoints.format import Checkpoint
from utils.datasets.split import Dataset
from utils.metrics import LossSettings
from utils.options.compare import CompareOptions
from utils.reports.study_findings import Context
from utils.study.analysis import Grid
from utils.study.arms import LOSS, LOSS_SOURCE, Arm, changed_keys
from utils.study.verdict import listed
from utils.wording import counted

_PAIRING_KEYS = {
    "anchors": ("anchors", "anchor_t"),  # anchor_t decides whether they are refitted, and to what
    "augmentation": (
        *("hsv_h", "hsv_s", "hsv_v", "degrees", "translate", "scale", "shear", "perspective"),
        *("flipud", "fliplr", "mosaic", "mixup", "copy_paste"),
    ),
}
_STILL_HONEST = "The intervals still hold, but pairing narrows them less."
_LEFT_OUT_NAMED = 6


def describe(options: CompareOptions, dataset: Dataset, arms: Sequence[Arm], notes: list[str]) -> Context:
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    start = f"from {options.weights}" if options.weights else "from scratch"
    settings = {
        "Dataset": f"{options.data}: {sizes} images; classes: {len(dataset.names):,}",
        "Model": f"{options.cfg}, {start}" if options.cfg else options.weights,
        "Training": f"{counted(options.epochs, 'epoch')} at {options.imgsz} px, batch {options.batch_size}, "
        f"{options.optimizer}" + (f", label noise {options.label_noise:g}" if options.label_noise else ""),
        "Runs": f"{len(arms)} arms with {counted(options.seeds, 'seed')} each",
    }
    title = f"Box losses on {'/'.join(dataset.description.parts[-2:])}"
    return Context(title, settings, arm_descriptions(arms), notes, options.command_line())


def arm_descriptions(arms: Sequence[Arm]) -> list[str]:
    return ["; ".join([arm.hyp.describe_loss(), *_other_changes(arms[0], arm).values()]) for arm in arms]


def design_notes(options: CompareOptions, arms: Sequence[Arm], start: Checkpoint | None) -> list[str]:
    """What is known before any training."""
    notes = [*(_pretraining_notes(start, arms) if start else []), *_pairing_notes(arms)]
    if registered := [arm.label for arm in arms if arm.is_registered]:
        notes.append(f"The loss of {listed(registered)} was registered from Python, as it must be to repeat the study.")
    if options.image_weights:
        notes.append(f"With --image-weights, each run's sample order follows its own scores. {_STILL_HONEST}")
    return notes


def run_notes(arms: Sequence[Arm], runs: Grid, left_out: Sequence[str]) -> list[str]:
    notes = []
    if len(kinds := sorted({run.device for arm in runs for run in arm})) > 1:
        notes.append(
            f"The runs were made on {listed(kinds)}, whose precision differs. That may pass for a loss's effect."
        )
    if any(run.divergence for run in runs[0]):
        notes.append(
            f"Runs of the baseline, {arms[0].label}, diverged, so no difference has an interval. "
            "Put another arm first in --losses: the finished runs are reused."
        )
    if left_out:
        more = [f"{len(left_out) - _LEFT_OUT_NAMED} more"] if len(left_out) > _LEFT_OUT_NAMED else []
        notes.append(
            f"This report leaves out finished runs of the study: {listed([*left_out[:_LEFT_OUT_NAMED], *more])}. "
            "If they were dropped after their scores were seen, the intervals are too confident."
        )
    return notes


def _pretraining_notes(start: Checkpoint, arms: Sequence[Arm]) -> Iterator[str]:
    loss_keys = {key: value for key, value in (start.hyp or {}).items() if key in LossSettings.model_fields}
    name = str(loss_keys.get("iou_type", "ciou"))  # YOLOv5's own weights name no loss, and were trained with CIoU
    if favoured := [arm.label for arm in arms if _has_loss(arm, {**loss_keys, "iou_type": name})]:
        yield (
            f"The starting weights were trained with the loss of {listed(favoured)}, which may favour it: "
            "the other arms must first adapt to theirs."
        )


def _has_loss(arm: Arm, loss_keys: dict[str, object]) -> bool:
    """Weights may name a loss that is not registered here, so only names that end in the arm's base are resolved."""
    base_matches = str(loss_keys["iou_type"]).removeprefix("alpha_").removeprefix("focal_") == arm.hyp.base
    return base_matches and arm.hyp.updated(loss_keys, "the starting weights").loss_name == arm.hyp.loss_name


def _pairing_notes(arms: Sequence[Arm]) -> Iterator[str]:
    for arm in arms[1:]:
        changes = _other_changes(arms[0], arm)
        if unshared := [what for what, keys in _PAIRING_KEYS.items() if changes.keys() & set(keys)]:
            yield (
                f"{arm.label} differs from the baseline in {listed(list(changes))}, so the two need not share their "
                f"{listed(unshared)}. {_STILL_HONEST}"
            )


def _other_changes(baseline: Arm, arm: Arm) -> dict[str, str]:
    """What sets `arm` apart beside its loss, by hyp key."""
    keys = [key for key in changed_keys(baseline.recipe, arm.recipe) if key not in (LOSS, LOSS_SOURCE)]
    return {key: f"{key} {arm.recipe[key]} (baseline {baseline.recipe[key]})" for key in keys}

"""What a study's report says was run, and what a reader must know before trusting its verdict."""

from collections.abc import Iterator, Sequence

from utils.changes import changed_keys
from utils.checkpoints.format import Checkpoint
from utils.datasets.split import OVERLAP_NOTE, Dataset
from utils.metrics import loss_keys
from utils.options.compare import CompareOptions
from utils.study.analysis import Context, ScoreTable
from utils.study.arms import LOSS, Arm
from utils.study.verdict import join_words
from utils.training.setup import recipe_class
from utils.wording import counted

_PAIRING_KEYS = {
    "anchors": ("anchors", "anchor_t"),  # anchor_t decides whether they are refitted, and to what
    "augmentation": (
        *("hsv_h", "hsv_s", "hsv_v", "degrees", "translate", "scale", "shear", "perspective"),
        *("flipud", "fliplr", "mosaic", "mixup", "copy_paste"),
    ),
}
_LESS_PAIRED = "The intervals still hold, but pairing narrows them less."
_LEFT_OUT_NAMED = 6


def describe(options: CompareOptions, dataset: Dataset, arms: Sequence[Arm], notes: list[str]) -> Context:
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    start = f"from {options.weights}" if options.weights else "from scratch"
    settings = {
        "Dataset": f"{options.data}: {sizes} images; {counted(len(dataset.names), 'class')}",
        "Model": f"{options.cfg}, {start}" if options.cfg else options.weights,
        "Training": f"{counted(options.epochs, 'epoch')} at {options.imgsz} px, batch {options.batch_size}, "
        f"{_recipes(options, arms)}, {options.precision}"
        + (f", label noise {options.label_noise:g}" if options.label_noise else ""),
        "Runs": f"{len(arms)} arms with {counted(options.seeds, 'seed')} each",
    }
    title = f"Box losses on {'/'.join(dataset.description.parts[-2:])}"
    overlaps = [f"{name}: {OVERLAP_NOTE}" for name, split in dataset.splits.items() if split.overlaps_train]
    return Context(title, settings, arm_descriptions(arms), overlaps + notes, options.command_line())


def _recipes(options: CompareOptions, arms: Sequence[Arm]) -> str:
    optimizers = {arm.hyp.recipe: options.optimizer or recipe_class(arm.hyp).default_optimizer for arm in arms}
    return join_words([f"recipe {recipe} ({optimizer})" for recipe, optimizer in optimizers.items()])


def arm_descriptions(arms: Sequence[Arm]) -> list[str]:
    return ["; ".join([arm.hyp.describe_loss(), *_other_changes(arms[0], arm).values()]) for arm in arms]


def design_notes(options: CompareOptions, arms: Sequence[Arm], start: Checkpoint | None) -> list[str]:
    """What is known before any training."""
    notes = [*(_pretraining_notes(start, arms) if start else []), *_pairing_notes(arms)]
    if registered := [arm.label for arm in arms if arm.is_registered]:
        notes.append(f"Repeating the study needs your own loss or assigner, for {join_words(registered)}.")
    if options.image_weights:
        notes.append(f"With --image-weights, each run's sample order follows its own scores. {_LESS_PAIRED}")
    return notes


def run_notes(arms: Sequence[Arm], runs: ScoreTable, left_out: Sequence[str]) -> list[str]:
    notes = []
    if len(kinds := sorted({run.device for arm in runs for run in arm})) > 1:
        notes.append(
            f"The runs were made on {join_words(kinds)}, which round differently. That may look like a loss's effect."
        )
    if any(run.divergence for run in runs[0]):
        notes.append(
            f"Runs of the baseline, {arms[0].label}, diverged, so no difference has an interval. "
            "Put another arm first in --losses: the finished runs are reused."
        )
    if left_out:
        more = [f"{len(left_out) - _LEFT_OUT_NAMED} more"] if len(left_out) > _LEFT_OUT_NAMED else []
        notes.append(
            f"This report leaves out finished runs of the study: {join_words([*left_out[:_LEFT_OUT_NAMED], *more])}. "
            "If they were dropped after their scores were seen, the intervals are too confident."
        )
    return notes


def _pretraining_notes(start: Checkpoint, arms: Sequence[Arm]) -> Iterator[str]:
    keys = {key: value for key, value in (start.hyp or {}).items() if key in loss_keys()}
    name = str(keys.get("iou_type", "ciou"))  # YOLOv5's own weights name no loss, and were trained with CIoU
    if favoured := [arm.label for arm in arms if _has_loss(arm, {**keys, "iou_type": name})]:
        yield (
            f"The starting weights were trained with the loss of {join_words(favoured)}, which may favour it: "
            "the other arms must first adapt to theirs."
        )


def _has_loss(arm: Arm, keys: dict[str, object]) -> bool:
    """Weights may name a loss that is not registered here, so only names that end in the arm's base are resolved."""
    base_matches = str(keys["iou_type"]).removeprefix("alpha_").removeprefix("focal_") == arm.hyp.base
    return base_matches and arm.hyp.updated(keys, "the starting weights").loss_name == arm.hyp.loss_name


def _pairing_notes(arms: Sequence[Arm]) -> Iterator[str]:
    for arm in arms[1:]:
        changes = _other_changes(arms[0], arm)
        if unshared := [what for what, keys in _PAIRING_KEYS.items() if changes.keys() & set(keys)]:
            yield (
                f"{arm.label} differs from the baseline in {join_words(list(changes))}, so the two need not share "
                f"their {join_words(unshared)}. {_LESS_PAIRED}"
            )


def _other_changes(baseline: Arm, arm: Arm) -> dict[str, str]:
    """What sets `arm` apart beside its loss, by hyp key."""
    keys = [key for key in changed_keys(baseline.settings, arm.settings) if key != LOSS]
    return {key: f"{key} {arm.settings[key]} (baseline {baseline.settings[key]})" for key in keys}

"""What a study's report says was run, and what a reader must know before trusting its verdict."""

from collections.abc import Iterator, Sequence

import numpy as np

from utils.changes import changed_keys
from utils.datasets.split import OVERLAP_NOTE, Dataset, Split
from utils.hyp import RECIPE_KEYS
from utils.metrics import loss_keys
from utils.options.compare import CompareOptions
from utils.study.arms import LOSS, Arm
from utils.study.design import Design
from utils.study.facts import ArmFacts, Context
from utils.study.latency import Latencies
from utils.study.networks import Network
from utils.study.scores import ScoreTable
from utils.training.setup import recipe_class
from utils.wording import counted, join_words

_NMS_NAMES = {"iou": "plain NMS", "diou": "DIoU-NMS", "vote": "box voting", "soft": "Soft-NMS"}
_NAMED_AT_MOST = 6
_LESS_PRETRAINED = 0.05  # a share of the weights that a short schedule may not make up for


def describe(
    options: CompareOptions,
    dataset: Dataset,
    design: Design,
    arms: Sequence[Arm],
    networks: Sequence[Network],
    latencies: Latencies,
    notes: list[str],
) -> Context:
    """With folds, `dataset` has the images of them all in train."""
    assert options.score_on is not None
    splits = dict(dataset.splits)
    if options.folds:
        del splits["val"]
    scored = [splits[name] for name in ("train" if options.folds else options.score_on).split("+")]
    images = counted(sum(map(len, scored)), "image")
    place = f"{options.folds} folds of train and val" if options.folds else options.score_on
    scoring = f"on {place} ({images}), with {_NMS_NAMES[str(options.nms)]}"

    baseline = arms[0].options
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    start = f"from {baseline.weights}" if baseline.weights else "from scratch"
    optimizer = baseline.optimizer or recipe_class(arms[0].hyp).default_optimizer
    settings = {
        "Dataset": f"{options.data}: {sizes} images; {counted(len(dataset.names), 'class')}",
        "Model": f"{baseline.cfg}, {start}" if baseline.cfg else baseline.weights,
        "Training": f"{counted(baseline.epochs, 'epoch')} at {networks[0].imgsz} px, batch {baseline.batch_size}, "
        f"recipe {arms[0].hyp.recipe} ({optimizer}), {baseline.precision}"
        + (f", label noise {baseline.label_noise:g}" if baseline.label_noise else ""),
        "Scoring": f"The last epoch, {scoring} (val.py --nms {options.nms})",
    }
    facts = [
        ArmFacts(
            *(arm.label, description, arm.request.changes, arm.first_seed),
            *(network.parameters, network.flops, latencies.seconds[network.identity], network.pretrained_share),
        )
        for arm, description, network in zip(arms, arm_descriptions(arms), networks, strict=True)
    ]
    overlaps = [f"{name}: {OVERLAP_NOTE}" for name, split in splits.items() if split.overlaps_train]
    return Context(
        title=f"{'An ablation' if design.changes else 'A comparison'} on {'/'.join(dataset.description.parts[-2:])}",
        settings=settings,
        arms=facts,
        changes=design.changes,
        split=options.score_on,
        scoring=scoring,
        latency_device=latencies.device,
        classes=_label_counts(dataset.names, scored),
        notes=overlaps + notes,
        command=options.command_line(),
    )


def arm_descriptions(arms: Sequence[Arm]) -> list[str]:
    return ["; ".join([arm.hyp.describe_loss(), *_other_changes(arms[0], arm)]) for arm in arms]


def design_notes(options: CompareOptions, arms: Sequence[Arm], networks: Sequence[Network]) -> list[str]:
    """What is known before any training."""
    notes = list(_pretraining_notes(arms, networks))
    if registered := [arm.label for arm in arms if arm.is_registered]:
        notes.append(f"Repeating the study needs your own loss or assigner, for {_some_of(registered)}.")
    if options.score_on == "val+test":
        notes.append("The test images help to decide, so they cannot also check the choice.")
    return notes


def run_notes(arms: Sequence[Arm], runs: ScoreTable, left_out: Sequence[str]) -> list[str]:
    notes = []
    if len(kinds := sorted({run.device for arm in runs for run in arm})) > 1:
        notes.append(
            f"The runs were made on {join_words(kinds)}, which round differently. That may look like an arm's effect."
        )
    if any(run.divergence for run in runs[0]):
        notes.append(
            f"Runs of the baseline, {arms[0].label}, diverged, so no difference from it has an interval. "
            "Make another arm the baseline: the finished runs are reused."
        )
    if left_out:
        notes.append(
            f"This report leaves out finished runs of the study: {_some_of(left_out)}. "
            "If they were dropped after their scores were seen, the intervals are too confident."
        )
    return notes


def _some_of(names: Sequence[str]) -> str:
    more = [f"{len(names) - _NAMED_AT_MOST} more"] if len(names) > _NAMED_AT_MOST else []
    return join_words([*names[:_NAMED_AT_MOST], *more])


def _label_counts(names: Sequence[str], splits: Sequence[Split]) -> list[tuple[str, int]]:
    classes = np.concatenate([split.classes[split.ordinary] for split in splits])
    return list(zip(names, np.bincount(classes, minlength=len(names)).tolist(), strict=True))


def _pretraining_notes(arms: Sequence[Arm], networks: Sequence[Network]) -> Iterator[str]:
    pairs = list(zip(arms, networks, strict=True))
    favoured = {arm.hyp.loss_name for arm, network in pairs if _was_pretrained_with_its_loss(arm, network)}
    if favoured and favoured != {arm.hyp.loss_name for arm in arms}:
        yield (
            f"The starting weights were trained with {join_words(sorted(favoured))}, which may favour that loss: "
            "the other arms must first adapt to theirs."
        )
    least = networks[0].pretrained_share - _LESS_PRETRAINED
    if newer := [arm.label for arm, network in pairs if network.pretrained_share < least]:
        yield (
            f"Fewer weights are pretrained in {_some_of(newer)} than in the baseline. "
            "A short schedule counts against new layers."
        )


def _was_pretrained_with_its_loss(arm: Arm, network: Network) -> bool:
    """Weights may name a loss that is not registered here, so only names that end in the arm's base are resolved."""
    if network.pretraining_hyp is None:
        return False
    # YOLOv5's own weights name no loss, and were trained with CIoU.
    keys = {"iou_type": "ciou"} | {key: value for key, value in network.pretraining_hyp.items() if key in loss_keys()}
    base_matches = str(keys["iou_type"]).removeprefix("alpha_").removeprefix("focal_") == arm.hyp.base
    return base_matches and arm.hyp.updated(keys, "the starting weights").loss_name == arm.hyp.loss_name


def _other_changes(baseline: Arm, arm: Arm) -> list[str]:
    """What sets `arm` apart beside its loss."""
    keys = changed_keys(baseline.settings, arm.settings)
    if "recipe" in keys:  # which reads keys of its own
        keys = [key for key in keys if not any(key in own for own in RECIPE_KEYS.values())]
    shown = {key: (_shown(arm, key), _shown(baseline, key)) for key in [*keys, "edits"] if key != LOSS}
    return [f"{key} {own} (baseline {other})" for key, (own, other) in shown.items() if own != other]


def _shown(arm: Arm, key: str) -> object:
    """Where the settings have a digest, or nothing, this gives what the user wrote."""
    if key == "edits":
        return " + ".join(map(str, arm.request.values.get("edits", []))) or "none"
    if key.startswith("--"):
        value = getattr(arm.options, key.removeprefix("--").replace("-", "_"))
        return "none" if value == "" else "default" if value is None else value
    return arm.first_seed if key == "first_seed" else arm.settings[key]

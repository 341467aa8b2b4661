"""The arms of a study: what `--losses` names, resolved to whole hyps."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from utils.assign import ASSIGNERS, register_assigner
from utils.errors import UserError
from utils.hyp import V61, Hyp, parse_loss, parse_overrides
from utils.metrics import BASES, loss_keys, register_loss
from utils.options.compare import CompareOptions
from utils.study.probes import Probe, probe_loss
from utils.training.setup import resolve_hyp

LOSS = "loss"  # in an arm's settings, it stands for all the loss keys


@dataclass(frozen=True)
class Arm:
    label: str
    hyp: Hyp

    @property
    def is_registered(self) -> bool:
        """Whether its loss or its assigner is a user's own."""
        modules = BASES[self.hyp.base].function.__module__, ASSIGNERS[self.hyp.assigner].__module__
        return modules != (register_loss.__module__, register_assigner.__module__)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The hyp, in a form that is equal for all spellings of one arm, such as `alpha_ciou` and `ciou:alpha=3`."""
        return {LOSS: self.hyp.loss_name} | self.hyp.model_dump(mode="json", exclude=set(loss_keys()))

    @cached_property
    def probe(self) -> Probe:
        return probe_loss(self.hyp)


def resolve_arms(options: CompareOptions) -> list[Arm]:
    common = parse_overrides(options.set)
    if "iou_type" in common:
        raise UserError("--set iou_type would give every arm the same loss. Name the losses in --losses")
    common_loss_keys = {key: value for key, value in common.items() if key in loss_keys()}
    # Loss keys go to each arm's own loss. That of --hyp may not take them.
    others = [word for word in options.set if not parse_overrides([word]).keys() & common_loss_keys]
    shared = options.model_copy(update={"set": others})
    file_names = Counter(Path(text).name for text in options.losses)

    named: list[Arm] = []
    for text in options.losses:
        if Path(text).suffix.lower() in (".yaml", ".yml"):
            label = Path(text).name if file_names[Path(text).name] == 1 else text
            arm = Arm(label, resolve_hyp(options.model_copy(update={"hyp": text})))
        else:
            source = f"--losses {text}"
            arm = Arm(text, resolve_hyp(shared).updated(common_loss_keys | parse_loss(text, source), source))
        named.append(arm)

    # In `ciou ciou:lr0=0.02`, only the rate is meant to differ. So an arm that names no recipe follows the others.
    shared_recipe = V61 if any(arm.hyp.recipe == V61 for arm in named) else None
    arms: list[Arm] = []
    for one in named:
        arm = Arm(
            one.label, one.hyp.updated({"recipe": one.hyp.recipe or shared_recipe}).with_optimizer(options.optimizer)
        )
        if twin := next((other for other in arms if other.settings == arm.settings), None):
            raise UserError(f"--losses: {twin.label} and {arm.label} are the same arm. Leave one out")
        arms.append(arm)
    return arms

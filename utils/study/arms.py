"""The arms of a study, resolved to whole hyps, training options and architectures."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from models.edits import read_model_yaml, resolve_edits
from utils.assign import ASSIGNERS, register_assigner
from utils.changes import changed_keys
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.errors import UserError, did_you_mean
from utils.hyp import RECIPE_KEYS, V61, Hyp, parse_overrides
from utils.metrics import BASES, loss_keys, register_loss
from utils.options.base import flag_of
from utils.options.compare import CompareOptions
from utils.options.train import AUTOMATIC_BATCH, RunSettings
from utils.study.conditions import architecture_digest, weights_digest
from utils.study.design import ArmRequest, Design
from utils.study.probes import Probe, probe_loss
from utils.training.setup import resolve_hyp

LOSS = "loss"  # in an arm's settings, it stands for all the loss keys
MAX_FIRST_SEED = 10**9
# The training options that an arm may change. The others change what is scored, or only how the work is done.
ARM_OPTIONS = (
    *("weights", "cfg", "imgsz", "epochs", "batch_size", "optimizer", "precision", "freeze", "cos_lr", "rect"),
    *("multi_scale", "close_mosaic", "image_weights", "label_noise", "noautoanchor"),
)


@dataclass(frozen=True)
class Arm:
    request: ArmRequest
    hyp: Hyp
    options: RunSettings
    edited: dict[str, Any] | None  # the architecture, where the arm has edits. It takes the place of `options.cfg`
    first_seed: int
    own_options: dict[str, Any]  # by flag, those that differ from the study's. A digest stands for a file

    @property
    def label(self) -> str:
        return self.request.label

    @property
    def is_registered(self) -> bool:
        """Whether its loss or its assigner is a user's own."""
        modules = BASES[self.hyp.base].function.__module__, ASSIGNERS[self.hyp.assigner].__module__
        return modules != (register_loss.__module__, register_assigner.__module__)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """In a form that is equal for all spellings of one arm, such as `alpha_ciou` and `ciou:alpha=3`."""
        hyp = self.hyp.model_dump(mode="json", exclude=set(loss_keys()))
        return {LOSS: self.hyp.loss_name} | hyp | self.own_options

    @cached_property
    def probe(self) -> Probe:
        return probe_loss(self.hyp)


def resolve_arms(options: CompareOptions, design: Design) -> list[Arm]:
    if "iou_type" in parse_overrides(options.set):
        raise UserError("--set iou_type would give every arm the same loss. Name the losses in --losses or --design")
    shared = options.model_dump(include=set(RunSettings.model_fields), exclude_none=True) | {"plugin": options.plugin}
    named = [_resolve(request, RunSettings.from_keywords(shared)) for request in design.arms]

    # In `ciou ciou:lr0=0.02`, only the rate is meant to differ. So that key chooses its recipe for all arms.
    keys = {key for request in design.arms for key in request.values}
    shared_recipe = V61 if keys & set(RECIPE_KEYS[V61]) and not keys & {"recipe", "optimizer"} else None
    arms: list[Arm] = []
    for one in named:
        hyp = one.hyp.updated({"recipe": one.hyp.recipe or shared_recipe}).with_optimizer(one.options.optimizer)
        arm = replace(one, hyp=hyp)
        if twin := next((other for other in arms if other.settings == arm.settings), None):
            raise UserError(f"{twin.label} and {arm.label} are the same arm. Leave one out")
        arms.append(arm)
    return arms


def _resolve(request: ArmRequest, shared: RunSettings) -> Arm:
    values, source = dict(request.values), request.source
    edits, first_seed = values.pop("edits", []), values.pop("first_seed", 0)
    if type(first_seed) is not int or not 0 <= first_seed <= MAX_FIRST_SEED:
        raise UserError(f"{source}: first_seed is a whole number from 0 to {MAX_FIRST_SEED:,}")
    own = {name: values.pop(name) for name in ("hyp", *ARM_OPTIONS) if name in values}
    for key in sorted(values.keys() - Hyp.model_fields.keys() - set(loss_keys())):
        if key in CompareOptions.model_fields:
            raise UserError(f"{source}: {key} cannot differ between arms. Give it to all, as {flag_of(key)}")
        if hint := did_you_mean(key, [*Hyp.model_fields, *ARM_OPTIONS, "edits", "first_seed"]):
            raise UserError(f"{source}: unknown key '{key}'.{hint}")
    try:
        options = RunSettings.from_keywords(dict(shared) | own)
        if options.batch_size == AUTOMATIC_BATCH:
            raise UserError("give a number in place of -1 for the batch size")
        edited = _edited_architecture(options, edits) if edits else None
        own_options = _own_options(shared, options, edited) | ({"first_seed": first_seed} if first_seed else {})
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    return Arm(request, _hyp(options, values, source), options, edited, first_seed, own_options)


def _hyp(options: RunSettings, values: dict[str, Any], source: str) -> Hyp:
    if "iou_type" not in values:
        return resolve_hyp(options).updated(values, source)
    # Loss keys in --set go to the arm's own loss. That of --hyp may not take them.
    common = {key: value for key, value in parse_overrides(options.set).items() if key in loss_keys()}
    others = [word for word in options.set if not parse_overrides([word]).keys() & common]
    return resolve_hyp(options.model_copy(update={"set": others})).updated(common | values, source)


def _edited_architecture(options: RunSettings, edits: list[Any]) -> dict[str, Any]:
    if options.cfg:
        base = read_model_yaml(options.cfg)[0]
    else:
        model = build_model(load_checkpoint(options.weights))
        base = {key: value for key, value in model.yaml.items() if key != "registered_blocks"}
        base["anchors"] = model.head.na  # a count is filled from the weights, whose anchors may have been refitted
    return resolve_edits({"base": base, "edits": edits}, "its edits")


def _own_options(shared: RunSettings, options: RunSettings, edited: dict[str, Any] | None) -> dict[str, Any]:
    before, after = (one.model_dump(mode="json", include=set(ARM_OPTIONS)) for one in (shared, options))
    if shared.weights != options.weights:
        before["weights"], after["weights"] = weights_digest(shared.weights), weights_digest(options.weights)
    if shared.cfg != options.cfg or edited:
        before["cfg"], after["cfg"] = architecture_digest(shared.cfg), architecture_digest(edited or options.cfg)
    return {flag_of(name): after[name] for name in changed_keys(before, after)}

"""`--evolve`: a search of the hyp, box loss included, by Optuna's tree-structured Parzen estimator."""

import csv
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import Trial, TrialState

from utils.changes import describe_changes
from utils.console import say, silence
from utils.datasets.split import OVERLAP_NOTE
from utils.devices import select_device
from utils.errors import UserError
from utils.files import RUN_MARKER, exclusively, replacing
from utils.hyp import Hyp
from utils.metrics import BASES, loss_keys
from utils.options.base import flag_of
from utils.options.train import AUTOMATIC_BATCH, LATEST_RUN, TrainOptions
from utils.training.data import TrainingData
from utils.training.folder import RunFolder
from utils.training.loop import Diverged
from utils.training.setup import continuing, resolve_hyp
from utils.training.workflow import train
from utils.wording import listed
from utils.yaml_file import read_yaml, write_yaml

# Low, high, and whether to search the logarithm. Keys that encode knowledge of the data, such as flips, stay as given.
RANGES = {
    "alpha": (0.5, 4, True),
    "pretrained_lr": (3e-5, 4e-3, True),
    "scratch_lr": (3e-4, 1e-2, True),
    "lr0": (1e-4, 1e-1, True),
    "lrf": (0.01, 1, True),
    "momentum": (0.6, 0.98, False),
    "weight_decay": (0, 1e-3, False),
    "warmup_epochs": (0, 5, False),
    "warmup_momentum": (0, 0.95, False),
    "warmup_bias_lr": (0, 0.2, False),
    "box": (0.02, 0.2, True),
    "cls": (0.2, 4, True),
    "cls_pw": (0.5, 2, True),
    "obj": (0.2, 4, True),
    "obj_pw": (0.5, 2, True),
    "anchor_t": (2, 8, False),
    "hsv_h": (0, 0.1, False),
    "hsv_s": (0, 0.9, False),
    "hsv_v": (0, 0.9, False),
    "translate": (0, 0.5, False),
    "scale": (0, 0.9, False),
    "mosaic": (0, 1, False),
    "mixup": (0, 0.5, False),
}
RESULTS = "precision", "recall", "map50", "map"
_FREE_OPTIONS = {"evolve", "device", "workers", "cache", "project", "name", "exist_ok", "hyp", "set", "data"}


def evolve(options: TrainOptions) -> Path:
    """Run trials until `options.evolve` are complete, counting those of earlier calls. Returns the best hyp's file."""
    if "WORLD_SIZE" in os.environ or "," in options.device:
        raise UserError("--evolve runs on one device, without torchrun")
    if options.resume not in ("", LATEST_RUN):
        raise UserError("--evolve continues the search that --project and --name lead to. Leave out --resume")
    options = options.model_copy(update={"resume": ""})  # a search that is there is always continued
    given, data = resolve_hyp(options), TrainingData.load(options)
    folder = (options.project if "project" in options.model_fields_set else Path("runs/evolve")) / options.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / RUN_MARKER).touch()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with exclusively(folder):
            study = _open_study(folder)
            options = continuing(options, study.user_attrs.get("settings"), select_device(options.device))
            start = given.with_optimizer(options.optimizer)
            data = _check_settings(study, folder, options, start, data)
            bases = _searched_bases(study)
            if data.dataset.splits["val"].overlaps_train:
                say(f"Note: val: {OVERLAP_NOTE}")
            while (done := len(_complete(study))) < (options.evolve or 0):
                trial, hyp = _next_trial(study, start, bases, options)
                trial.set_user_attr("hyp", hyp.as_dict())
                fitness = _fitness(trial, hyp, options, data)
                study.tell(trial, fitness)
                _write_results(study, folder)
                best = study.best_value
                say(f"Trial {done + 1}/{options.evolve}: {fitness:.4f} with {hyp.loss_name}; best {best:.4f}")
            _write_results(study, folder)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command continues the search") from None
    finally:
        optuna.logging.set_verbosity(verbosity)
    say(f"The best hyp is in {folder / 'hyp_evolve.yaml'}. Train with it as --hyp")
    return folder / "hyp_evolve.yaml"


class _NoLock:
    """The folder's lock guards the journal. Optuna's own is a file, which would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _open_study(folder: Path) -> optuna.Study:
    """A search without a complete trial begins again, so it accepts any options."""
    storage = JournalStorage(JournalFileBackend(str(folder / "trials.jsonl"), _NoLock()))  # type: ignore[arg-type]
    study = optuna.create_study(storage=storage, study_name="evolve", direction="maximize", load_if_exists=True)
    if _complete(study):
        return study
    optuna.delete_study(storage=storage, study_name="evolve")
    return optuna.create_study(storage=storage, study_name="evolve", direction="maximize")


def _check_settings(
    study: optuna.Study, folder: Path, options: TrainOptions, start: Hyp, data: TrainingData
) -> TrainingData:
    """Record the settings of a new search, or refuse changed ones. Returns the data as the search began with it."""
    fixed = {
        name: value for name, value in options.with_absolute_paths().as_dict().items() if name not in _FREE_OPTIONS
    }
    if not _complete(study):
        study.set_user_attr("settings", fixed | {"hyp": start.as_dict(), "data": data.fingerprint})
    stored = dict(study.user_attrs["settings"])
    hyp, fingerprint = Hyp.from_values(stored.pop("hyp"), str(folder)), stored.pop("data")
    changes = describe_changes(stored, {name: fixed.get(name) for name in (*stored, "tile")}, flag_of)
    changes += describe_changes(hyp.as_dict(), start.as_dict())
    data = data if data.fingerprint == fingerprint else data.with_overlap()
    if data.fingerprint != fingerprint:
        changes.append("the classes, images or labels of --data changed")
    if changes:
        raise UserError(
            f"The search in {folder} began with other settings:\n{listed(changes)}\nGive this one a new --name"
        )
    return data


def _searched_bases(study: optuna.Study) -> list[str]:
    """Those that the search began with: Optuna cannot change a list of choices."""
    if not (trials := _complete(study)):
        return list(BASES)
    bases = cast(list[str], list(cast(CategoricalDistribution, trials[0].distributions["iou_type"]).choices))
    if missing := [name for name in bases if name not in BASES]:
        raise UserError(f"This search includes the loss {', '.join(missing)}. Give its file as --plugin again")
    if added := [name for name in BASES if name not in bases]:
        say(f"This search began without {', '.join(added)}, and keeps its losses. A new --name searches them all")
    return bases


def _complete(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def _next_trial(study: optuna.Study, start: Hyp, bases: list[str], options: TrainOptions) -> tuple[Trial, Hyp]:
    """The first is the given hyp, so that the search can only improve on it."""
    done = len(_complete(study))
    seed = (options.seed + done) % 2**32  # a stopped search goes on as it would have
    study.sampler = optuna.samplers.TPESampler(seed=seed)
    given = start.as_dict()  # without the keys of the other recipe. The first trial leaves open rates to the recipe
    if not options.weights:
        given.pop("pretrained_lr", None)  # no parameter would use it
    ranges = {key: limits for key, limits in RANGES.items() if key in given and (done or given[key] is not None)}
    if not done:
        nearest = {key: min(max(given[key], low), high) for key, (low, high, _) in ranges.items()}
        study.enqueue_trial(nearest | {"iou_type": start.base, "focal": start.iou_gamma > 0})
    trial = study.ask()
    base = trial.suggest_categorical("iou_type", bases)
    values = _unsearched_loss_keys(start, base)
    values["iou_type"] = "focal_" + base if trial.suggest_categorical("focal", [False, True]) else base
    for key, (low, high, log) in ranges.items():
        if key != "alpha" or BASES[base].takes(key):
            values[key] = float(f"{trial.suggest_float(key, low, high, log=log):.3g}")
    return trial, start.updated(values) if done else start


def _unsearched_loss_keys(start: Hyp, base: str) -> dict[str, Any]:
    """The user's own, such as `obj_target`, as far as `base` takes them. Naming a loss would reset them."""
    given = {key: value for key, value in start.changed_keys().items() if key not in ("alpha", "iou_gamma")}
    if start.obj_target == "powered" and not BASES[base].is_sum:
        del given["obj_target"]
    return {key: value for key, value in given.items() if BASES[base].takes(key)}


def _fitness(trial: Trial, hyp: Hyp, options: TrainOptions, data: TrainingData) -> float:
    """Of the last epoch of a run with this hyp; 0 where it diverges."""
    # The first trial's automatic batch size serves all. A later trial would find less free memory.
    batch_size = trial.study.user_attrs.get("batch_size", options.batch_size)
    with tempfile.TemporaryDirectory() as scratch, silence():
        changes = {"batch_size": batch_size, "project": Path(scratch), "name": "trial", "evolve": None}
        changes |= dict.fromkeys(("noval", "nosave", "noplots"), True)
        metrics = None
        with suppress(Diverged):
            metrics = train(options.model_copy(update=changes), data, hyp=hyp, map_only=True).last
        if batch_size == AUTOMATIC_BATCH:
            trial.study.set_user_attr("batch_size", read_yaml(RunFolder(Path(scratch, "trial")).options)["batch_size"])
    if not metrics:
        return 0
    trial.set_user_attr("results", {name: getattr(metrics, name) for name in RESULTS})
    return metrics.fitness


def _write_results(study: optuna.Study, folder: Path) -> None:
    with replacing(folder / "hyp_evolve.yaml") as partial:
        write_yaml(partial, study.best_trial.user_attrs["hyp"])
    with replacing(folder / "evolve.csv") as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, ["trial", "fitness", *RESULTS, *(Hyp.model_fields | dict.fromkeys(loss_keys()))], lineterminator="\n"
        )
        writer.writeheader()
        for number, trial in enumerate(_complete(study), 1):
            found = trial.user_attrs
            writer.writerow({"trial": number, "fitness": trial.value} | found.get("results", {}) | found["hyp"])

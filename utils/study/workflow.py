"""A study from its options to its reports."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from models.yolo import Model
from utils.checkpoints.format import Checkpoint
from utils.checkpoints.loading import load_checkpoint
from utils.console import say, warn
from utils.datasets.split import Dataset
from utils.devices import select_devices
from utils.errors import UserError
from utils.options.compare import CompareOptions
from utils.reports.study_page import PAGE, write_reports
from utils.reports.study_tables import console_summary
from utils.study.analysis import Findings, analyse
from utils.study.arms import Arm, resolve_arms
from utils.study.conditions import Conditions
from utils.study.context import arm_descriptions, describe, design_notes, run_notes
from utils.study.folder import StudyRun, claim, plan_runs, stored_study
from utils.study.probes import probe_model
from utils.study.runner import Runner
from utils.study.scores import VERDICT_SPLIT
from utils.study.tracker import Tracker
from utils.study.workers import run_on_devices
from utils.training.data import TrainingData
from utils.training.setup import continuing, fitting_imgsz, freeze_layers, starting_model
from utils.wording import counted


@dataclass(frozen=True)
class StudyResult:
    folder: Path
    findings: Findings


def compare(options: CompareOptions) -> StudyResult:
    """Make the runs that the study's folder lacks, and report on all."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A study starts its own processes. Run it without torchrun, with a list such as --device 0,1")
    folder = options.project / options.name
    stored = stored_study(folder)
    devices = select_devices(options.device)
    options = continuing(options, stored.conditions.settings if stored else None, devices[0])
    arms = resolve_arms(options)
    data = TrainingData.load(options, optional_splits=["test"])
    start = load_checkpoint(options.weights) if options.weights else None
    model = _try_model(options, arms[0], data.dataset.names, start)
    options = options.model_copy(update={"imgsz": fitting_imgsz(options.imgsz, model)})
    notes = design_notes(options, arms, start)
    conditions = Conditions.of(options, data.dataset)
    if stored and stored.conditions != conditions and data.dataset.whole_train is not None:
        with_overlap = Conditions.of(options, data.with_overlap().dataset)
        if with_overlap.contents == stored.conditions.contents:  # the study began with val or test images in train
            data, conditions = data.with_overlap(), with_overlap

    with claim(folder):
        plan = plan_runs(folder, conditions, probe_model(model), arms, options.seeds)
        # Seed by seed, so that a study cut short can be reported with fewer --seeds.
        pending = [run for seed_runs in zip(*plan.by_arm, strict=True) for run in seed_runs if not run.is_finished]
        total = len(arms) * options.seeds
        say(f"Study: {folder}, with {total - len(pending)} of {total} runs finished")
        if pending:
            _introduce(options, arms, notes)
            with Tracker(pending, total, options.epochs) as tracker:
                _make_runs(Runner(options, data, conditions), pending, devices[: len(pending)], tracker)

        scores = [[run.read_scores() for run in arm_runs] for arm_runs in plan.by_arm]
        context = describe(options, data.dataset, arms, notes + run_notes(arms, scores, plan.left_out))
        findings = analyse([arm.label for arm in arms], scores, _classes(data.dataset), context)
        write_reports(folder, findings)
    say(f"\n{console_summary(findings)}\n\nThe report is {folder / PAGE}")
    return StudyResult(folder, findings)


def _try_model(options: CompareOptions, baseline: Arm, names: list[str], start: Checkpoint | None) -> Model:
    """Build the model once, with its messages: the runs print none, and a refused study should leave no folder."""
    with torch.random.fork_rng([]):
        model, _ = starting_model(
            options, baseline.hyp.updated({"anchors": 0}), names, start
        )  # the same for any baseline
    freeze_layers(model, options.freeze)
    return model


def _introduce(options: CompareOptions, arms: Sequence[Arm], notes: Sequence[str]) -> None:
    for arm, description in zip(arms, arm_descriptions(arms), strict=True):
        say(f"  {arm.label}: {description}")
    for note in notes:
        say(f"Note: {note}")
    if options.seeds < 3:
        warn(f"a study with {counted(options.seeds, 'seed')} is too small to tell losses apart")
    say()


def _make_runs(runner: Runner, runs: Sequence[StudyRun], devices: Sequence[torch.device], tracker: Tracker) -> None:
    data, imgsz = runner.data, runner.options.imgsz
    try:
        if len(devices) == 1:
            data.images(imgsz)
            for run in runs:
                runner.finish(run, devices[0], partial(tracker.on_epoch, run))
                tracker.on_finish(run, run.read_scores())
        else:
            with data.shared(imgsz) as shared:
                run_on_devices(replace(runner, data=shared), runs, devices, tracker)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command continues the study") from None


def _classes(dataset: Dataset) -> list[tuple[str, int]]:
    split = dataset.splits[VERDICT_SPLIT]
    counts = np.bincount(split.classes[split.ordinary], minlength=len(dataset.names))
    return list(zip(dataset.names, counts.tolist(), strict=True))

"""A study from its options to its reports."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic

import numpy as np
import torch

from utils.console import say, warn
from utils.devices import select_devices
from utils.errors import UserError, require_extra
from utils.options.compare import DEFAULT_SEEDS, MAX_SEEDS, CompareOptions
from utils.reports.study_page import PAGE, write_reports
from utils.reports.study_tables import console_summary
from utils.study.analysis import Findings, analyse
from utils.study.arms import Arm, resolve_arms
from utils.study.capacity import count_jobs
from utils.study.conditions import Conditions, settled
from utils.study.context import arm_descriptions, describe, design_notes, run_notes
from utils.study.decision import FIRST_LOOK, Race, Rules
from utils.study.design import read_design
from utils.study.executor import Executor, ThisProcess
from utils.study.folder import (
    ArmFolder,
    StudyRun,
    claim,
    enter_arms,
    finished_runs,
    latencies_of,
    save_record,
    stored_study,
)
from utils.study.folds import assign_folds, pooled
from utils.study.networks import Network, build_networks
from utils.study.processes import LocalProcesses
from utils.study.record import StudyRecord
from utils.study.runner import Runner
from utils.study.schedule import Schedule, make_runs
from utils.study.tracker import Tracker
from utils.study.worker import pack
from utils.training.data import TrainingData
from utils.wording import counted


@dataclass(frozen=True)
class StudyResult:
    folder: Path
    findings: Findings


def compare(options: CompareOptions) -> StudyResult:
    """Make the runs that the study's folder lacks, and report on all."""
    deadline = None if options.minutes is None else monotonic() + 60 * options.minutes
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A study starts its own processes. Run it without torchrun, with a list such as --device 0,1")
    if options.cluster:
        require_extra("cluster", "distributed")
    folder, design = options.project / options.name, read_design(options)
    devices = select_devices("" if options.cluster else options.device)  # in a cluster, it names the workers' device
    stored = stored_study(folder, devices[0])
    options = settled(options, stored.conditions if stored else None, devices[0])
    arms = resolve_arms(options, design)
    data = TrainingData.load(options, optional_splits=["test"])
    if options.score_on == "val+test" and "test" not in data.dataset.splits:
        raise UserError(f"--score-on val+test needs a test split, and {data.dataset.description} has none")
    networks = build_networks(arms, data.dataset.names)
    fitted = {one.imgsz for arm, one in zip(arms, networks, strict=True) if arm.options.imgsz == options.imgsz}
    if len(fitted) == 1:
        options = options.model_copy(update={"imgsz": fitted.pop()})
    data, conditions = _conditions(options, data, stored)
    record = stored or StudyRecord(conditions=conditions)
    if options.folds:
        data = replace(data, dataset=pooled(data.dataset))
        if not stored:
            record.folds = assign_folds(data.dataset.splits["train"], options.folds).tolist()
    notes = design_notes(options, arms, networks)

    with claim(folder):
        places = enter_arms(folder, record, conditions, arms, networks)
        if options.folds and len(record.folds) != len(data.dataset.splits["train"]):
            raise UserError(f"The folds that {folder} records are damaged. Restore its study.json")
        _settle_stopping(record, options, places)
        save_record(folder, record)
        rules = Rules(options.margin / 100, options.folds or 0, record.is_sequential, design.combined_ticks)
        assert options.nms is not None and options.score_on is not None  # noqa: PT018
        schedule = Schedule(places, Race(len(arms), _most_rounds(options), rules, record.first_look), options.score_on)
        say(f"Study: {folder}, with {counted(len(finished_runs(folder)), 'run')} finished")
        if schedule.race.needed.any() and options.minutes != 0:
            _introduce(options, arms, notes)
            runner = Runner(data, options.nms, options.score_on, np.array(record.folds) if options.folds else None)
            _train(options, schedule, runner, networks, devices, deadline)
        if not schedule.race.rounds:
            raise UserError("The time was up before each arm had one run. The same command continues the study")

        notes += run_notes(arms, schedule.scores, _left_out(folder, schedule, options))
        latencies = latencies_of(folder, networks, devices[0])
        context = describe(options, data.dataset, design, arms, networks, latencies, notes)
        findings = analyse(schedule.scores, rules, context)
        write_reports(folder, findings)
    say(f"\n{console_summary(findings)}\n\nThe report is {folder / PAGE}")
    return StudyResult(folder, findings)


def _conditions(
    options: CompareOptions, data: TrainingData, stored: StudyRecord | None
) -> tuple[TrainingData, Conditions]:
    """With the data as the study began with it, which may have had images of val or test in train."""
    conditions = Conditions.of(options, data.dataset)
    if stored and stored.conditions.contents != conditions.contents and data.dataset.whole_train is not None:
        with_overlap = Conditions.of(options, data.with_overlap().dataset)
        if with_overlap.contents == stored.conditions.contents:
            return data.with_overlap(), with_overlap
    return data, conditions


def _most_rounds(options: CompareOptions) -> int:
    if options.folds:
        return options.folds * (options.seeds or 1)
    return options.seeds or (DEFAULT_SEEDS if options.minutes is None else MAX_SEEDS)


def _settle_stopping(record: StudyRecord, options: CompareOptions, arms: Sequence[ArmFolder]) -> None:
    """The seeds that a call without --minutes has made are all used, although fewer of them may have decided."""
    if options.minutes is None:
        record.first_look = None
    elif options.minutes and not record.first_look:
        made = [count for arm in arms if (count := arm.count_finished())]
        record.is_sequential, record.first_look = True, max(min(made, default=0), FIRST_LOOK)


def _introduce(options: CompareOptions, arms: Sequence[Arm], notes: Sequence[str]) -> None:
    for arm, description in zip(arms, arm_descriptions(arms), strict=True):
        say(f"  {arm.label}: {description}")
    for note in notes:
        say(f"Note: {note}")
    if (rounds := _most_rounds(options)) < FIRST_LOOK:
        warn(f"a study with {counted(rounds, 'run')} for each arm is too small to tell most arms apart")


def _train(
    options: CompareOptions,
    schedule: Schedule,
    runner: Runner,
    networks: Sequence[Network],
    devices: Sequence[torch.device],
    deadline: float | None,
) -> None:
    pending, total = list(schedule.pending()), len(schedule.arms) * schedule.race.most_rounds
    if deadline:  # without the runs that dropped arms are spared
        total = len(pending) + sum(arm.count_finished() for arm in schedule.arms)
    try:
        with (
            _executor(options, schedule.arms, pending, runner, networks, devices) as executor,
            closing(executor),
            Tracker(pending, total, schedule.split, deadline) as tracker,
        ):
            say()
            make_runs(schedule, executor, tracker, deadline or math.inf)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command continues the study") from None


@contextmanager
def _executor(
    options: CompareOptions,
    arms: Sequence[ArmFolder],
    pending: Sequence[StudyRun],
    runner: Runner,
    networks: Sequence[Network],
    devices: Sequence[torch.device],
) -> Iterator[Executor]:
    if options.cluster:
        from utils.study.cluster import Cluster

        yield Cluster(pack(runner, arms, options.plugin), options.cluster, options.device)
        return
    jobs = count_jobs(devices, options.jobs, arms, networks, len(pending))
    if jobs.total() == 1:
        yield ThisProcess(runner, next(iter(jobs)))
        return
    say("Runs side by side: " + ", ".join(f"{count} on {device}" for device, count in jobs.items()))
    threads = max(torch.get_num_threads() // jobs.total(), 1)
    with replace(runner, workers=threads).shared(pending[0]) as shared:
        yield LocalProcesses(pack(shared, arms, options.plugin), jobs, threads)


def _left_out(folder: Path, schedule: Schedule, options: CompareOptions) -> list[str]:
    """Finished runs that the user's choice of arms and seeds leaves out, as ARM/seedN."""
    used = {schedule.run(arm, index).folder for arm, runs in enumerate(schedule.scores) for index in range(len(runs))}
    raced = {arm.path for arm in schedule.arms} if options.minutes is not None else set()
    return sorted(f"{run.parent.name}/{run.name}" for run in finished_runs(folder) - used if run.parent not in raced)

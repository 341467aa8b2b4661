"""Runs that take a fraction of a second: a narrow model on a few small pictures."""

import csv

import pytest
import torch

import train
from utils.checkpoints.loading import load_checkpoint
from utils.datasets.shapes import generate_shapes
from utils.training import workflow
from utils.yaml_file import ROOT, read_yaml, write_yaml


def tiny_setup(folder, images=16, width=0.0625):
    """The options of such a run."""
    data = generate_shapes(folder / "shapes", {"train": images, "val": 8}, side=64)
    write_yaml(folder / "narrow.yaml", read_yaml(ROOT / "models/yolov5n.yaml") | {"width_multiple": width})
    options = {"data": data, "cfg": folder / "narrow.yaml", "weights": "", "imgsz": 64, "batch_size": 4, "epochs": 2}
    return options | {"noplots": True, "device": "cpu"}


def as_flags(options):
    flags = []
    for name, value in options.items():
        flags.append("--" + name.replace("_", "-"))
        if value is not True:
            flags += value if isinstance(value, list) else [value]
    return flags


def train_in(folder, options, **changes):
    return train.run(**options | {"project": folder.parent, "name": folder.name} | changes).folder


def stop_after_one_epoch(folder, options):
    def stop(finished):
        raise KeyboardInterrupt

    options = train.TrainOptions.from_keywords(options | {"project": folder.parent, "name": folder.name})
    with pytest.raises(KeyboardInterrupt):
        workflow.train(options, on_epoch=stop)
    assert len(results(folder)) == 1


def results(folder):
    with (folder / "results.csv").open() as file:
        return [{name: float(cell) if cell else None for name, cell in row.items()} for row in csv.DictReader(file)]


def learner_state(folder):
    return load_checkpoint(str(folder / "weights/last.pt")).training["learner"]


def assert_same_run(first, second, same_report=True):
    """A run of a study leaves the diagnosis out of its report."""
    assert (first / "results.csv").read_text() == (second / "results.csv").read_text()
    assert not same_report or (first / "metrics.json").read_text() == (second / "metrics.json").read_text()
    for part in "model", "average", "loss":
        torch.testing.assert_close(learner_state(first)[part], learner_state(second)[part], rtol=0, atol=0)
    best = [load_checkpoint(str(folder / "weights/best.pt")).weights for folder in (first, second)]
    torch.testing.assert_close(*best, rtol=0, atol=0)

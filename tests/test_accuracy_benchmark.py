"""The benchmarks of accuracy: the time to reach the baseline's, and what each rule of the recipe gains."""

import json

import pytest
import torch
from PIL import Image

from benchmarks import accuracy, rules
from benchmarks.sides import plain
from benchmarks.workspace import Workspace
from tests.training_support import learner_state, tiny_setup, train_in


def test_time_to_accuracy_finds_the_first_length_that_is_enough(tmp_path, monkeypatch, capsys):
    tiny = tiny_setup(tmp_path)
    weights = train_in(tmp_path / "start", tiny, epochs=1) / "weights/best.pt"
    workspace, output = Workspace(tmp_path, "", "", str(weights), "cpu"), tmp_path / "output"
    output.mkdir()
    for epochs, maps in {5: (0, 0), 10: (80, 90), 12: (90, 92), 15: (95, 97)}.items():  # as if from an earlier call
        for seed, value in enumerate(maps):
            (output / f"shapes-64-ours-{epochs}-{seed}.json").write_text(json.dumps([[epochs, epochs / 100, value]]))
    monkeypatch.setattr(accuracy, "BASELINE_EPOCHS", 3)
    monkeypatch.setattr(accuracy, "SAVE_PERIOD", 1)

    tasks = accuracy.make_tasks([f"{tiny['data']}@64"], workspace, output)
    accuracy.print_time_to_accuracy(tasks, plain(workspace), seeds=2)

    middle, end = (accuracy.Point(*point) for point in json.loads((output / "shapes-64-baseline.json").read_text()))
    assert (middle.epochs, end.epochs) == (2, 3)
    assert 0 < end.map < 80
    row = f"| 96.0 ± 1.4 in 0 s | 10 epochs: 85.0 ± 7.1 in 0 s | {end.seconds / 0.1:.1f} |"
    assert row in capsys.readouterr().out
    with Image.open(output / "time-to-accuracy.png") as plot:
        assert len(plot.convert("L").getcolors()) > 10


@pytest.fixture(scope="module")
def with_all_rules(tmp_path_factory):
    """A run's options and its final weights. Its objects have one size, so that its last epochs zoom less."""
    folder = tmp_path_factory.mktemp("rules")
    options = tiny_setup(folder, images=32) | {"epochs": 6, "batch_size": 16, "noval": True, "nosave": True}
    for file in options["data"].parent.glob("labels/train/*"):
        file.write_text("0 0.5 0.5 0.4 0.4\n")
    return options, learner_state(train_in(folder / "run", options))["average"]


@pytest.mark.parametrize("name", sorted(rules.RULES.keys() - {"familiarity"}))  # it needs trained weights
def test_turning_a_rule_off_changes_the_weights(name, with_all_rules, tmp_path):
    options, weights = with_all_rules
    with rules.without(name):
        changed = learner_state(train_in(tmp_path / "run", options))["average"]
    assert not all(torch.equal(changed[key], weights[key]) for key in weights)


def test_rule_gains_are_differences_of_means_over_seeds(tmp_path, capsys):
    task = accuracy.Task("cells", tmp_path, 64, Workspace(tmp_path, "", "", "", "cpu"), tmp_path)
    for kind, maps in {"all-rules": (50, 52), "without-focus": (47, 50)}.items():
        for seed, value in enumerate(maps):
            (tmp_path / f"cells-64-{kind}-15-{seed}.json").write_text(json.dumps([[15, 1, value]]))
    rules.print_rule_gains([task], 2, ["focus"])
    assert "| 51.0 | 51.0 |\n| No focus on the best matches | -2.5 | -2.5 |" in capsys.readouterr().out

"""The benchmark of time to accuracy finds the first length that is enough, and repeats no finished run."""

import json

from PIL import Image

from benchmarks import accuracy
from benchmarks.sides import plain
from benchmarks.workspace import Workspace
from tests.training_support import tiny_setup, train_in


def test_time_to_accuracy(tmp_path, monkeypatch, capsys):
    tiny = tiny_setup(tmp_path)
    weights = train_in(tmp_path / "start", tiny, epochs=1) / "weights/best.pt"
    workspace, output = Workspace(tmp_path, "", "", str(weights), "cpu"), tmp_path / "output"
    output.mkdir()
    for epochs, maps in {5: (0, 0), 10: (80, 90), 15: (95, 97)}.items():  # as if from an earlier call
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

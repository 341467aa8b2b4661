"""`--plugin`, with the examples of docs/plugins.md."""

import os
import re
import shlex
import subprocess
import sys
from importlib import import_module

import pytest
import torch

import compare
import simulate
import train
from models.catalog import REGISTERED
from tests.support import ROOT, run_script
from tests.test_distributed import LOOPBACK
from tests.training_support import as_flags, assert_same_run, results, stop_after_one_epoch, tiny_setup, train_in
from utils import plugins
from utils.assign import ASSIGNERS
from utils.errors import UserError
from utils.hyp import load_hyp
from utils.metrics import BASES, bbox_iou, register_loss
from utils.plugins import load_plugins
from utils.yaml_file import read_yaml, write_yaml

PAGE = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
FILES = ["gate.py", "head.py", "focaler.py", "own_cell.py"]


def write_examples(folder):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(text, encoding="utf-8")


@pytest.fixture(autouse=True)
def forget(tmp_path, monkeypatch):
    """Works in a folder with the examples. Returns a function that undoes all plugins, as a new process would."""
    tables = [(table, dict(table)) for table in (BASES, ASSIGNERS, REGISTERED, plugins._loaded)]

    def restore():
        for table, before in tables:
            table.clear()
            table.update(before)

    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path)
    yield restore
    restore()


@pytest.fixture
def tiny(tmp_path):
    write_yaml(tmp_path / "mine.yaml", read_yaml(tmp_path / "my-model.yaml") | {"base": "narrow.yaml"})
    return tiny_setup(tmp_path, images=8) | {"epochs": 1}


def test_the_pages_commands_run_and_the_checkpoint_needs_its_blocks(tiny, tmp_path, forget, capsys):
    (tmp_path / "shapes/data.yaml").rename(tmp_path / "shapes/shapes.yaml")
    for script, arguments in re.findall(r"^python (\w+)\.py (.*)", PAGE, re.MULTILINE):
        forget()
        assert import_module(script).main(shlex.split(arguments.replace("shapes.yaml", "shapes/shapes.yaml"))) == 0
    hyp = read_yaml(tmp_path / "runs/train/exp/hyp.yaml")
    assert [hyp[key] for key in ("iou_type", "lower", "upper", "assigner")] == ["focaler", 0, 0.9, "own_cell"]

    weights = ["--weights", "runs/train/exp/weights/best.pt"]
    for script, arguments in ("detect", ["--source", "shapes/images/val"]), ("export", ["--include", "onnx"]):
        forget()
        capsys.readouterr()
        assert import_module(script).main([*weights, *arguments]) == 2
        assert "--plugin" in capsys.readouterr().err
        assert import_module(script).main([*weights, *arguments, "--plugin", "gate.py", "head.py"]) == 0


def test_nothing_that_is_read_loads_a_plugin(tiny, tmp_path, forget):
    folder = train_in(tmp_path / "run", tiny, plugin="focaler.py", set="iou_type=focaler")
    assert not [path for path in folder.rglob("*.*") if b"focaler.py" in path.read_bytes()]
    forget()
    write_yaml(folder / "opt.yaml", read_yaml(folder / "opt.yaml") | {"plugin": ["focaler.py"]})
    with pytest.raises(UserError, match="--plugin"):
        train.run(resume=folder, epochs=2)
    assert "focaler" not in BASES


def test_a_run_resumes_exactly_with_its_plugins(tiny, tmp_path, forget):
    options = tiny | {
        "cfg": "mine.yaml",
        "plugin": FILES,
        "set": ["iou_type=focaler", "upper=0.8", "assigner=own_cell"],
    }
    whole = train_in(tmp_path / "whole", options, epochs=2)
    stop_after_one_epoch(tmp_path / "parts", options | {"epochs": 2})
    forget()
    assert_same_run(whole, train.run(resume=tmp_path / "parts", plugin=FILES).folder)


def test_plugins_and_simota_reach_two_ranks(tiny, tmp_path):
    options = tiny | {"cfg": "mine.yaml", "plugin": FILES, "set": ["iou_type=focaler", "assigner=simota"]}
    run_script("train.py", *as_flags(options | {"device": "cpu,cpu"}), env=LOOPBACK)
    assert results(tmp_path / "runs/train/exp")[0]["train/box_loss"] > 0


def test_plugins_reach_a_studys_devices(tiny, tmp_path):
    (tmp_path / "short.py").write_text("from utils.metrics import register_loss\nregister_loss('short', lambda p: [])")
    options = tiny | {"cfg": "mine.yaml", "plugin": [*FILES, "short.py"], "seeds": 1, "device": "cpu,cpu"}
    study = compare.run(**options, losses=["short:assigner=own_cell", "iou:assigner=own_cell"])
    assert_same_run(*(study.folder / f"{loss}-assigner-own_cell/seed0" for loss in ("short", "iou")))
    assert "--plugin gate.py head.py" in study.findings.context.command


class TestParametersOfALoss:
    def test_values(self):
        load_plugins("focaler.py")
        boxes = torch.tensor([1.0, 1, 2, 2]), torch.tensor([[2.0, 1, 2, 2]])  # IoU 1/3, and D = 1/13
        for keys, stretched in ({}, 1 / 3 / 0.95), ({"lower": 0.25, "upper": 0.5}, 1 / 3), ({"upper": 0.2}, 1):
            score = bbox_iou(*boxes, x1y1x2y2=False, iou_type="focaler", **keys)
            assert score.item() == pytest.approx(stretched - 1 / 13)

    def test_they_name_the_loss_and_end_with_it(self, tmp_path):
        load_plugins("focaler.py")
        hyp = load_hyp(overrides=["iou_type=focal_focaler", "upper=1"])
        assert hyp.loss_name == "focal_focaler:upper=1"
        write_yaml(tmp_path / "hyp.yaml", hyp.as_dict())
        assert load_hyp("hyp.yaml") == hyp
        assert "upper" not in load_hyp("hyp.yaml", ["iou_type=eiou"]).as_dict()

    def test_the_simulation_takes_them(self):
        result = simulate.run(plugin="focaler.py", losses=["focaler", "focaler:upper=0.5"], points=1, alphas=1)
        usual, lenient = (descent.errors[-1] for descent in result.descents)
        assert lenient > 2 * usual  # above an IoU of 0.5, only the centres are still pulled

    def test_a_parameter_without_a_default_is_another_losses_key(self):
        register_loss("mine", lambda pair, nwd_pixels: [pair.dx.abs() / nwd_pixels])
        assert load_hyp(overrides=["iou_type=mine"]).nwd_pixels == 12.8

    @pytest.mark.parametrize(
        ("parameter", "overrides", "message"),
        [
            ("upper=0.9", ["uper=1"], "Did you mean 'upper'"),
            ("upper=0.9", ["upper=high"], "upper: Input should be a valid number"),
            ("upper=0.9", ["upper=nan"], "finite"),
            ("upper=0.9", ["iou_type=eiou", "upper=1"], "eiou does not use this key. It goes with mine"),
            ("upper: PositiveFloat = 0.9", ["upper=0"], "greater than 0"),
            ("scale=2", [], "scale, which is another hyp key"),
            ("alpha=2", [], "All losses share the key alpha"),
        ],
    )
    def test_refusals(self, tmp_path, parameter, overrides, message):
        (tmp_path / "mine.py").write_text(
            "from __future__ import annotations\nfrom pydantic import PositiveFloat\nimport utils.metrics\n"
            f"def mine(pair: NotImported, {parameter}): return []\nutils.metrics.register_loss('mine', mine)"
        )
        with pytest.raises(UserError, match=message):  # noqa: PT012
            load_plugins("mine.py")
            load_hyp(overrides=["iou_type=mine", *overrides])


@pytest.mark.parametrize(
    ("last_line", "message"),
    [
        ("x = (", "SyntaxError"),
        ("import not_installed", "No module named 'not_installed'"),
        ("register_loss('ciou', print)", "built-in loss"),
        ("register_loss('mine', lambda pair: [pair.width])", "no attribute 'width'"),  # fails in use
    ],
)
def test_a_fault_shows_its_place_in_the_users_file_alone(tmp_path, capsys, last_line, message):
    (tmp_path / "mine.py").write_text(f"from utils.metrics import register_loss\n{last_line}\n")
    assert simulate.main(["--plugin", "mine.py", "--losses", "mine", "--points", "1"]) == 2
    printed = capsys.readouterr().err
    assert re.findall(r'File "(.*)", line (\d+)', printed) == [(str(tmp_path / "mine.py"), "2")]
    assert message in printed


@pytest.mark.parametrize(("name", "message"), [("absent.py", "no such file"), ("my-model.yaml", "not a .py file")])
def test_what_is_no_plugin_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        load_plugins(name)


def test_a_file_runs_once_until_it_is_edited_and_imports_its_neighbours(tmp_path, capsys):
    (tmp_path / "utils.py").write_text("from models.common import autopad\nPADDING = autopad(7)")
    for word in "first", "first", "second":
        (tmp_path / "mine.py").write_text(f"from utils import PADDING\nprint('{word}', PADDING)")
        load_plugins("mine.py")
    assert capsys.readouterr().out == "first 3\nsecond 3\n"
    assert sys.modules["utils"].__file__ == str(ROOT / "utils/__init__.py")


def test_help_and_mistyped_options_load_no_plugin_and_no_torch():
    code = "import sys, train; train.main(['--plugin', 'gate.py', '--epoks', '1']); print('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=environment) == "False\n"

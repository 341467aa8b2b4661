"""An installed copy works beside the user's own modules named utils, models and train."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.test_plugins import FILES, write_examples
from tests.training_support import as_flags, results, tiny_setup

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
USE_THE_API = """
import importlib.util, sys, utils, yolov5_iou
assert utils.OWNER == "user" and importlib.util.find_spec("val") is None
print(yolov5_iou.load("runs/train/exp/weights/best.pt", plugin=["gate.py", "head.py"])(sys.argv[1], size=64).names)
assert sys.modules["utils"] is utils and "models" not in sys.modules
"""


def succeed(*words, **settings):
    ended = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600, **settings)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of today's files, committed or not."""
    folder = tmp_path_factory.mktemp("source") / "clone"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "runs", "tests", "docs", "__pycache__", "*.pt"))
    succeed("git", "init", "-q", cwd=folder)
    succeed("git", "add", "-A", cwd=folder)
    succeed("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_an_installed_copy_trains_beside_a_users_modules(clone, tmp_path, source):
    target = {"git": [f"git+{clone.as_uri()}"], "editable": ["-e", clone]}.get(source)
    if not target:
        succeed(*PIP, "wheel", *OFFLINE, "-w", tmp_path, clone)
        target = list(tmp_path.glob("*.whl"))
    succeed(*PIP, "install", *OFFLINE, "--ignore-installed", "--prefix", tmp_path / "prefix", *target)
    (package,) = (tmp_path / "prefix").rglob("yolov5_iou")
    claimed = [path for path in package.parent.iterdir() if path.suffix != ".dist-info" and path.stat().st_size]
    assert claimed == [package]

    project = tmp_path / "project"
    options = tiny_setup(project) | {"cfg": "my-model.yaml", "hyp": "hyp.eiou.yaml", "epochs": 1}
    options |= {"plugin": FILES, "set": ["assigner=own_cell"]}
    write_examples(project)
    for name in "utils", "models", "train":
        (project / f"{name}.py").write_text("OWNER = 'user'")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [project, package.parent]))}
    (program,) = (tmp_path / "prefix").glob("*/yolov5-iou*")
    installed = set(package.rglob("*"))
    if source == "wheel":  # the plots come from a second process, which has to find the package too
        del options["noplots"]
    assert "Box loss: EIoU" in succeed(program, "train", *as_flags(options), cwd=project, env=environment)
    assert len(results(project / "runs/train/exp")) == 1
    assert (project / "runs/train/exp/results.png").exists() == (source == "wheel")
    assert {path for path in package.rglob("*") if "__pycache__" not in path.parts} <= installed

    image = next(project.glob("shapes/images/val/*"))
    assert "triangle" in succeed(sys.executable, "-c", USE_THE_API, image, cwd=project, env=environment)
    for name in "val", "detect", "export", "compare", "simulate", "summary":
        assert f"usage: yolov5-iou {name}" in succeed(program, name, "--help", cwd=project, env=environment)

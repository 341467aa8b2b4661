"""docs/guide-ablation.md, from the first command to the last, with a narrow model on drawn shapes."""

import re
import shutil
import subprocess

from tests.guides import follow_guide
from tests.study_support import csv_rows
from tests.support import ROOT
from tests.training_support import tiny_setup, train_in
from utils.checkpoints.loading import load_checkpoint
from utils.yaml_file import read_yaml, write_yaml


def test_the_guide_leads_from_a_block_to_a_table_and_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # and so one run at a time
    options = tiny_setup(tmp_path, images=4)
    shutil.copy(train_in(tmp_path / "start", options, epochs=1) / "weights/best.pt", tmp_path / "yolov5n.pt")
    write_yaml(tmp_path / "my.yaml", read_yaml(options["data"]) | {"path": "shapes"})
    tiny = ["--imgsz", 64, "--epochs", 1, "--noplots"]

    outputs = follow_guide("guide-ablation.md", tmp_path, {"train.py": tiny, "compare.py": [*tiny, "--seeds", 1]})

    study = tmp_path / "runs/compare/idea"
    assert "with 4 runs finished" in outputs["compare.py"]
    sizes = {row["arm"]: int(row["parameters"]) for row in csv_rows(study / "summary.csv")}
    assert sizes["Gate + EIoU"] - sizes["EIoU"] == sizes["Gate"] - sizes["baseline"] == 64 * 5 * 5 + 1
    kept = load_checkpoint(tmp_path / "runs/train/idea/weights/best.pt")
    assert (kept.architecture["registered_blocks"], kept.hyp["iou_type"]) == (["SpatialGate"], "eiou")
    assert r"& \checkmark &" in re.sub(" +", " ", (study / "summary.tex").read_text())
    if shutil.which("pdflatex"):
        guide = (ROOT / "docs/guide-ablation.md").read_text("utf-8")
        (tmp_path / "paper.tex").write_text(re.search(r"```latex\n(.*?)```", guide, re.DOTALL)[1])
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, timeout=300)

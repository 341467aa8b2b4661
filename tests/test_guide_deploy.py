"""docs/guide-deploy.md, from the first command to the last, on drawn shapes."""

import shutil

import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_iou

from tests.detect_support import predictions
from tests.guides import follow_guide
from utils.datasets.shapes import generate_shapes

SIDE, TOP = 192, 144  # of the photo, which is larger than the model's input and not square


def test_the_guide_leads_from_a_folder_to_a_program_that_finds_the_objects(yolov5n, tmp_path):
    generate_shapes(tmp_path / "parts", {"all": 80}, side=96)
    generate_shapes(tmp_path / "new", {"all": 1}, side=SIDE, seed=1)
    (tmp_path / "photos").mkdir()
    Image.open(tmp_path / "new/images/all/00000.jpg").crop((0, 0, SIDE, TOP)).save(tmp_path / "photos/a.jpg")
    shutil.copy(yolov5n, tmp_path)

    outputs = follow_guide("guide-deploy.md", tmp_path, {"train.py": ["--imgsz", 96, "--epochs", 12, "--noplots"]})

    assert "val: 16 images" in outputs["val.py"]
    assert "washer" in (tmp_path / "runs/val/parts/errors.html").read_text("utf-8")
    assert "points of mAP50-95 on val" in outputs["export.py"]
    [detected] = predictions(tmp_path / "runs/detect/parts")
    best = max(detected["detections"], key=lambda one: one["confidence"])
    rows = np.array([line.split() for line in outputs["find_parts.py"].splitlines()])
    deployed = torch.tensor(rows[rows[:, 0] == best["name"], 2:].astype(float))
    assert box_iou(deployed, torch.tensor([[best[key] for key in ("xmin", "ymin", "xmax", "ymax")]])).max() > 0.7

"""Model YAML as people save it, and what is refused."""

import pytest
import torch

from models.yolo import Model
from tests.model_support import around
from utils.errors import UserError

CLEAN = """\
# Größe: small
nc: 2
depth_multiple: 0.5
width_multiple: 0.25
anchors:
  - [10, 13, 16, 30]
backbone:
  [[-1, 1, Conv, [64, 6, 2, 2]],
   [-1, 4, C3, [64, False, 1, 0.5]],
   [-1, 1, Conv, [64, [3, 3], 2, None]],
  ]
head:
  - [-1, 1, nn.Upsample, [None, 2, 'nearest']]
  - [[-1], 1, Detect, [nc, anchors]]
"""

FORMS = {
    "windows": CLEAN.replace("\n", "\r\n").encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "powershell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "exponents": CLEAN.replace("0.25", "25e-2").replace("0.5", "5e-1").replace("10,", "1e1,").encode(),
    "lower case": CLEAN.replace("False", "false").replace("None", "null").encode(),
    "quoted": CLEAN.replace("nc: 2", "nc: '2'").replace("0.25", '"0.25"').encode(),
    "a key of the user's": (CLEAN + "comment: for the drone\n").encode(),
}


def built(path, content):
    path.write_bytes(content)
    torch.manual_seed(0)
    return Model(path)


@pytest.mark.parametrize("form", FORMS)
def test_each_way_of_saving_gives_the_same_model(tmp_path, form):
    clean, other = built(tmp_path / "clean.yaml", CLEAN.encode()), built(tmp_path / "other.yaml", FORMS[form])
    assert (len(clean.model[1].m), clean.model[0].conv.out_channels, clean.head.no) == (2, 16, 7)
    assert repr(other) == repr(clean)
    torch.testing.assert_close(other.state_dict(), clean.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[64, 6, 2, 2]", '["CODE", 6]'),
        ("[64, 6, 2, 2]", '[64, "CODE"]'),
        ("[64, 6, 2, 2]", '[64, 6, 2, 2, 1, "CODE"]'),
        ("C3", '"CODE"'),
        ("nc: 2", 'nc: 2\nactivation: "CODE"'),
        ("nc: 2", 'nc: !!python/object/apply:eval ["CODE"]'),
    ],
)
def test_code_is_refused_and_not_run(tmp_path, monkeypatch, old, new):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"^\S*model\.yaml.*$"):
        built(tmp_path / "model.yaml", CLEAN.replace(old, new.replace("CODE", "open('ran', 'w')")).encode())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (around([-1, 1, "SPFF", [16]]), r"layer 2 \(SPFF\): unknown module. Register .* as --plugin"),
        (around([-1, 1, "C2f", [16]]), "^(?!.*C3).*unknown module"),  # no guess at another block
        (around([-1, 1, "conv", [16]]), "unknown module. Did you mean 'Conv'"),
        (around([5, 1, "Conv", [16]]), "'from' is 5, but must name an earlier layer"),
        (around([-1, 1, "Conv"]), r"row 3 of backbone is not \[from, repeats"),
        (around([-1, 1, "Conv", []]), "first argument must be the number of output channels"),
        (around([-1, 1, "SPPF", [16, 5, 5]]), "layer 2 .*too many"),
        (around([-1, 1, "Conv", [16, 3, 1, None, 5]]), "layer 2 .*divisible by groups"),
        (around([[-1, 0], 1, "Concat", [1]]), r"layer 2 \(Concat\): Sizes of tensors must match"),
        (around([-1, 1, "Conv", [16, 3, 3]]), "a stride must be a power of two, not 3"),
        (around([-1, 1, "Conv", [16, 2, 1]]), "129x129 cells for a 512 px image"),
        (around(anchors=[[1, 2], [3, 4]]), "reads 1 of the layers, but anchors has 2 levels"),
        (around(anchors=[[1, 2, 3]]), "width, height pairs"),
        (around(anchors=[[0, 2]]), "positive sizes"),
        (around(head=[[[-1], 1, "Segment", ["nc", "anchors", 32, 256]]]), "is a segmentation model.* --cfg"),
        (around(head=[[[-1], 1, "Detect", ["nc"]]]), "a model of the ultralytics package.* yolov5s.pt"),
        (around(head=[[[-1], 1, "Pose", ["nc", "kpt_shape"]]], anchors=None), "a model of the ultralytics package"),
        (around(head=[[-1, 1, "Conv", [8]]]), "the last row, and no other, must be a head"),
        (around(activation="nn.Swish()"), r"unknown activation 'nn.Swish\(\)'. Valid: nn.SiLU"),
        (around(*[[-1, 1, "Conv", [8, 3, 2]]] * 8), "a power of two up to 256"),
        (around(activaton="nn.ReLU()"), "Did you mean 'activation'"),
        (around([-1, 1, "CBAM", [1024, 7]]), "1024 looks like a channel count"),
        (around(nc=0), "nc: "),
        (around(ch=1), "ch is 1, but the images have 3"),
    ],
)
def test_a_fault_is_named_in_one_line(architecture, message):
    with pytest.raises(UserError, match=message) as refusal:
        Model(architecture)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        (around(nc=10**9), "100000"),
        (around(anchors=10**5), "from 1 to 64"),
        (around(width_multiple=1e6), "width_multiple"),
        (around([-1, 10**9, "C3", [16]]), "1 to 1,000 repeats"),
        (around([-1, 999, "C3", [16]], depth_multiple=100), "at most 1,000 blocks"),
        (around([-1, 1, "Conv", [16, 10_001]]), "at most 1,000,000,000 parameters"),
        (around([-1, 1, "nn.Upsample", [None, 2**20]]), "less than or equal to 256"),
        (around([-1, 900, "nn.Upsample", [None, 256]]), "2,048 values for an image pixel"),
        (around([-1, 1, "Conv", [16, 1, 1, 10**6]]), "2,048 values for an image pixel"),
        (around([-1, 1, "nn.Upsample", [None, 4]], [-1, 1, "Conv", [4096]]), "2,048 values for an image pixel"),
        (around([-1, 1, "Conv", [8192, 1, 8]], [-1, 1, "Conv", [8192, 63]]), "at most 1,000,000,000 parameters"),
    ],
)
def test_a_model_past_a_limit_is_refused(architecture, message):
    with pytest.raises(UserError, match=message):
        Model(architecture)


@pytest.mark.parametrize(
    "lines",
    [
        ["#" * 2**20],
        ["a0: &a0 x", *(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 10}]" for level in range(9))],
        ["text: &text " + "x" * 50_000, "many: [" + "*text," * 1000 + "]"],
    ],
    ids=["bytes", "nested aliases", "aliases of a long text"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, lines):
    with pytest.raises(UserError, match=r"at most 1,048,576 bytes|more than 200,000 values"):
        built(tmp_path / "model.yaml", (CLEAN + "\n".join(lines)).encode())


def test_a_missing_file_gets_the_nearest_bundled_name():
    with pytest.raises(UserError, match=r"Did you mean 'yolov3-tiny\.yaml'"):
        Model("yolov3_tiny.yaml")

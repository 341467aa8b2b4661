"""Models as edits of a base, and pretrained weights that follow their layers through them."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from models.catalog import BLOCKS
from models.edits import read_model_yaml, resolve_edits
from models.yolo import Model
from tests.model_support import around, as_checkpoint, edited, lively_model, pictures, two_levels
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.checkpoints.transfer import transfer_weights
from utils.errors import UserError
from utils.yaml_file import ROOT, parse_yaml, write_yaml

PETS = ["cat", "dog", "bird"]


def rows(values):
    return values["backbone"] + values["head"]


def blocks(values):
    return [row[2] for row in rows(values)]


def resolved(*edits):
    return resolve_edits(edited(*edits), "mine.yaml")


def origins(model, checkpoint):
    """For each layer with kernels from the checkpoint, the layers there that they came from. Found by their values."""

    def kernels(weights):
        return [
            (int(key.split(".")[1]), tensor.float().numpy().tobytes())
            for key, tensor in weights.items()
            if tensor.ndim == 4
        ]

    layer_of, found = {values: layer for layer, values in kernels(checkpoint.weights)}, {}
    for layer, values in kernels(model.state_dict()):
        if values in layer_of:
            found.setdefault(layer, []).append(layer_of[values])
    return found


def test_before_changes_one_reader_and_after_changes_all():
    before, after = (rows(resolved({place: row, "module": "SE"})) for place, row in (("before", 5), ("after", 4)))
    assert before[5] == after[5] == [-1, 1, "SE", []]
    assert (before[17][0], after[17][0]) == ([-1, 4], [-1, 5])  # the Concat that was row 16
    assert before[-1][0] == after[-1][0] == [18, 21, -1]


def test_rows_are_named_by_number_or_module_and_keep_what_the_edit_leaves_out():
    model = resolved(
        {"replace": 8, "module": "C3TR"},
        {"remove": ["2", "SPPF"]},
        {"before": "Detect", "module": "ECA", "args": [3]},
        {"replace": 19, "from": [-1, 14, 6]},
    )
    assert model["backbone"][-1] == [-1, 3, "C3TR", [1024]]
    assert rows(model)[17] == [[-1, 12, 5], 1, "Concat", [1]]
    assert rows(model)[-4:] == [
        *([source, 1, "ECA", [3]] for source in (15, 18, 21)),
        [[22, 23, -1], 1, "Detect", ["nc", "anchors"]],
    ]


def test_edits_combine_through_lists_and_bases(tmp_path):
    write_yaml(
        tmp_path / "first.yaml",
        {"base": "yolov5-p2.yaml", "size": "n", "edits": ["yolov5s-se.yaml", "yolov5s-acon.yaml"]},
    )
    write_yaml(tmp_path / "second.yaml", {"base": "first.yaml", "nc": 2, "edits": [{"after": "SE", "module": "SimAM"}]})
    model = Model(tmp_path / "second.yaml")
    assert blocks(model.yaml)[8:12] == ["C3", "SE", "SimAM", "SPPF"]
    assert (model.yaml["activation"], model.yaml["width_multiple"], model.head.nc) == ("AconC", 0.25, 2)
    assert model.stride.tolist() == [4, 8, 16, 32]
    assert "base" not in model.yaml


@pytest.mark.parametrize("size", "nsmlx")
def test_a_bundled_variant_comes_in_every_size(size):
    plain = read_model_yaml(f"yolov5{size}.yaml")[0]
    assert read_model_yaml(f"yolov5{size}-panet.yaml")[0] == plain
    assert read_model_yaml(f"yolov5{size}-ghost.yaml")[0]["width_multiple"] == plain["width_multiple"]


def test_a_backbone_keeps_the_stages_that_a_classifier_lacks():
    model = Model(
        edited({"backbone": "torchvision/shufflenet_v2_x0_5"}, {"after": 4, "module": "SE"}, base="yolov5n6.yaml")
    )
    assert [row[2] for row in model.yaml["backbone"]] == [
        "Backbone",
        "Feature",
        "SE",
        "Feature",
        "Feature",
        "Conv",
        "C3",
        "SPPF",
    ]
    assert model.stride.tolist() == [8, 16, 32, 64]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (edited({"before": 99, "module": "SE"}), "no such row"),
        (edited({"before": "SPP", "module": "SE"}), "no such row or module"),
        (edited({"before": "sppf", "module": "SE"}), "Its modules: Conv, C3, SPPF"),
        (edited({"replace": 8}), "it changes nothing"),
        (edited({"replace": "C3", "module": None}), "it changes nothing"),
        (edited(activation=None), "activation has no value"),
        (edited({"befor": 9, "module": "SE"}), "Did you mean 'before'"),
        (edited({"before": 9}), "needs the module"),
        (edited({"before": 9, "after": 9, "module": "SE"}), "exactly one of"),
        (edited({"remove": 9, "module": "SE"}), "does not go with 'remove'"),
        (edited({"replace": 12, "from": [-1, 20]}), "reads layer 20"),
        (edited([-1, 1, "SE", []]), "the edit"),
        (edited("yolov5-p2.yaml"), "is a whole model"),
        (edited({"backbone": "timm/resnet18"}, {"after": 3, "module": "SE"}), "no such row"),
        (edited(size="xl"), "Valid: n, s, m, l, x"),
        (edited(insert=[]), "unknown key 'insert'"),
        (edited(base="mine.yaml"), "does not exist"),
    ],
)
def test_a_faulty_edit_is_named(values, message):
    with pytest.raises(UserError, match=message):
        Model(values)


def test_bases_in_a_circle_are_refused(tmp_path):
    write_yaml(tmp_path / "a.yaml", {"base": "b.yaml"})
    write_yaml(tmp_path / "b.yaml", {"base": "a.yaml"})
    with pytest.raises(UserError, match="circle"):
        Model(tmp_path / "a.yaml")


@pytest.fixture(scope="module")
def stock(yolov5n):
    return load_checkpoint(yolov5n)


def started(cfg, checkpoint, **keywords):
    model = Model(cfg).eval()
    model.names = checkpoint.names
    return model, transfer_weights(model, checkpoint, **keywords)


def test_all_57_kernels_follow_their_layers_past_three_insertions(stock):
    edits = [{"before": 3, "module": "SE"}, {"before": 9, "module": "CoordAtt"}, {"before": 14, "module": "CBAM"}]
    model, start = started({"base": "yolov5n.yaml", "edits": edits}, stock)
    kernels = {key: tensor for key, tensor in stock.weights.items() if key.endswith("conv.weight")}
    assert len(kernels) == 57
    for key, tensor in kernels.items():
        _, row, rest = key.split(".", 2)
        moved = int(row) + sum(int(row) >= place for place in (3, 9, 14))
        assert torch.equal(model.get_parameter(f"model.{moved}.{rest}"), tensor.float())
    assert start.summary.splitlines()[1:] == ["New layers: 3 (SE), 10 (CoordAtt), 16 (CBAM)"]
    assert {key.split(".")[1] for key in start.new_parameters} == {"3", "10", "16"}
    assert start.share == 1_872_157 / sum(map(torch.numel, model.parameters()))


# Blocks that keep their input's shape. The last three have tensors that would also fit some of the stock layers.
INSERTS = [
    ("SE", []),
    ("SimAM", []),
    ("nn.BatchNorm2d", []),
    ("Bottleneck", [None]),
    ("Conv", [None, 5]),
    ("C3Ghost", [None]),
]
WIDTHS = [
    64,
    128,
    128,
    256,
    256,
    512,
    512,
    1024,
    1024,
    1024,
    512,
    512,
    1024,
    512,
    256,
    256,
    512,
    256,
    256,
    512,
    512,
    512,
    1024,
    1024,
]
CHANGES = st.one_of(
    st.tuples(st.just("after"), st.integers(0, 23), st.sampled_from(INSERTS)),
    st.tuples(st.just("remove"), st.sampled_from([2, 4, 6, 8, 9, 20, 23]), st.none()),
    st.tuples(
        st.just("replace"),
        st.sampled_from([2, 4, 6, 8, 9, 13, 17]),
        st.sampled_from([("GhostConv", [None, 3]), ("Conv", [None, 5])]),
    ),
)


@pytest.fixture(scope="module")
def narrow():
    return as_checkpoint(Model(edited(width_multiple=0.125)))


@given(changes=st.lists(CHANGES, max_size=6, unique_by=lambda change: change[1]))
def test_after_any_edits_each_layer_that_is_left_has_its_own_kernels_and_no_other_has_any(narrow, changes):
    edits = []
    for action, row, block in changes:
        if block and block[0] == "C3Ghost" and ("remove", row + 1, None) in changes:
            return  # that would be a C3 replaced by its variant, which rightly keeps the outer Convs
        edit = {"module": block[0], "args": [value or WIDTHS[row] for value in block[1]], "repeats": 1} if block else {}
        edits.append({action: row} | edit)
    model, _ = started(edited(*edits, width_multiple=0.125), narrow)

    expected, actions, place = {}, {row: action for action, row, _ in changes}, 0
    for row, kernels in ((row, origins_of_all(narrow).get(row)) for row in range(25)):
        if kernels and actions.get(row, "after") == "after":
            expected[place] = kernels
        place += {"remove": 0, "after": 2}.get(actions.get(row), 1)
    assert origins(model, narrow) == expected


def origins_of_all(checkpoint):
    found = {}
    for key, tensor in checkpoint.weights.items():
        if tensor.ndim == 4:
            found.setdefault(int(key.split(".")[1]), []).append(int(key.split(".")[1]))
    return found


def test_a_p2_level_keeps_the_rest_of_the_neck_and_the_head(stock):
    model, start = started("yolov5n-p2.yaml", stock, keep_anchors=True)
    moved = {layer: set(old) for layer, old in origins(model, stock).items() if layer > 17}
    assert moved == {25: {18}, 27: {20}, 28: {21}, 30: {23}, 31: {24}}
    for level in range(3):
        assert torch.equal(model.head.m[level + 1].weight, stock.weights[f"model.24.m.{level}.weight"].float())
    assert "New layers: 18 (Conv), 21 (C3), 22 (Conv), 24 (C3)\nPartly new: 31 (Detect)" in start.summary
    assert torch.equal(model.head.anchors, stock.weights["model.24.anchors"][[0, 0, 1, 2]].float())


def test_a_further_link_starts_with_no_effect(stock):
    model, start = started("yolov5n-bifpn.yaml", stock)
    torch.testing.assert_close(model(pictures())[1], build_model(stock)(pictures())[1], rtol=0, atol=1e-4)
    assert not start.new_parameters


def test_another_backbone_keeps_the_neck_and_the_head(stock):
    edit = {"backbone": "torchvision/shufflenet_v2_x0_5", "pretrained": False}
    model, _ = started({"base": "yolov5n.yaml", "edits": [edit]}, stock)
    assert origins(model, stock) == {row - 5: kernels for row, kernels in origins_of_all(stock).items() if row >= 9}


@pytest.mark.parametrize("cfg", ["yolov5s.yaml", "yolov5s-p2.yaml", "yolov5s-bifpn.yaml"])
def test_a_model_of_another_width_takes_no_layer_that_fits_by_chance(stock, cfg):
    model, start = started(cfg, stock)
    assert origins(model, stock) == {}
    assert start.share == 0
    assert "Only 0.0%" in start.warning
    assert "NEARLY TRAINING FROM SCRATCH" in start.warning


def test_a_norm_does_not_go_without_its_kernel():
    old = as_checkpoint(lively_model(around([-1, 1, "Conv", [16, 3]])))
    model, start = started(around([-1, 1, "Conv", [16, 1]]), old)
    assert (model.model[2].bn.weight == 1).all()
    assert (start.summary.splitlines()[1], start.warning) == ("New layers: 2 (Conv)", "")


@pytest.mark.parametrize("head", ["Detect", "DecoupledDetect"])
@pytest.mark.parametrize(
    ("names", "old_of_new", "wording"),
    [
        (["Bird", "fish", "cat", "frog"], {0: 2, 2: 0}, "objectness and 2 classes, and learns 2 new classes"),
        (["dog"], {0: 1}, "objectness and 1 class"),
        (["car"], {}, "boxes and objectness, and learns 1 new class"),
        (["dog", "cat", "bird"], {0: 1, 1: 0, 2: 2}, "objectness and 3 classes"),
        (["Katze", "Hund", "Vogel"], {0: 0, 1: 1, 2: 2}, "objectness and 3 classes"),
    ],
)
def test_other_classes_keep_boxes_objectness_and_the_classes_in_common(head, names, old_of_new, wording):
    old = lively_model(two_levels() | {"edits": [{"replace": "Detect", "module": head}]}, PETS)
    new = Model(old.yaml, nc=len(names)).eval()
    new.names = names
    start = transfer_weights(new, as_checkpoint(old))
    before, after = old(pictures())[0], new(pictures())[0]
    torch.testing.assert_close(after[..., :5], before[..., :5])
    same = {(i, j) for i in range(len(names)) for j in range(3) if after[..., 5 + i].allclose(before[..., 5 + j])}
    assert same == set(old_of_new.items()) == set(start.classes.items())
    assert start.summary.endswith(wording)


@pytest.mark.parametrize(
    ("anchors", "keep", "factor"), [(None, False, 2), (None, True, 1), (3, True, 2), (2, True, None)]
)
def test_the_checkpoints_anchors_win_unless_others_are_listed(anchors, keep, factor):
    old = Model(two_levels())
    listed = old.head.anchors.clone()
    old.head.anchors *= 2
    new = Model(two_levels(), anchors=anchors)
    transfer_weights(new, as_checkpoint(old), keep_anchors=keep)
    assert new.head.anchors_are_placeholders == (factor is None)
    assert factor is None or torch.equal(new.head.anchors, factor * listed)


def test_the_examples_in_the_docs_build():
    page = (ROOT / "docs/models.md").read_text("utf-8")
    examples = [parse_yaml(text, "models.md") for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]
    assert [Model(example).stride.tolist() for example in examples] == [[4, 8, 16, 32], [8, 16, 32], [8, 16]]
    assert all(f"`{name}`" in page for name in BLOCKS)

import re
import subprocess
import sys

import pytest

from tests.support import ROOT
from utils.errors import UserError
from utils.hyp import AUTO, RECIPE_KEYS, V61, Hyp, load_hyp, parse_loss
from utils.metrics import loss_keys
from utils.yaml_file import write_yaml


@pytest.fixture
def load(tmp_path):
    def load_text(text, *overrides, encoding="utf-8"):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text.encode(encoding))
        return load_hyp(path, overrides)

    return load_text


@pytest.mark.parametrize(("name", "other"), [("hyp.auto.yaml", V61), ("hyp.scratch-low.yaml", AUTO)])
def test_each_recipes_file_shows_all_its_keys_and_changes_none(name, other):
    shown = set(re.findall(r"^(?:# )?(\w+): ", (ROOT / "hyp" / name).read_text(), re.MULTILINE)) - {"Augmentation"}
    assert shown == {*Hyp.model_fields, *loss_keys()} - {*RECIPE_KEYS[other]}
    assert load_hyp(name) == Hyp(recipe=V61 if other == AUTO else None)


def test_the_stronger_recipes():
    changes = {"lrf": 0.1, "cls": 0.3, "obj": 0.7, "scale": 0.9, "mixup": 0.1}
    assert load_hyp("hyp.scratch-med.yaml") == Hyp(**changes)
    assert load_hyp("hyp/hyp.scratch-high.yaml") == Hyp(**changes, copy_paste=0.1)


@pytest.mark.parametrize(
    "name", sorted(path.name for pattern in ("*iou*", "*nwd*") for path in ROOT.glob(f"hyp/{pattern}"))
)
def test_a_loss_file_chooses_the_loss_in_its_name_and_nothing_else(name):
    assert load_hyp(name) == Hyp(iou_type=name.split(".")[1])


@pytest.mark.parametrize("recipe", ["low", "med", "high"])
def test_editing_iou_type_alone_in_a_recipe_is_enough(load, recipe):
    text = (ROOT / f"hyp/hyp.scratch-{recipe}.yaml").read_text().replace("iou_type: ciou", "iou_type: Alpha-Focal-EIoU")
    hyp = load(text)
    assert (hyp.base, hyp.alpha, hyp.iou_gamma) == ("eiou", 3, 0.5)


def test_keys_of_v6_1_load_and_train_with_ciou(load):
    hyp = load("lr0: 0.00258\niou_t: 0.20\nanchors: 3.44\nlabel_smoothing: 0.1\nwarmup_epochs: 1.33\n")
    assert (hyp.loss_name, hyp.lr0, hyp.anchors, hyp.label_smoothing) == ("ciou", 0.00258, 3.44, 0.1)
    assert load("anchors: 0").anchors is None


@pytest.mark.parametrize("name", ["hyp.scratch-low.yaml", "hyp.scratch-med.yaml", "hyp.scratch-high.yaml"])
def test_the_paths_of_v6_1_load(name):
    assert load_hyp(f"data/hyps/{name}") == load_hyp(ROOT / "hyp" / name)


@pytest.mark.parametrize(
    ("path", "successor"),
    [
        ("data/hyp.scratch.yaml", "hyp.scratch-low.yaml"),
        ("data/hyps/hyp.scratch-p6.yaml", "hyp.scratch-high.yaml"),
        ("data/hyps/hyp.VOC.yaml", "Leave out --hyp"),
        ("hyp.finetune.yaml", "Leave out --hyp"),
    ],
)
def test_other_files_of_yolov5_name_their_successor(path, successor):
    with pytest.raises(UserError, match=successor):
        load_hyp(path)


def test_a_users_file_at_the_path_of_v6_1_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/hyps").mkdir(parents=True)
    for name in ("hyp.VOC.yaml", "hyp.scratch-low.yaml"):
        (tmp_path / "data/hyps" / name).write_text("lr0: 0.123")
        assert load_hyp(f"data/hyps/{name}").lr0 == 0.123


@pytest.mark.parametrize("keys", [["paste_in", "loss_ota"], ["dfl", "pose", "erasing"]])
def test_the_keys_of_a_fork_get_one_short_message(load, keys):
    with pytest.raises(UserError, match="Delete their lines") as refusal:
        load("lr0: 0.01\n" + "".join(f"{key}: 1\n" for key in keys))
    message = str(refusal.value).partition("mine.yaml: ")[2]
    assert re.findall(r"'(\w+)'", message) == keys
    assert len(message) < 150


@pytest.mark.parametrize(("key", "nearest"), [("giou", "box"), ("mosaic9", "mosaic")])
def test_a_key_like_one_of_ours_gets_both_ways_out(load, key, nearest):
    with pytest.raises(UserError, match=rf"Did you mean '{nearest}'\? If not, delete it"):
        load(f"{key}: 0.05")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("iou_type: eiou\r\nlr0: 0.001\r\n", "utf-8"),
        ("iou_type: eiou\r\nlr0: 0.001", "utf-8-sig"),
        ("iou_type: eiou\r\nlr0: 0.001\r\n", "utf-16"),
        ("iou_type: 'EIoU'\nlr0: 1e-3  # Größe\n", "utf-8"),
        ("---\niou_type: eiou\nlr0: '1E-3'\n", "utf-8"),
    ],
)
def test_files_as_people_save_them(load, text, encoding):
    assert load(text, encoding=encoding) == Hyp(iou_type="eiou", lr0=0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("iou_typ: eiou", "unknown key 'iou_typ'. Did you mean 'iou_type'?"),
        ("iou_type: focal_eiuo", "Did you mean 'focal_eiou'?"),
        ("iou_type: focal_alpha_eiou", "Valid: [alpha_][focal_]BASE, with one of the bases iou, giou,"),
        ("iou_type: 3", "iou_type: Input should be a valid string"),
        ("iou_type: alpha_ciou\nalpha: 1", "'alpha: 1' turns off the alpha_ of alpha_ciou"),
        ("iou_type: focal_eiou\niou_gamma: 0", "'iou_gamma: 0' turns off the focal_ of focal_eiou"),
        ("iou_type: alpha_log_iou", "alpha: log_iou does not use this key. It goes with iou, giou,"),
        ("iou_type: wiou\nalpha: 2", "alpha: wiou does not use this key"),
        ("iou_type: nwd\ninner_ratio: 0.8", "inner_ratio: nwd does not use this key"),
        ("iou_type: nwd\nobj_target: powered", "obj_target: nwd takes no alpha"),
        ("shape_scale: 1", "shape_scale: ciou does not use this key. It goes with shape_iou"),
        ("nwd_pixels: 20", "nwd_pixels: ciou does not use this key. It goes with nwd"),
        ("obj_target: ciou", "obj_target: Input should be 'base', 'powered' or 'iou'"),
        ("iou_type: nwd\nnwd_pixels: 0", "nwd_pixels: Input should be greater than 0"),
        ("iou_type: nwd\nnwd_pixels: true", "nwd_pixels: this key is not a switch"),
        ("assigner: simoat", "Did you mean 'simota'?"),
        ("alpha: 0", "alpha: Input should be greater than 0"),
        ("alpha: true", "alpha: this key is not a switch"),
        ("lr0: nan", "lr0: Input should be a finite number"),
        ("lr0: 0,01", "lr0: Input should be a valid number"),
        ("lr0:", "lr0 has no value"),
        ("fliplr: 50", "fliplr: Input should be less than or equal to 1"),
        ("anchors: 0.3", "anchors: a level needs at least one anchor"),
    ],
)
def test_refusals_name_the_file_the_key_and_the_way_out(load, text, message):
    with pytest.raises(UserError, match=r"mine\.yaml: .*" + re.escape(message)):
        load(text)


@pytest.mark.parametrize("text", ["", "# iou_type: eiou\n"])
def test_a_file_without_keys_does_not_pass_for_the_defaults(load, text):
    with pytest.raises(UserError, match=r"mine\.yaml has no keys"):
        load(text)


def test_obj_target_ignores_letter_case(load):
    assert load("obj_target: IoU").obj_target == "iou"


def test_overrides_come_in_any_order_and_keep_the_other_keys(load):
    hyp = load("lr0: 0.02", "alpha=2", "iou_type=EIoU", "box=1e-1")
    assert hyp == Hyp(iou_type="eiou", alpha=2, lr0=0.02, box=0.1)


def test_naming_a_loss_resets_the_loss_keys_that_are_not_named_with_it(load):
    text = "iou_type: alpha_focal_shape_iou\nshape_scale: 1\nobj_target: iou\ninner_ratio: 0.8\nfl_gamma: 2"
    assert load(text, "iou_type=eiou") == Hyp(iou_type="eiou", fl_gamma=2)
    assert load(text, "alpha=2").as_dict() == load(text).as_dict() | {"alpha": 2}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eiou", "expected KEY=VALUE"),
        ("iou_t=eiou", "Did you mean 'iou_type'"),
        ("alpha=1", "turns off the alpha_"),
        ("alpha=[", "alpha"),
    ],
)
def test_refused_overrides(override, message):
    with pytest.raises(UserError, match=f"--set.*{message}"):
        load_hyp("hyp.alpha-iou.yaml", [override])


@pytest.mark.parametrize(
    ("spelling", "name", "description"),
    [
        ("CIoU", "ciou", "CIoU (obj_target base)"),
        ("eiou:alpha=3", "alpha_eiou", "Alpha-EIoU (alpha 3, obj_target base)"),
        ("Alpha-EIoU:alpha=2", "eiou:alpha=2", "Alpha-EIoU (alpha 2, obj_target base)"),
        ("focal-nwd", "focal_nwd", "Focal-NWD (iou_gamma 0.5, obj_target base, nwd_pixels 12.8)"),
        (
            "siou:inner_ratio=1e-5,obj_target=iou",
            "siou:obj_target=iou,inner_ratio=1e-05",
            "SIoU (obj_target iou, inner_ratio 1e-05)",
        ),
    ],
)
def test_a_loss_has_one_name_and_loads_back_from_it_and_from_a_saved_file(tmp_path, spelling, name, description):
    hyp = Hyp.from_values(parse_loss(spelling, "test"))
    assert (hyp.loss_name, hyp.describe_loss()) == (name, description)
    assert Hyp.from_values(parse_loss(name, "test")).changed_keys() == hyp.changed_keys()
    write_yaml(tmp_path / "hyp.yaml", hyp.as_dict())
    assert load_hyp(tmp_path / "hyp.yaml") == hyp


def test_reading_a_hyp_needs_no_heavy_import():
    code = "import sys; from utils.hyp import load_hyp; load_hyp(); print({'torch', 'numpy', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"

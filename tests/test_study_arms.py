"""What `--losses` and the other options of a study mean, before any training."""

import shlex

import pytest

from utils.errors import UserError
from utils.hyp import load_hyp
from utils.options.compare import CompareOptions
from utils.study.arms import resolve_arms
from utils.study.context import arm_descriptions, design_notes
from utils.study.design import read_design
from utils.study.networks import Network


def resolved(**options):
    chosen = CompareOptions.from_keywords(options)
    return resolve_arms(chosen, read_design(chosen))


def arms_of(*losses, **options):
    return resolved(losses=list(losses), **options)


def design_of(folder, text, **options):
    (folder / "design.yaml").write_text(text)
    return resolved(design=folder / "design.yaml", **{"cfg": "yolov5n.yaml", "weights": ""} | options)


def notes_of(*losses, start=None, shares=None):
    networks = [Network(None, 64, share, start) for share in shares or [1] * len(losses)]
    return design_notes(CompareOptions(losses=list(losses)), arms_of(*losses), networks)


def test_an_arm_is_a_loss_with_overrides_or_a_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("iou_type: siou\ncls: 0.25\n")
    plain, changed, file = arms_of(
        "Focal-EIoU", "eiou:alpha=2,box=0.1", tmp_path / "mine.yaml", hyp="hyp.scratch-med.yaml", set=["box=0.07"]
    )
    assert (plain.label, plain.hyp.iou_gamma, plain.hyp.box, plain.hyp.mixup) == ("Focal-EIoU", 0.5, 0.07, 0.1)
    assert (changed.hyp.base, changed.hyp.alpha, changed.hyp.box) == ("eiou", 2, 0.1)
    assert (file.label, file.hyp.base, file.hyp.cls, file.hyp.box, file.hyp.mixup) == (
        "mine.yaml",
        "siou",
        0.25,
        0.07,
        0,
    )


def test_a_loss_key_in_set_reaches_every_arm_as_it_would_in_train():
    _, arm = arms_of("ciou", "eiou", set=["obj_target=iou"])
    assert arm.hyp == load_hyp(overrides=["obj_target=iou", "iou_type=eiou"]).with_optimizer(None)
    assert arm.hyp.obj_target == "iou"


def test_a_loss_key_in_set_has_to_suit_the_arms_only():
    assert [arm.hyp.nwd_pixels for arm in arms_of("nwd", "focal_nwd", set=["nwd_pixels=5"])] == [5, 5]


def test_files_of_one_name_keep_their_paths(tmp_path):
    files = [tmp_path / loss / "hyp.yaml" for loss in ("giou", "diou")]
    for file in files:
        file.parent.mkdir()
        file.write_text(f"iou_type: {file.parent.name}")
    assert [arm.label for arm in arms_of(*files)] == list(map(str, files))


@pytest.mark.parametrize(
    ("losses", "options", "message"),
    [
        (["ciou", "eoiu"], {}, "Did you mean 'eiou'"),
        (["ciou", "eiou:alfa=2"], {}, "--losses eiou:alfa=2: unknown key 'alfa'"),
        (["ciou", "eiou:2"], {}, "expected KEY=VALUE"),
        (["ciou", "nwd:alpha=2"], {}, "nwd does not use this key"),
        (["ciou", "missing.yaml"], {}, "missing.yaml does not exist"),
        (["ciou", "CIoU"], {}, "ciou and CIoU are the same arm"),
        (["alpha_ciou", "ciou:alpha=3"], {}, "the same arm"),
        (["ciou", "ciou:box=0.05"], {}, "the same arm"),
        (["eiou", "hyp.eiou.yaml"], {}, "the same arm"),
        (["ciou"], {}, "takes 2 to 50 arms"),
        ([f"ciou:box={box}" for box in range(51)], {}, "takes 2 to 50 arms"),
        (["ciou", "eiou"], {"set": "iou_type=giou"}, "Name the losses in --losses"),
        (["ciou", "eiou:data=other.yaml"], {}, "data cannot differ between arms. Give it to all, as --data"),
        (["ciou", "eiou:epoch=3"], {}, "Did you mean 'epochs'"),
        (["ciou", "eiou:epochs=0"], {}, "--losses eiou:epochs=0: epochs: Input should be greater than 0"),
        (["ciou", "eiou:img=64,imgsz=96"], {}, "imgsz is given twice"),
        (["ciou", "eiou:first_seed=-1"], {}, "first_seed is a whole number"),
        (["ciou", "eiou:cfg=missing.yaml"], {}, "missing.yaml does not exist"),
        (["ciou", "ciou:imgsz=640"], {}, "the same arm"),
        ([], {}, "Give either the arms"),
        (["ciou", "eiou"], {"design": "ablation.yaml"}, "Give either the arms"),
        (["ciou", "eiou"], {"folds": 3, "minutes": 1}, "--minutes adds seeds"),
        (["ciou", "eiou"], {"folds": 3, "score_on": "val+test"}, "its own fold"),
        (["ciou", "eiou"], {"seeds": 0}, "seeds"),
        (["ciou", "eiou"], {"batch_size": -1}, "same --batch-size"),
        (["ciou", "eiou"], {"sync_bn": True}, "one device"),
        (["ciou", "eiou"], {"patience": 5}, "--patience is not offered"),
        (["ciou", "eiou"], {"resume": True}, "the same command continues"),
    ],
)
def test_refusals(losses, options, message):
    with pytest.raises(UserError, match=message):
        arms_of(*losses, **options)


def test_seed_is_not_taken_for_a_prefix_of_seeds():
    with pytest.raises(UserError, match="--seed is not offered"):
        CompareOptions.from_arguments(["--losses", "ciou", "eiou", "--seed", "3"])


def test_the_command_gives_the_same_options_back():
    options = CompareOptions.from_keywords(
        {"losses": ["ciou", "eiou:alpha=2", "it's $(mine).yaml"], "weights": "", "cfg": "a b.yaml", "name": "-x; y"}
        | {"rect": True, "freeze": [1, 2], "set": ["lr0=1e-3"], "cache": "disk", "label_noise": 0.1, "save_period": -2}
    )
    _, _, *arguments = shlex.split(options.command_line())
    assert CompareOptions.from_arguments(arguments) == options


def test_an_arm_may_change_the_model_and_the_training():
    arms = arms_of("ciou", "eiou:cfg=yolov5s.yaml,img=320,freeze=[1,2],box=0.1", cfg="yolov5n.yaml", weights="")
    options = arms[1].options
    assert (options.cfg, options.imgsz, options.freeze, arms[1].hyp.box) == ("yolov5s.yaml", 320, [1, 2], 0.1)
    assert (arms[0].options.cfg, arms[0].options.imgsz) == ("yolov5n.yaml", 640)
    assert "--cfg yolov5s.yaml (baseline yolov5n.yaml); --imgsz 320 (baseline 640)" in arm_descriptions(arms)[1]


@pytest.mark.parametrize(
    ("losses", "recipes"),
    [
        (["ciou", "eiou"], ["auto", "auto"]),
        (["ciou", "ciou:lr0=0.02"], ["v6.1", "v6.1"]),
        (["ciou", "ciou:optimizer=SGD"], ["auto", "v6.1"]),
        (["hyp.auto.yaml", "hyp.scratch-low.yaml"], ["auto", "v6.1"]),
    ],
)
def test_recipes_differ_only_where_that_is_the_question(losses, recipes):
    assert [arm.hyp.recipe for arm in arms_of(*losses)] == recipes


CHANGES = "changes: {A: {iou_type: eiou}, B: {imgsz: 320}, C: {box: 0.1}}"


@pytest.mark.parametrize(
    ("combine", "labels"),
    [
        ("alone", ["A", "B", "C"]),
        ("cumulative", ["A", "A + B", "A + B + C"]),
        ("all", ["A", "B", "C", "A + B", "A + C", "B + C", "A + B + C"]),
    ],
)
def test_a_design_combines_its_changes(tmp_path, combine, labels):
    arms = design_of(tmp_path, f"combine: {combine}\nbaseline: {{box: 0.07}}\n{CHANGES}")
    assert [arm.label for arm in arms] == ["baseline", *labels]
    for arm in arms:
        assert arm.hyp.base == ("eiou" if "A" in arm.label else "ciou")
        assert arm.options.imgsz == (320 if "B" in arm.label else 640)
        assert arm.hyp.box == (0.1 if "C" in arm.label else 0.07)


def test_the_bundled_design_adds_up_its_edits():
    arms = resolved(design="ablation.yaml", cfg="yolov5n.yaml", weights="")
    assert len(arms) == 16
    assert arm_descriptions(arms)[1] == "CIoU (obj_target base); edits yolov5s-coordatt.yaml (baseline none)"
    for arm in arms:
        blocks = {row[2] for part in ("backbone", "head") for row in arm.edited[part]} if arm.edited else set()
        assert ("CoordAtt" in blocks, "WeightedConcat" in blocks) == ("CA" in arm.label, "BiFPN" in arm.label)
        assert not arm.edited or arm.edited["width_multiple"] == 0.25  # the edits' own files are of size s


def test_a_designs_files_are_found_beside_it(tmp_path):
    (tmp_path / "own-hyp.yaml").write_text("iou_type: siou")
    (tmp_path / "own-edit.yaml").write_text("edits: [{before: SPPF, module: SE}]")
    _, loss, block = design_of(tmp_path, "changes: {loss: {hyp: own-hyp.yaml}, block: {edits: own-edit.yaml}}")
    assert (loss.hyp.base, block.edited["backbone"][-2][2]) == ("siou", "SE")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "changes is required"),
        (f"combined: all\n{CHANGES}", "Did you mean 'combine'"),
        (f"combine: every\n{CHANGES}", "'alone', 'cumulative' or 'all'"),
        ("changes: {A: eiou}", "'A' needs keys and values"),
        ("changes: {baseline: {box: 1}}", "'baseline' is not a change"),
        ("changes: {A + B: {box: 1}}", "a name without"),
        ("changes: {A: {1: 2}}", "unknown key '1'"),
        ("changes: {A: {iou_type: ciou}}", "baseline and A are the same arm"),
        ("changes: {A: {edits: [{before: Nothing, module: SE}]}}", "design.yaml: A: .*no such row"),
        ("combine: all\nchanges: {A: {iou_type: eiou}, B: {iou_type: giou}}", "'A' and 'B' both set iou_type"),
        ("combine: all\nchanges: {" + ", ".join(f"c{n}: {{k{n}: 1}}" for n in range(99)) + "}", "may have 50"),
    ],
)
def test_faulty_designs_are_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        design_of(tmp_path, text)


def test_an_arm_with_many_new_weights_is_noted():
    (note,) = notes_of("ciou", "eiou", "giou", shares=[0.99, 0.97, 0.6])
    assert note.startswith("Fewer weights are pretrained in giou than")


@pytest.mark.parametrize(
    ("hyp", "favoured"),
    [
        (None, "ciou"),
        ({"iou_type": "eiou", "alpha": 3.0, "box": 0.1}, "alpha_eiou"),
        ({"iou_type": "giou"}, None),
        ({"iou_type": "somebodys_own"}, None),
    ],
)
def test_the_loss_of_the_starting_weights_is_noted(hyp, favoured):
    notes = notes_of("eiou", "ciou", "alpha_eiou", start=hyp or {})
    expected = [f"The starting weights were trained with {favoured}"] if favoured else []
    assert [note.split(",")[0] for note in notes] == expected

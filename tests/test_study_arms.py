"""What `--losses` and the other options of a study mean, before any training."""

import shlex

import pytest

from utils.checkpoints.format import Checkpoint
from utils.errors import UserError
from utils.hyp import load_hyp
from utils.options.compare import CompareOptions
from utils.study.arms import resolve_arms
from utils.study.context import design_notes


def arms_of(*losses, **options):
    return resolve_arms(CompareOptions.from_keywords({"losses": list(losses), **options}))


def notes_of(*losses, start=None, **options):
    chosen = CompareOptions.from_keywords({"losses": list(losses), **options})
    return design_notes(chosen, resolve_arms(chosen), start)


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
    assert arm.hyp == load_hyp(overrides=["obj_target=iou", "iou_type=eiou"])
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


def test_arms_that_break_the_pairing_are_noted():
    mosaic, anchors = notes_of("ciou", "eiou:box=0.1", "eiou:mosaic=0", "eiou:anchor_t=3")
    assert "eiou:mosaic=0 differs from the baseline in mosaic, so the two need not share their augmentation" in mosaic
    assert "share their anchors" in anchors
    assert "sample order" in notes_of("ciou", "eiou", image_weights=True)[0]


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
    notes = notes_of("eiou", "ciou", "alpha_eiou", start=Checkpoint({}, [], {}, hyp))
    expected = [f"The starting weights were trained with the loss of {favoured}"] if favoured else []
    assert [note.split(",")[0] for note in notes] == expected

"""Studies of edited models, on folds, on val and test together, and under a time budget."""

import json
import shutil
import time
from collections import Counter

import numpy as np
import pytest

import compare
import val
from tests.study_support import csv_rows, made_up_run, unpack_released_study
from tests.training_support import assert_same_run, train_in
from utils.checkpoints.loading import build_model, load_checkpoint
from utils.datasets.scan import load_dataset
from utils.datasets.shapes import generate_shapes
from utils.errors import UserError
from utils.media.images import read_image, write_image
from utils.study import latency, runner
from utils.study.decision import Outcome
from utils.study.folds import assign_folds
from utils.training.workflow import train
from utils.yaml_file import read_yaml, write_yaml

pytestmark = pytest.mark.usefixtures("quick_studies")


@pytest.fixture
def mini(tmp_path):
    return unpack_released_study(tmp_path)


def test_a_design_trains_each_arm_as_train_would(mini, tmp_path):
    design = tmp_path / "design.yaml"
    design.write_text("combine: cumulative\nchanges: {SE: {edits: {after: 2, module: SE}}, large: {imgsz: 128}}")
    study = compare.run(**mini, design=design, seeds=1)
    alone = train_in(tmp_path / "alone", mini, cfg=study.folder / "se-large/model.yaml", imgsz=128)
    assert_same_run(alone, study.folder / "se-large/seed0", same_report=False)

    plain, edited, large = study.findings.arms
    model = build_model(load_checkpoint(alone / "weights/best.pt"))
    assert model.rows[3].block == "SE"
    assert edited.parameters == sum(weights.numel() for weights in model.parameters()) > plain.parameters
    assert edited.pretrained_share == pytest.approx(plain.parameters / edited.parameters)
    assert large.flops == pytest.approx(4 * edited.flops, rel=0.01)
    assert len({arm.latency for arm in study.findings.arms}) == 3

    design.write_text(design.read_text().replace("module: SE", "module: ECA"))
    with pytest.raises(UserError, match="the content of its cfg changed, in SE, SE \\+ large"):
        compare.run(**mini, design=design, seeds=1)


def test_arms_may_have_their_own_length_and_seeds(mini, tmp_path):
    study = compare.run(**mini | {"epochs": 4}, losses=["ciou", "ciou:epochs=3,first_seed=7"], seeds=1)
    assert study.findings.epochs == [2, 3, 4]  # every second one, and each arm's last
    assert np.isnan(study.findings.by_epoch.mean).tolist() == [[False, True, False], [False, False, True]]
    assert read_yaml(study.folder / "ciou-epochs-3-first_seed-7/seed7/opt.yaml")["seed"] == 7
    assert {row["seed"] for row in csv_rows(study.folder / "runs.csv")} == {"0", "7"}


def test_val_and_test_are_scored_as_one_split(mini, tmp_path):
    data = generate_shapes(tmp_path / "three", {"train": 4, "val": 5, "test": 7}, side=64)
    options = mini | {"losses": ["ciou", "eiou"], "seeds": 1, "score_on": "val+test"}
    with pytest.raises(UserError, match="needs a test split"):
        compare.run(**options)
    study = compare.run(**options | {"data": data})
    write_yaml(data.with_name("both.yaml"), read_yaml(data) | {"val": ["images/val", "images/test"], "test": None})
    weights = study.folder / "eiou/seed0/weights/last.pt"
    val.run(data=data.with_name("both.yaml"), weights=weights, nms="vote", project=tmp_path, name="both", plots=False)
    expected = json.loads((tmp_path / "both/metrics.json").read_text())
    assert expected["images"] == 12
    assert study.findings.primary.mean[1] == pytest.approx(expected["map"], rel=1e-3)
    assert study.findings.scores["val+test"]["recall"].mean[1] == pytest.approx(expected["recall"], rel=1e-3)
    assert "on val+test (12 images), with box voting" in (study.folder / "report.html").read_text(encoding="utf-8")


def test_each_image_is_held_out_once_and_by_all_arms_alike(mini, monkeypatch):
    seen = {}

    def recording(options, data, *arguments, **settings):
        seen[options.project.name, options.seed] = [set(data.dataset.splits[side].files) for side in ("train", "val")]
        return train(options, data, *arguments, **settings)

    monkeypatch.setattr(runner, "train", recording)
    study = compare.run(**mini | {"epochs": 1}, losses=["ciou", "eiou"], folds=3)
    assert [seen["ciou", fold] for fold in range(3)] == [seen["eiou", fold] for fold in range(3)]
    assert all(len(trained | held) == 18 and not trained & held for trained, held in seen.values())
    assert list(Counter(file for fold in range(3) for file in seen["ciou", fold][1]).values()) == [1] * 18
    assert study.findings.decision.sampling.folds == 3
    assert [row["fold"] for row in csv_rows(study.folder / "runs.csv")][:3] == ["0", "1", "2"]


def test_folds_balance_the_classes_and_keep_near_copies_together(tmp_path):
    data = generate_shapes(tmp_path / "shapes", {"train": 60}, side=64)
    images, labels = data.parent / "images/train", data.parent / "labels/train"
    for number in range(10):
        write_image(images / f"copy{number}.png", read_image(images / f"{number:05}.jpg")[:, ::-1])
        shutil.copy(labels / f"{number:05}.txt", labels / f"copy{number}.txt")
    split = load_dataset(str(data), ["train"]).splits["train"]
    folds = assign_folds(split, 5)
    assert folds[:10].tolist() == folds[60:].tolist()

    def unevenness(folds):
        return np.std([np.bincount(split.classes[folds[split.image_of_row] == fold]) for fold in range(5)], 0).mean()

    assert unevenness(folds) < np.mean([unevenness(np.random.default_rng(n).permutation(folds)) for n in range(20)]) / 2
    with pytest.raises(UserError, match="too few different labelled images for 5 folds"):
        assign_folds(split.select([0, 1, 2, 3, 60]), 5)


def test_latencies_take_turns_after_a_warm_up(monkeypatch):
    monkeypatch.setattr(latency, "WARM_UP_CALLS", 2)
    monkeypatch.setattr(latency, "ROUNDS", 3)
    clock, order = [0.0], []
    durations = {"a": iter([99, 99, 9, 1, 9, 50, 9, 2]), "b": iter([99, 99, 9, 5, 9, 4, 9, 3])}

    def call(name):
        order.append(name)
        clock[0] += next(durations[name])

    monkeypatch.setattr(latency, "perf_counter", lambda: clock[0])
    assert latency.median_seconds({name: lambda name=name: call(name) for name in "ab"}) == {"a": 2, "b": 4}
    assert "".join(order) == "aabb" * 4


class TestATimeBudget:
    """Each run takes a minute of a made-up clock, and has a made-up score."""

    MEANS = {"ciou": 0.5, "eiou": 0.503, "giou": 0.2}

    @pytest.fixture
    def made(self, monkeypatch):
        runs = []

        def finish(_, run, device, on_epoch):
            runs.append((run.arm.label, run.seed))
            on_epoch()
            draws = np.random.default_rng([run.seed, list(self.MEANS).index(run.arm.label)])
            run.folder.mkdir(parents=True)
            run.write_scores(made_up_run(draws.normal(self.MEANS[run.arm.label], 0.004), 3))

        monkeypatch.setattr(runner.Runner, "finish", finish)
        for module in "workflow", "schedule":
            monkeypatch.setattr(f"utils.study.{module}.monotonic", lambda: time.monotonic() + 60 * len(runs))
        return runs

    def study(self, mini, **options):
        return compare.run(**mini, losses=list(self.MEANS), **options).findings

    def test_it_drops_an_arm_and_stops_once_it_has_decided(self, mini, made, capsys):
        findings = self.study(mini, minutes=1000)
        counts = Counter(label for label, _ in made)
        assert findings.decision.is_final
        assert findings.arms[2].outcome is Outcome.WORSE
        assert 3 <= counts["giou"] < counts["ciou"] == counts["eiou"] < 30
        assert [arm.runs for arm in findings.arms] == list(counts.values())
        assert f"Out after {counts['giou']} seeds: giou" in capsys.readouterr().out
        self.study(mini, minutes=1000)
        assert len(made) == counts.total()

    def test_calls_that_run_out_of_time_add_up_to_one_long_call(self, mini, made, tmp_path):
        with pytest.raises(UserError, match="The time was up before each arm had one run"):
            self.study(mini, minutes=1.9)
        findings = self.study(mini, minutes=7.9)
        assert [arm.runs for arm in findings.arms] == [2, 2, 2]  # the third seed is not complete
        assert not any("leaves out" in note for note in findings.context.notes)
        self.study(mini, minutes=1000)
        self.study(mini, minutes=1000, name="long")
        assert (tmp_path / "exp/runs.csv").read_text() == (tmp_path / "long/runs.csv").read_text()

    def test_earlier_seeds_all_count_and_later_intervals_stay_wide(self, mini, made):
        fixed = self.study(mini, seeds=25)
        assert self.study(mini, minutes=0).primary.low[1] == fixed.primary.low[1]
        timed = self.study(mini, minutes=1000)
        assert len(made) == 75
        assert [arm.runs for arm in timed.arms] == [25] * 3
        assert timed.primary.low[1] < fixed.primary.low[1]
        assert self.study(mini, seeds=25).primary.low[1] == timed.primary.low[1]

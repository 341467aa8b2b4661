"""What only a GPU can show. `.ci/gpu` runs these tests, and then the benchmark."""

import json
import math

import numpy as np
import pytest
import torch

import export
import train
import val
from tests.support import run_script
from tests.training_support import as_flags, results, tiny_setup, train_in
from utils.inference.nms import NmsSettings, suppress
from utils.training import loop
from utils.training.precision import has_bfloat16
from utils.yaml_file import read_yaml

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

LEARNED = 0.4  # mAP50; an untrained model has under 0.02


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """120 images make seven whole batches and a short one."""
    options = tiny_setup(tmp_path_factory.mktemp("shapes"), images=120, width=0.25)
    return options | {"device": "0", "batch_size": 16, "epochs": 30, "noval": True, "workers": 2}


@pytest.fixture(scope="module")
def trained(shapes, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("runs") / "trained", shapes) / "weights/best.pt"


def score(weights, shapes, folder, **options):
    val.run(data=shapes["data"], weights=weights, project=folder, name="val", exist_ok=True, plots=False, **options)
    return json.loads((folder / "val/metrics.json").read_text())["map50"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_learns(shapes, tmp_path, capsys, precision):
    if precision == "bf16" and not has_bfloat16(torch.device("cuda")):
        pytest.skip("needs a GPU with bfloat16")
    assert train.run(**shapes, precision=precision, project=tmp_path).last.map50 > LEARNED
    assert f"{precision}, seed 0, cuda:0" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["cbam", "coordatt", "eca", "simam", "metaacon", "weighted", "decoupled"])
def test_the_bundled_parts_train(shapes, tmp_path, name):
    first, last = results(train_in(tmp_path / "run", shapes, cfg=f"yolov5n-{name}.yaml", epochs=2))
    assert last["train/box_loss"] < first["train/box_loss"]


def test_workers_deliver_the_same_batches_pinned(shapes, tmp_path, monkeypatch):
    seen, backward = [], loop.Learner.backward

    def recording(self, batch, **settings):
        seen.append((batch.images.is_pinned(), batch.images.clone()))
        return backward(self, batch, **settings)

    monkeypatch.setattr(loop.Learner, "backward", recording)
    for workers in 2, 0:
        train_in(tmp_path / "run", shapes, epochs=1, workers=workers)
    assert all(pinned for pinned, _ in seen[:8])
    assert all(torch.equal(one, other) for (_, one), (_, other) in zip(seen[:8], seen[8:], strict=True))


def test_compile(shapes, tmp_path):
    options = shapes | {"epochs": 1, "batch_size": 24, "precision": "fp32"}
    run_script("train.py", *as_flags(options), "--compile", cwd=tmp_path)
    compiled, plain = results(tmp_path / "runs/train/exp"), results(train_in(tmp_path / "plain", options))
    assert compiled[0]["train/box_loss"] == pytest.approx(plain[0]["train/box_loss"], rel=0.05)


def test_the_automatic_batch_fits_and_uses_the_free_memory(shapes, tmp_path, monkeypatch):
    free = 3 * 2**30
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (free, free))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    folder = train_in(tmp_path / "run", shapes, batch_size=-1, imgsz=640, epochs=1)
    assert 8 < read_yaml(folder / "opt.yaml")["batch_size"] < 120
    assert 0.4 * free < torch.cuda.max_memory_allocated() - before < free


def test_a_run_moves_between_the_gpu_and_the_cpu(shapes, tmp_path):
    folder = train_in(tmp_path / "run", shapes, epochs=1)
    train.run(resume=str(folder), epochs=2, device="cpu")
    train.run(resume=str(folder), epochs=3, device="0")
    losses = [row["train/box_loss"] for row in results(folder)]
    assert losses[2] < losses[0]


@pytest.mark.parametrize("options", [{}, {"half": True}, {"augment": True}, {"nms": "vote"}], ids=str)
def test_validation_agrees_with_the_cpu(trained, shapes, tmp_path, options):
    on_cpu = score(trained, shapes, tmp_path, device="cpu", **options)
    assert on_cpu > LEARNED / 2
    assert score(trained, shapes, tmp_path, device="0", **options) == pytest.approx(on_cpu, abs=0.02)


@pytest.mark.parametrize("kind", ["iou", "diou", "soft", "vote"])
def test_nms_agrees_with_the_cpu(kind):
    rng = np.random.default_rng(0)
    scale = [200, 200, 60, 60, 1, 1, 1, 1]
    images = [torch.from_numpy(rng.random((count, 8)) * scale).float() for count in (700, 0, 50)]
    settings = NmsSettings(conf=0.05, multi_label=True, kind=kind)
    found = suppress([rows.cuda() for rows in images], settings)
    torch.testing.assert_close(found, suppress(images, settings), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("kind", "half"), [("torchscript", False), ("torchscript", True), ("onnx", False)])
def test_exports_score_as_the_checkpoint_does(trained, shapes, tmp_path, kind, half):
    weights = tmp_path / "model.pt"
    weights.write_bytes(trained.read_bytes())
    export.run(weights=weights, include=[kind], device="0", half=half, dynamic=kind == "onnx")
    exported = score(weights.with_suffix(f".{kind}"), shapes, tmp_path, device="0")
    assert exported == pytest.approx(
        score(weights, shapes, tmp_path, device="cpu"), abs=0.15 if kind != "onnx" else 0.02
    )


def test_a_study(shapes, tmp_path):
    """The command's default is several runs side by side, where the machine has the cores."""
    done = run_script("compare.py", *as_flags(shapes | {"losses": ["ciou", "eiou"], "seeds": 2, "project": tmp_path}))
    assert ("side by side" in done.stdout) == (torch.get_num_threads() >= 4)
    assert "failed" not in done.stderr
    assert json.loads((tmp_path / "exp/latency.json").read_text())["device"] == torch.cuda.get_device_name(0)
    runs = [results(file.parent)[-1]["metrics/mAP_0.5"] for file in tmp_path.glob("**/results.csv")]
    assert len(runs) == 4
    assert all(math.isfinite(value) and value > LEARNED for value in runs)

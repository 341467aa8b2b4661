"""Two ranks on a CPU, with gloo."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch

import val
from tests.rank_script import record_training
from tests.support import ROOT, command, run_script
from tests.training_support import as_flags, assert_same_run, results, tiny_setup
from utils.yaml_file import read_yaml, write_yaml

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": str(ROOT)}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]

# With frozen batch norms and only the objectness loss, a mean over cells, a batch's gradient is a plain sum over its
# images. Box and class losses are means over each rank's own matches. v6.1's recipe first updates after one batch.
ADDITIVE = {"freeze": [24], "set": ["box=0", "cls=0"], "epochs": 1, "precision": "fp32", "optimizer": "SGD"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return tiny_setup(folder, images=17) | {"project": folder}


@pytest.fixture(scope="module")
def ranks(tiny):
    folder, options = tiny["project"], tiny | {"epochs": 3, "set": ["iou_type=wiou"]}
    jobs = {
        "whole": [options | {"name": "whole"}],
        "stopped": [options | {"name": "broken"}, 1],
        "resumed": [{"resume": folder / "broken"}],
        **{cache: [tiny | {"cache": cache, "epochs": 1}] for cache in ("ram", "disk", "none")},
        "unalike": [tiny | {"epochs": 1, "precision": "fp32"}, None, 1],
        "additive": [tiny | ADDITIVE],
        "impatient": [tiny | {"name": "impatient", "epochs": 40, "patience": 1, "set": ["lr0=0.1"]}],
    }
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    script = ROOT / "tests/rank_script.py"
    ended = subprocess.run([*TORCHRUN, script, folder], env=LOOPBACK, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


def test_ranks_keep_identical_weights(ranks):
    torch.testing.assert_close(ranks[0]["whole"]["weights"], ranks[1]["whole"]["weights"], rtol=0, atol=0)


def test_ranks_that_round_differently_end_each_epoch_with_the_same_weights(ranks):
    first, second = (rank["unalike"] for rank in ranks)
    assert not torch.equal(first["weights"][0], second["weights"][0])
    torch.testing.assert_close(first["final"], second["final"], rtol=0, atol=0)


def test_each_sample_is_seen_once_an_epoch(ranks):
    counts = Counter(ranks[0]["whole"]["files"] + ranks[1]["whole"]["files"])
    assert (len(counts), set(counts.values())) == (17, {3})


@pytest.mark.parametrize("job", ["whole", "ram", "disk"])
def test_ranks_share_one_copy_of_the_decoded_images(ranks, job):
    (first,), (second,) = (rank[job]["caches"] for rank in ranks)
    assert first == second
    assert first[2] == 17 * 64 * 64 * 3


@pytest.mark.parametrize("cache", ["ram", "disk"])
def test_a_shared_cache_changes_no_result(ranks, cache):
    assert not ranks[0]["none"]["caches"]
    torch.testing.assert_close(ranks[1][cache]["weights"], ranks[1]["none"]["weights"], rtol=0, atol=0)


def test_gradients_are_one_processes(tiny, ranks):
    alone = record_training(tiny | ADDITIVE)["gradients"]
    assert max(gradient.abs().max() for gradient in alone) > 1e-4
    torch.testing.assert_close(ranks[0]["additive"]["gradients"], alone, rtol=1e-4, atol=1e-9)


def test_metrics_are_one_processes(tiny, ranks, tmp_path):
    val.run(data=tiny["data"], weights=tiny["project"] / "whole/weights/last.pt", imgsz=64, project=tmp_path)
    alone = json.loads((tmp_path / "exp/metrics.json").read_text())
    assert ranks[0]["whole"]["metrics"] == ranks[1]["whole"]["metrics"]
    assert alone["map"] > 0
    for key in "images", "labels", "map50", "map":  # val.py's recall is from a second pass, which an epoch leaves out
        assert ranks[0]["whole"]["metrics"][key] == pytest.approx(alone[key], rel=1e-3)


def test_ranks_resume_exactly(tiny, ranks):
    assert_same_run(tiny["project"] / "whole", tiny["project"] / "broken")


def test_ranks_stop_early_together(tiny, ranks):
    assert len(results(tiny["project"] / "impatient")) < 40
    assert all("metrics" in rank["impatient"] for rank in ranks)


def test_a_device_list_starts_the_ranks_and_one_failure_ends_both(tiny, tmp_path):
    data = shutil.copytree(tiny["data"].parent, tmp_path / "data")
    damaged = data / "images/val/00000.jpg"  # its header is sound, and only one rank validates it
    damaged.write_bytes(damaged.read_bytes()[:-400])
    options = tiny | {"data": data / "data.yaml", "device": "cpu,cpu", "project": tmp_path}
    ended = subprocess.run(
        command("train.py", *as_flags(options)), env=LOOPBACK, capture_output=True, text=True, timeout=600
    )
    assert ended.returncode != 0
    assert "2 processes on cpu" in ended.stdout
    assert f"Error: {damaged}" in ended.stderr
    assert read_yaml(tmp_path / "exp/opt.yaml")["batch_size"] == 4


def test_resume_alone_starts_the_ranks_of_the_run(tiny, ranks, tmp_path):
    folder = shutil.copytree(tiny["project"] / "whole", tmp_path / "run")
    write_yaml(folder / "opt.yaml", read_yaml(folder / "opt.yaml") | {"device": "cpu,cpu"})
    assert "2 processes on cpu" in run_script("train.py", "--resume", folder, "--epochs", 4, env=LOOPBACK).stdout
    assert len(results(folder)) == 4


def test_a_mistake_with_several_devices_has_no_traceback(tiny, tmp_path):
    options = tiny | {"data": tmp_path / "gone.yaml", "device": "cpu,cpu"}
    assert "gone.yaml" in run_script("train.py", *as_flags(options), status=2, env=LOOPBACK).stderr


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_sigterm_ends_the_ranks_cleanly(tiny, tmp_path):
    options = tiny | {"device": "cpu,cpu", "epochs": 1000, "project": tmp_path}
    with subprocess.Popen(
        command("train.py", *as_flags(options)), env=LOOPBACK, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("1/1000" in line for line in process.stdout)
        process.terminate()
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 130
    assert f"--resume {tmp_path / 'exp'}" in errors
    assert "Traceback" not in errors
    assert "Warning" not in errors

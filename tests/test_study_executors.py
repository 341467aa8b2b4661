"""Runs side by side and in a cluster, where processes die or run out of memory."""

import math
import os
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import compare
from models.yolo import Model
from tests.study_support import unpack_released_study
from tests.support import ROOT
from tests.training_support import assert_same_run, results
from utils.errors import UserError
from utils.files import exclusively
from utils.options.train import RunSettings
from utils.study.capacity import count_jobs
from utils.study.networks import Network

pytestmark = pytest.mark.usefixtures("quick_studies")

# A loss that fails once for each file beside it, in a run that has saved an epoch.
PLUGIN = """
import os
from pathlib import Path

import torch

from utils.metrics import register_loss

HERE = Path(__file__).parent


def takes(fault):
    try:
        (HERE / fault).unlink()
    except FileNotFoundError:
        return False
    return True


def fragile(pair):
    if any(not run.parent.with_suffix(".json").exists() for run in HERE.glob("disturbed/fragile/seed?/results.csv")):
        if takes("kill"):
            os.kill(os.getpid(), 9)
        if takes("fill"):
            raise torch.OutOfMemoryError
    return [pair.distance_ratio]


register_loss("fragile", fragile)
"""


@pytest.fixture(scope="module")
def options(tmp_path_factory, quick_studies):
    folder = tmp_path_factory.mktemp("executors")
    (folder / "fragile.py").write_text(PLUGIN)
    return unpack_released_study(folder) | {"losses": ["fragile", "ciou"], "seeds": 2, "plugin": folder / "fragile.py"}


@pytest.fixture(scope="module")
def undisturbed(options):
    return compare.run(**options, name="undisturbed").folder


def assert_survives(faults, options, undisturbed, **placement):
    folder = options["project"]
    for fault in faults:
        (folder / fault).touch()
    disturbed = compare.run(**options, name="disturbed", **placement).folder.rename(folder / "-".join(placement))
    assert not any((folder / fault).exists() for fault in faults)
    assert (disturbed / "runs.csv").read_text() == (undisturbed / "runs.csv").read_text()
    for seed in "seed0", "seed1":
        assert_same_run(disturbed / "fragile" / seed, undisturbed / "fragile" / seed)


def test_a_device_goes_on_with_fewer_jobs_after_a_death_and_a_full_memory(options, undisturbed, capsys):
    assert_survives(["kill", "fill"], options, undisturbed, jobs=3)
    warnings = capsys.readouterr().err
    assert all(words in warnings for words in ("ended early", "ran out of memory", "with 2 at a", "with 1 at a"))


@pytest.fixture(scope="module")
def scheduler(quick_studies):
    """A client of a scheduler with two workers, each started as the docs say."""
    distributed = pytest.importorskip("distributed")
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        stack.enter_context(cluster)
        flags = "--nthreads", "1", "--no-nanny", "--memory-limit", "0", "--host", "127.0.0.1"
        for _ in range(2):
            command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, *flags]
            worker = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": ""}))
            stack.callback(worker.kill)
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        client.wait_for_workers(2, timeout=300)
        yield client


def test_a_study_whose_time_is_up_leaves_no_run_in_the_cluster(options, scheduler, monkeypatch):
    folder = options["project"] / "timed"
    monkeypatch.setattr("utils.study.schedule.monotonic", lambda: math.inf if any(folder.rglob("results.csv")) else 0)
    with pytest.raises(UserError, match="The time was up"):
        compare.run(**options | {"epochs": 10_000}, name="timed", minutes=60, cluster=scheduler.scheduler.address)
    for last in folder.rglob("last.pt"):
        with exclusively(last.parents[1]):  # refuses a folder in which a run is under way
            assert len(results(last.parents[1])) < 10_000


def test_a_cluster_that_loses_a_worker_ends_on_the_same_scores(options, undisturbed, scheduler):
    assert_survives(["kill"], options, undisturbed, cluster=scheduler.scheduler.address)
    assert len(scheduler.nthreads()) == 1


def test_a_mistyped_address_is_refused(options):
    pytest.importorskip("distributed")
    with pytest.raises(UserError, match="--cluster takes an address"):
        compare.run(**options, name="mistyped", cluster="tpc://127.0.0.1:1")


@pytest.mark.parametrize(
    ("devices", "cores", "gigabytes", "given", "runs", "expected"),
    [
        (["cpu"], 4, 64, None, 25, [4]),
        (["cpu"], 4, 64, None, 3, [3]),
        (["cpu"], 64, 640, None, 25, [16]),
        (["cpu"], 8, 0.5, None, 25, [1]),
        (["cpu", "cpu"], 1, 64, None, 25, [2]),
        (["cuda:0"], 16, 80, None, 25, [8]),
        (["cuda:0"], 1, 80, None, 25, [1]),
        (["cuda:0", "cuda:1"], 12, 80, None, 25, [3, 3]),
        (["cuda:0", "cuda:1"], 12, 80, 5, 7, [4, 3]),
    ],
)
def test_jobs_follow_the_cores(machine, devices, cores, gigabytes, given, runs, expected):
    assert list(machine(devices, cores, gigabytes, given, runs).values()) == expected


def test_jobs_leave_each_run_its_memory(machine):
    # A batch of 16 at 640 px takes yolov5n about 2 GB in float16.
    jobs = [machine(["cuda:0"], 64, gigabytes, None, 25).total() for gigabytes in (4, 12, 24)]
    assert 1 == jobs[0] < jobs[1] < jobs[2] <= 24 // (2 + 1)


@pytest.fixture(scope="module")
def network():
    return Network(Model("yolov5n.yaml"), 640, 1, None)


@pytest.fixture
def machine(monkeypatch, network):
    def jobs(devices, cores, gigabytes, given, runs):
        free = int(gigabytes * 1e9)
        monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
        memory = SimpleNamespace(available=free if "cpu" in devices else 10**12)
        monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
        arm = SimpleNamespace(options=RunSettings(precision="fp16"))
        return count_jobs(list(map(torch.device, devices)), given, [arm], [network], runs)

    return jobs

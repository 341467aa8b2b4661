import os
import signal

import pytest
from hypothesis import settings

from tests.support import SHARED

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers have taken the cores; torch is not imported yet

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would hand SIG_IGN down to our commands

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLOV5_IOU_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("YOLOv5_DATASETS_DIR", raising=False)
        yield


@pytest.fixture(scope="session")
def shared():
    """Maps a name such as `weights/yolov5n.pt` to that outside file. Without it a test skips, or in CI fails."""

    def find(name):
        path = SHARED / name
        if not path.exists():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs outside data: {path}")
        return path

    return find


@pytest.fixture(scope="session")
def yolov5n(shared):
    return shared("weights/yolov5n.pt")


@pytest.fixture(scope="session")
def coco128(shared, tmp_path_factory):
    """A description of coco128: the bundled one, pointed at the outside copy."""
    from utils.yaml_file import ROOT, read_yaml, write_yaml

    path = tmp_path_factory.mktemp("coco128") / "coco128.yaml"
    write_yaml(path, read_yaml(ROOT / "data/coco128.yaml") | {"path": str(shared("datasets/coco128"))})
    return path


@pytest.fixture(scope="module")
def quick_studies():
    """No figures and one timing. One thread too: results on a CPU depend on the threads, which jobs divide."""
    import torch

    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        for name in "png_bytes", "pdf_bytes":
            patch.setattr(f"utils.reports.study_page.{name}", lambda figure: b"")
        patch.setattr("utils.study.latency.WARM_UP_CALLS", 0)
        patch.setattr("utils.study.latency.ROUNDS", 1)
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield
    torch.set_num_threads(threads)

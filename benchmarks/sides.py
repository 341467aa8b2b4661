"""The programs that are compared, and how each is started."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from benchmarks.process import Job
from benchmarks.workspace import Workspace
from utils.yaml_file import ROOT

# Users' Pythons keep compiled modules.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
OURS = ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class Side:
    title: str
    launcher: Callable[[str], list[str]]  # from train, val, detect, compare or benchmarks.probes to a command
    environment: dict[str, str]
    workspace: Workspace
    is_peer: bool = False

    def command(self, program: str, *arguments: object) -> list[str]:
        return [*self.launcher(program), *map(str, arguments)]

    def job(self, program: str, *arguments: object, status: int = 0) -> Job:
        return Job([self.command(program, *arguments, "--device", self.workspace.device)], self.environment, status)

    def probe(self, *arguments: object) -> Job:
        return Job([self.command("benchmarks.probes", *arguments)], self.environment, times_itself=True)


def ours(workspace: Workspace) -> Side:
    return Side("ours", lambda program: [sys.executable, "-m", program], OURS, workspace)


def plain(workspace: Workspace) -> Side:
    title = "this trainer in plain eager PyTorch, with the fast paths of benchmarks/plain.py turned off"
    return Side(title, lambda program: [sys.executable, "-m", "benchmarks.plain", program], OURS, workspace)


def peer(python: Path, workspace: Workspace) -> Side:
    """It probes the internet when it starts, and would download a font."""
    settings = workspace.folder / "peer settings"
    settings.mkdir()
    matplotlib = find_spec("matplotlib")
    assert matplotlib is not None
    shutil.copy(Path(str(matplotlib.origin)).with_name("mpl-data") / "fonts/ttf/DejaVuSans.ttf", settings / "Arial.ttf")
    environment = ENVIRONMENT | {
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1",
        "YOLOv5_AUTOINSTALL": "False",
        "YOLO_OFFLINE": "true",
        "YOLOV5_CONFIG_DIR": str(settings),
        "YOLO_CONFIG_DIR": str(settings),
    }

    def launcher(program: str) -> list[str]:
        probes = [str(ROOT / "benchmarks/probes.py"), "--peer"]
        words = probes if program == "benchmarks.probes" else ["-m", f"yolov5.{program}"]
        return [*WITHOUT_NETWORK, str(python.absolute()), *words]

    return Side("upstream YOLOv5", launcher, environment, workspace, is_peer=True)

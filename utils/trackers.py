"""TensorBoard, MLflow and Weights & Biases, behind one interface. Each gets numbers and settings, and no files."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from time import time
from typing import Any, Literal, NamedTuple, Protocol

from utils.errors import UserError
from utils.files import cache_folder

PROJECT = "yolov5-iou"  # unless the tracker's own environment variable names another
WAIT_SECONDS = 30  # for a server. The libraries' own limits are minutes, or none

Row = Mapping[str, float]
Ending = Literal["finished", "stopped", "failed"]


class TrackedRun(NamedTuple):
    folder: Path
    settings: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Such as train/exp2, or eiou/seed0 in a study."""
        folder = self.folder.absolute()
        return f"{folder.parent.name}/{folder.name}"


class TrackerClient(Protocol):
    """Is made from the run, the id that it had before or None, and the count of epochs that were logged under it."""

    id: str | None

    def log(self, values: Row, step: int) -> None: ...

    def close(self, ending: Ending) -> None: ...


class _TensorBoard:
    id: str | None = None  # its run is the folder

    def __init__(self, run: TrackedRun, earlier_id: str | None, logged: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder), purge_step=logged)

    def log(self, values: Row, step: int) -> None:
        for name, value in {"epoch": step, **values}.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        self._writer.close()


class _Mlflow:
    """Through a client of its own, so that an active run of the user's program is left alone."""

    id: str | None

    def __init__(self, run: TrackedRun, earlier_id: str | None, logged: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(WAIT_SECONDS))
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # a later epoch tries again
        from filelock import FileLock
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        logging.getLogger("mlflow.store").setLevel(logging.WARNING)
        # A study's runs start at the same moment, and two that create one store would damage it.
        with FileLock(cache_folder() / ".mlflow.lock"):
            self._client = MlflowClient()
            entry = self._find(earlier_id) or self._client.create_run(self._experiment(), run_name=run.name)
        self.id = self._id = entry.info.run_id
        settings, known = {name: str(value) for name, value in run.settings.items()}, entry.data.params
        new = [Param(name, value) for name, value in settings.items() if name not in known]
        # MLflow never changes a parameter, so what --resume has changed becomes a tag.
        tags = [RunTag(f"resumed.{name}", value) for name, value in settings.items() if known.get(name, value) != value]
        self._client.log_batch(self._id, params=new, tags=tags)
        self._client.update_run(self._id, status="RUNNING")

    def _find(self, run_id: str | None) -> Any:
        """None where the run was deleted, or lies in another store."""
        from mlflow import MlflowException

        try:
            entry = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return entry if entry and entry.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return number
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def log(self, values: Row, step: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time())
        # On Windows it allows no colon in a name.
        metrics = [Metric(name.replace(":", "-"), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, "KILLED" if ending == "stopped" else ending.upper())


class _Wandb:
    id: str | None

    def __init__(self, run: TrackedRun, earlier_id: str | None, logged: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # At a terminal, init() would ask for a key, and training would wait for the answer without end.
        is_online = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
        if is_online and not (wandb.run or wandb.login(prompt=False, verify=False)):
            raise UserError("You are not logged in. Run: wandb login")
        settings = wandb.Settings(
            # Left to itself it also sends the console, the command line, the git remote, and a list of packages.
            console="off",
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            quiet=True,
            init_timeout=WAIT_SECONDS,
            finish_timeout=WAIT_SECONDS,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", run.name),
            id=earlier_id,
            resume="allow" if earlier_id else None,
            config=dict(run.settings),
            allow_val_change=True,
            reinit="create_new",  # beside an active run of the user's program
            settings=settings,
        )
        self.id = self._run.id

    def log(self, values: Row, step: int) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending != "finished"))


# By the name of the option, which is also that of the extra and of its module.
TRACKERS: dict[str, Callable[[TrackedRun, str | None, int], TrackerClient]] = {
    "tensorboard": _TensorBoard,
    "mlflow": _Mlflow,
    "wandb": _Wandb,
}

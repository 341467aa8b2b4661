"""From the name of some weights to a model."""

from pathlib import Path

from models.yolo import Model
from utils.checkpoints.format import FORMAT, Checkpoint, from_saved
from utils.checkpoints.unpickling import read_saved
from utils.checkpoints.yolov5 import from_yolov5
from utils.downloads import download
from utils.errors import UserError, did_you_mean
from utils.files import cache_folder, user_path

STOCK_URL = "https://github.com/ultralytics/yolov5/releases/download/v6.1"
STOCK_WEIGHTS = [f"yolov5{size}{levels}.pt" for levels in ("", "6") for size in "nsmlx"]


def find_weights(name: str | Path) -> Path:
    """The file `name`; or, for a bare stock name, its copy in the cache, which is downloaded on first use."""
    path = user_path(name)
    if path.is_file():
        return path
    if str(name) in STOCK_WEIGHTS:
        cached = cache_folder() / "weights" / name
        if not cached.is_file():
            download(f"{STOCK_URL}/{name}", cached)
        return cached
    if path.is_dir():
        raise UserError(f"'{name}' is a folder. Name a file of weights, such as {path / 'weights' / 'best.pt'}")
    raise UserError(f"{name} does not exist.{did_you_mean(path.name, STOCK_WEIGHTS)}")


def load_checkpoint(name: str | Path) -> Checkpoint:
    """Read a checkpoint of ours or of YOLOv5's. Nothing in it is run."""
    path = find_weights(name)
    saved = read_saved(path)
    if not isinstance(saved, dict):
        saved = {"model": saved}
    is_ours = isinstance(saved.get("format"), str) and saved["format"] == FORMAT
    return (from_saved if is_ours else from_yolov5)(saved, str(path))


def build_model(checkpoint: Checkpoint) -> Model:
    """The checkpoint's model in float32 and evaluation mode, with tensors of its own."""
    model = Model(checkpoint.architecture, weights=checkpoint.weights, source=checkpoint.source)
    model.names = list(checkpoint.names)
    return model.eval()

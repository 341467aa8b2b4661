"""Opening a `.pt` file without running it.

YOLOv5 pickles whole modules, and NumPy values and paths beside them. Each such class is read as an inert record of
its name and state. A file that names anything else is refused.
"""

import re
import threading
import zipfile
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from utils.downloads import check_expansion
from utils.errors import UserError

MAX_PICKLE_BYTES = 16 << 20  # the structure without the tensors' data; yolov5n.pt has 0.1 MB

_HARMLESS = re.compile(
    r"(models|utils|torch\.nn\.modules)\.[\w.]+"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path"
    r"|argparse\.Namespace"
)
_allow_list = threading.Lock()  # torch has one list of allowed classes for the whole process


class Inert:
    """Stands where the pickle would have made an object of the class `origin`."""

    origin: ClassVar[str]
    state: dict[str, Any] = {}

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state if isinstance(state, dict) else {}


@cache
def _inert_class(origin: str) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin})


def read_saved(path: Path) -> Any:
    """What `torch.save` wrote to `path`, with tensors on the CPU."""
    with path.open("rb") as file, _allow_list:
        try:
            _check_sizes(path)
            classes = get_unsafe_globals_in_checkpoint(file)
            if refused := sorted(name for name in classes if not _HARMLESS.fullmatch(name)):
                raise UserError(
                    f"{path} is refused: it would call {refused[0]!r:.100}, which is no part of a YOLOv5 model"
                )
            file.seek(0)
            with safe_globals([(_inert_class(name), name) for name in classes]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except UserError:
            raise
        except Exception:  # damage surfaces as nearly any type, from zipfile, pickle or torch
            raise UserError(f"{path} is cut short, damaged or no checkpoint. Copy or download it again") from None


def _check_sizes(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
    check_expansion(path, sum(record.file_size for record in records), path.stat().st_size)
    if any(record.file_size > MAX_PICKLE_BYTES for record in records if record.filename.endswith(".pkl")):
        raise UserError(f"{path} has more than {MAX_PICKLE_BYTES:,} bytes besides its tensors, which is the limit")

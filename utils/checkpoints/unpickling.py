"""Opening a `.pt` file without running it.

YOLOv5 pickles whole modules, with NumPy values and paths beside them. torch's `weights_only` reader gets an inert
stand-in for every class and function that the file names, which only records the name and the state.
"""

import io
import pickletools
import threading
import warnings
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from utils.downloads import check_expansion
from utils.errors import UserError

MAX_PICKLE_BYTES = 16 << 20  # the structure without the tensors' data; yolov5n.pt has 0.1 MB
MAX_NAMES = 1_000  # of classes and functions; yolov5n.pt has 20

_LEGACY_START = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."  # the pickled magic number of torch before 1.6
_LFS_START = b"version https://git-lfs"
_SYSTEM_MODULES = ("os.", "posix.", "nt.", "sys.")  # torch refuses these even as stand-ins
_allow_list = threading.Lock()  # torch has one list of allowed classes for the whole process


class Inert:
    """A placeholder for an object of the class `origin`."""

    origin: ClassVar[str] = ""
    state: dict[str, Any] = {}

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state if isinstance(state, dict) else {}


@cache
def _inert_class(origin: str) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin})


# Where the pickle goes on to call or fill the result, a record is not enough.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "dill._dill._load_type": lambda name: Inert,
    "collections.defaultdict": lambda *_: {},
    "legacy.module_class": lambda tag, kind, *source: kind,
}


def read_saved(path: Path) -> Any:
    """What `torch.save` wrote to `path`, with tensors on the CPU."""
    with path.open("rb") as file, _allow_list, warnings.catch_warnings(action="ignore"):
        start = file.read(len(_LFS_START))
        file.seek(0)
        if start == _LFS_START:
            raise UserError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' in its repository")
        _check_protocol(path, start[:2])
        try:
            content, names = (_open_legacy if start.startswith(_LEGACY_START) else _open_zip)(file, path)
            if refused := sorted(name for name in names if name.startswith(_SYSTEM_MODULES)):
                raise UserError(f"{path} is refused: it would call {refused[0]!r:.100}, which no model does")
            if len(names) > MAX_NAMES:
                raise UserError(f"{path} names more than {MAX_NAMES:,} classes, which is the limit")
            stand_ins = {name: _inert_class(name) for name in names} | _STAND_INS
            with safe_globals([Inert, *((stand_in, name) for name, stand_in in stand_ins.items())]):
                return torch.load(content, map_location="cpu", weights_only=True)
        except UserError:
            raise
        except Exception:  # damage surfaces as nearly any type, from zipfile, pickle or torch
            raise UserError(f"{path} is cut short, damaged or not a checkpoint. Get a new copy of it") from None


def _open_zip(file: IO[bytes], path: Path) -> tuple[IO[bytes], set[str]]:
    """The file, and the classes and functions that it names."""
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
        if main := next((record for record in records if record.filename.endswith("/data.pkl")), None):
            with archive.open(main) as pickled:
                _check_protocol(path, pickled.read(2))
    check_expansion(path, sum(record.file_size for record in records), path.stat().st_size)
    for record in records:
        if record.filename.endswith("/constants.pkl"):
            raise UserError(
                f"{path} is a TorchScript export, not a checkpoint. To validate or detect with it, let its name end "
                "in .torchscript. To train or export, use the checkpoint that it was made from"
            )
        if record.filename.endswith(".pkl"):
            _check_pickle_size(path, record.file_size)
    names = get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    return file, set(names)


def _open_legacy(file: IO[bytes], path: Path) -> tuple[IO[bytes], set[str]]:
    """As `_open_zip`, for the format before torch 1.6: three short pickles, the main one, and the tensors' data.

    It wraps each module's class in a persistent id with its source code, which `weights_only` does not read. We turn
    that id into a call that returns the class's stand-in.
    """
    content, names = file.read(), set()
    stream, pieces, copied = io.BytesIO(content), [], 0
    for _ in range(4):
        for operation, argument, position in pickletools.genops(stream):
            assert position is not None
            _check_pickle_size(path, position)
            if operation.name == "MARK":
                mark, holds_class = position, False
            elif operation.name == "GLOBAL":
                names.add(str(argument).replace(" ", ".").replace("__builtin__", "builtins"))
                holds_class = not str(argument).endswith("Storage")
            elif operation.name == "BINPERSID" and holds_class:
                pieces += [content[copied:mark], b"clegacy\nmodule_class\n", content[mark:position], b"R"]
                copied, holds_class = position + 1, False
    return io.BytesIO(b"".join([*pieces, content[copied:]])), names


def _check_protocol(path: Path, start: bytes) -> None:
    if start in (b"\x80\x04", b"\x80\x05"):
        raise UserError(
            f"{path} was saved with pickle protocol {start[1]}, which torch cannot read without running it. "
            "Save it again with the program that wrote it, and leave out pickle_protocol"
        )


def _check_pickle_size(path: Path, size: int) -> None:
    if size > MAX_PICKLE_BYTES:
        raise UserError(f"{path} has more than {MAX_PICKLE_BYTES:,} bytes besides its tensors, which is the limit")

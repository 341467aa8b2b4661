"""`--plugin FILE`: a user's Python file that registers blocks, heads, losses or assigners.

Only that flag and the keyword of the same name lead here. No checkpoint, run folder or study names a file to run.
"""

import builtins
import sys
import traceback
import zlib
from collections.abc import Iterable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from utils.errors import UserError
from utils.files import user_path

_ROOT = Path(__file__).parents[1]
_PREFIX = __name__.removesuffix("utils.plugins")  # empty in a clone, and "yolov5_iou." when installed

_loaded: dict[Path, tuple[bytes, ModuleType]] = {}  # each file's source, and what it became


def load_plugins(files: str | Path | Iterable[str | Path]) -> None:
    """Run each file, unless it has run already and is unchanged. What it registers lasts until the process ends."""
    for file in [files] if isinstance(files, str | Path) else files:
        path = user_path(file).resolve()
        if path.suffix != ".py" or not path.is_file():
            raise UserError(
                f"--plugin {file}: " + ("this is not a .py file" if path.exists() else "there is no such file")
            )
        try:
            _load(path)
        except Exception as error:
            raise UserError(describe_fault(error) or f"{path} cannot be loaded:\n{_last_lines(error)}") from error


def describe_fault(error: BaseException) -> str | None:
    """The error, with the lines of plugins that led to it. None where no plugin did."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in _loaded]
    return f"A plugin failed:\n{''.join(traceback.format_list(frames))}{_last_lines(error)}" if frames else None


def _last_lines(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError) else "".join(traceback.format_exception_only(error)).rstrip()


def _load(path: Path) -> ModuleType:
    source = path.read_bytes()
    if path in _loaded and _loaded[path][0] == source:
        return _loaded[path][1]
    name = f"plugin_{zlib.crc32(_PREFIX.encode() + bytes(path)):08x}"  # the same in every process
    module = module_from_spec(spec_from_file_location(name, path))  # type: ignore[arg-type]
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_import, path)}
    sys.modules[name] = module
    _loaded[path] = source, module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        _loaded[path] = b"\0", module  # no valid source, so the next call runs the file again
        raise
    return module


def _import(
    plugin: Path, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    """A plugin's `import`: this project's modules by their names in a clone, then files beside it, then the usual.

    Only the plugin sees this, so an installed copy leaves `models` and `utils` to the user's program.
    """
    if not level:
        top = name.partition(".")[0]
        wanted = [f"{name}.{item}" for item in fromlist or ()] if name == top else [name]
        if top in ("models", "utils") and wanted and all(map(_is_ours, wanted)):
            module = builtins.__import__(_PREFIX + name, fromlist=fromlist)
            return module if fromlist else import_module(_PREFIX + top)
        beside = plugin.with_name(f"{name}.py")
        if beside != plugin and beside.is_file() and getattr(sys.modules.get(name), "__file__", "") != str(beside):
            return _load(beside)
    return builtins.__import__(name, globals, locals, fromlist, level)


def _is_ours(name: str) -> bool:
    path = _ROOT.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").is_file()

"""Moves the clone's imports under one package: once for a wheel, at each import for an editable install or the hub."""

import re
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType

PACKAGE = __package__ or "yolov5_iou"  # the build hook runs this file on its own


def prefix_imports(source: bytes) -> bytes:
    return re.sub(rb"(?m)^([ \t]*from )(?=(?:models|utils)[. ])", rb"\g<1>%s." % PACKAGE.encode(), source)


class _PrefixingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Without cached bytecode, which belongs to the clone's own spelling of the imports."""
        return compile(prefix_imports(self.get_data(self.path)), self.path, "exec")


class _CloneFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{PACKAGE}.") else None
        if spec and spec.origin:
            spec.loader = _PrefixingLoader(name, spec.origin)
        return spec


def serve(clone: str, package_path: list[str]) -> None:
    """Let the package with this `__path__` import its modules from `clone`."""
    package_path.append(clone)
    sys.meta_path.insert(0, _CloneFinder())

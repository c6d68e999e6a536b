"""Serve removed names and modules. Both are asked last, so whatever really exists wins."""

import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from transformers.utils.import_utils import _LazyModule

from kvcompat.dating.callers import importer
from kvcompat.dating.probes import is_probe, is_star_import
from kvcompat.dating.register import date_of_frame, register
from kvcompat.history.names import removed_from, sections
from kvcompat.host.version import RELEASE
from kvcompat.legacy.imports import lookup
from kvcompat.patching import journal

_VISITED = re.compile(r"transformers\.(models\..*\.modeling_.*|pipelines)")
_visitors: list[Callable[[str], None]] = []


def watch() -> None:
    """It comes first, since the rest of `install` may import modules too."""
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    journal.on_undo(lambda: sys.meta_path.remove(finder))
    journal.on_undo(_visitors.clear)


def for_each_module(visit: Callable[[str], None]) -> None:
    """By name: each of transformers' modules that has been imported, and each new one until `uninstall`."""
    loaded = [name for name in sys.modules if name.partition(".")[0] == "transformers"]
    _visitors.append(visit)
    for name in loaded:
        visit(name)


def install() -> None:
    # On the class, since transformers replaces its root module when some of its parts are first imported.
    journal.wrap(_LazyModule, "__getattr__", _asking_last)
    for_each_module(_equip)
    journal.on_undo(lookup.resolved.clear)


def _asking_last(original: Callable[[Any, str], Any]) -> Any:
    def __getattr__(module: ModuleType, name: str) -> Any:
        register.note_running(sys._getframe(1))
        try:
            return original(module, name)
        except (AttributeError, ImportError):
            if (value := lookup.answer(module.__name__, name, sys._getframe(1))) is lookup.ABSENT:
                raise
            return value

    return __getattr__


def _equip(path: str) -> None:
    module = sys.modules[path]
    if isinstance(module, _LazyModule) or path not in sections():
        return
    names = vars(module)
    own = names.get("__getattr__")
    # `import *` asks `__getattr__` only if the module has no `__all__`.
    exports = names.pop("__all__", None) if sections()[path].exported_everything else None
    if exports is not None:
        journal.on_undo(lambda: names.setdefault("__all__", exports))

    def __getattr__(name: str) -> Any:
        frame = sys._getframe(1)
        register.note_running(frame)
        if name == "__all__" and importer(frame) and is_star_import(frame) and (names.get("__file__") or not own):
            return _old_exports(path, exports, frame)
        if name == "__all__" and exports is not None:
            return exports
        try:
            if own is None:
                raise AttributeError(f"module {path!r} has no attribute {name!r}")
            return own(name)
        except AttributeError:
            if (value := lookup.answer(path, name, frame)) is lookup.ABSENT:
                raise
            return value

    journal.set(module, "__getattr__", __getattr__)


def _old_exports(path: str, exports: Sequence[str] | None, frame: FrameType) -> list[str]:
    """Today's names and the old ones, except that an old one replaces no name which the importer already has."""
    present = [name for name in vars(sys.modules[path]) if name[0] != "_"]
    old = [*present, *(name for name in removed_from(path, RELEASE) if name[0] != "_")]
    taken = () if date_of_frame(frame).is_old else frame.f_locals
    return [*(present if exports is None else exports), *(name for name in old if name not in taken)]


class _Finder:
    """Visits modules as they are imported, and stands in for those that vanished."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in sections() and not _VISITED.fullmatch(name):
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        last, user = name in sections() and sections()[name].vanished_after, importer(sys._getframe(1))
        if last and last < RELEASE and user and (not is_probe(user) or date_of_frame(user).last <= last):
            return ModuleSpec(name, _Vanished(), is_package=True)  # type: ignore[arg-type]
        return None


class _Loader:
    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.real
        self.real.exec_module(module)
        for visit in _visitors:
            visit(module.__spec__.name)


class _Vanished:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _equip(module.__name__)
        parent, _, child = module.__name__.rpartition(".")
        journal.set(sys.modules[parent], child, module)
        journal.on_undo(lambda: sys.modules.__delitem__(module.__name__))

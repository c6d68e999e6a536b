"""Acting on the program's imports, without making any early."""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing typing would slow the start of every child
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Watcher:
    """A finder that finds nothing itself, and acts once a module has been imported."""

    def __init__(self) -> None:
        self._waiting: list[tuple[str, tuple[str, ...], Callable[[], None]]] = []
        self._loading: list[str] = []

    def after(self, name: str, action: Callable[[], None], waits_for: tuple[str, ...] = ()) -> None:
        """Act once `name` is whole, and no module of the packages in `waits_for` is only half imported."""
        self._waiting.append((name, waits_for, action))
        self._act()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not any(_holds_up(name, wanted, others) for wanted, others, _ in self._waiting):
            return None
        spec = _ask_those_after(self, name, path, target)
        if spec and spec.loader:
            spec.loader = _WatchingLoader(spec.loader, self)
        return spec

    def load(self, module: Any, loader: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = loader
        self._loading.append(name)
        try:
            loader.exec_module(module)
        finally:
            self._loading.remove(name)
        self._act()

    def _act(self) -> None:
        for entry in list(self._waiting):
            wanted, others, action = entry
            is_ready = wanted in sys.modules and not any(_holds_up(name, wanted, others) for name in self._loading)
            if is_ready and entry in self._waiting:
                self._loading.append(wanted)  # later actions wait their turn, whatever this one imports
                try:
                    action()
                finally:
                    self._loading.remove(wanted)
                self._waiting.remove(entry)  # not on failure, or a second import would go on without it


def _holds_up(name: str, wanted: str, packages: tuple[str, ...]) -> bool:
    return name == wanted or any(name == package or name.startswith(package + ".") for package in packages)


class _WatchingLoader:
    def __init__(self, loader: Any, watcher: Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        self._watcher.load(module, self._loader)


class OwnPackage:
    """Makes `import kvcompat` give the copy that started the program or, in a bare run, a stand-in for it."""

    def __init__(self, is_inert: bool) -> None:
        inside = os.path.dirname(__file__)
        self._folder = os.path.dirname(os.path.dirname(inside))
        self._file = os.path.join(inside, "inert.py") if is_inert else os.path.join(self._folder, "__init__.py")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "kvcompat":
            return None
        return importlib.util.spec_from_file_location(name, self._file, submodule_search_locations=[self._folder])


class Prerequisite:
    """Imports one package before another is looked for, since that brings a stand-in for it."""

    def __init__(self, name: str, first: str) -> None:
        self._name, self._first = name, first

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._first in sys.modules:
            return None
        importlib.import_module(self._first)
        return importlib.util.find_spec(name)


class Redirect:
    """Imports from the migrated copy of a project, even where PYTHONPATH or an editable install names the original."""

    def __init__(self, original: str, migrated: str) -> None:
        self._original, self._migrated = os.path.join(original, ""), os.path.join(migrated, "")
        inner = (self._migrated, os.path.join(os.path.realpath(sys.prefix), ""))
        self._exempt = tuple(folder for folder in inner if folder.startswith(self._original))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = _ask_those_after(self, name, path, target)
        origin = os.path.realpath(spec.origin) if spec and spec.has_location else ""
        twin = self._migrated + origin[len(self._original) :]
        if origin.startswith(self._original) and not origin.startswith(self._exempt) and os.path.isfile(twin):
            return importlib.util.spec_from_file_location(name, twin)
        return spec


def _ask_those_after(asker: Any, name: str, path: Any, target: Any) -> Any:
    finders = (finder for finder in sys.meta_path[sys.meta_path.index(asker) + 1 :] if hasattr(finder, "find_spec"))
    return next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)

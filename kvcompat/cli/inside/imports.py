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
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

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


class _Loader:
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


def redirect(original: str, migrated: str) -> None:
    """Import from the migrated copy of a project, even where PYTHONPATH or an editable install names the original."""

    def is_in(path: str, folder: str) -> bool:
        return os.path.join(path, "").startswith(os.path.join(folder, ""))

    hooks = list(sys.path_hooks)

    def find_in_twin(entry: str) -> Any:
        path = os.path.realpath(entry)
        is_copied = is_in(path, migrated) and is_in(migrated, original)
        if is_in(path, original) and not is_copied and not is_in(path, os.path.realpath(sys.prefix)):
            return hooks[-1](os.path.normpath(os.path.join(migrated, os.path.relpath(path, original))))
        raise ImportError(entry)  # which passes the entry on to the next hook

    sys.path_hooks.insert(0, find_in_twin)
    sys.path_importer_cache.clear()

"""Fetching remote code: its checkpoint tells the dating which release saved it, and what it must have to start."""

import ast
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import dynamic_module_utils
from transformers.utils import CONFIG_NAME, cached_file

from kvcompat.dating.register import register
from kvcompat.errors import CompatError
from kvcompat.history.releases import OLDEST, Release, parse
from kvcompat.patching import journal


def install() -> None:
    journal.wrap(dynamic_module_utils, "get_cached_module_file", _noting_checkpoint)
    journal.wrap(dynamic_module_utils, "get_imports", _needed_to_start)


def _needed_to_start(original: Any) -> Any:
    """Old releases overlooked most imports inside functions, so old files have some that few machines can meet."""

    def get_imports(filename: Any) -> list[str]:
        tree = ast.parse(Path(filename).read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body = []
        names = (
            alias.name if isinstance(node, ast.Import) else node.module or ""
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        )
        at_start = {name.partition(".")[0] for name in names}
        return [name for name in original(filename) if name in at_start]

    return get_imports


def _noting_checkpoint(original: Any) -> Any:
    def get_cached_module_file(pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        module_file, checkpoint = (
            original(pretrained_model_name_or_path, *args, **kwargs),
            pretrained_model_name_or_path,
        )
        folder = Path(os.path.abspath(dynamic_module_utils.HF_MODULES_CACHE), module_file).parent
        # Files are copied to that folder one at a time, as they are needed. A local checkpoint has them all.
        origin = Path(checkpoint).absolute() if os.path.isdir(checkpoint) else None
        register.note_checkpoint(folder, _saved_by(checkpoint, kwargs), origin)
        return module_file

    return get_cached_module_file


def _saved_by(checkpoint: Any, options: dict[str, Any]) -> Release | None:
    where = {name: options.get(name) for name in ("cache_dir", "revision")}
    with suppress(OSError, ValueError, KeyError, TypeError, CompatError):  # it is only a hint
        config = json.loads(Path(cached_file(checkpoint, CONFIG_NAME, local_files_only=True, **where)).read_bytes())
        return max(parse(config["transformers_version"]), OLDEST)
    return None

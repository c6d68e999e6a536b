"""Which of the user's functions ran in only one of the two runs."""

import ast
import json
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from kvcompat.cli.recording import Recording
from kvcompat.cli.verdict import LoneFunction


def ran_in_one(old: Recording, new: Recording) -> list[LoneFunction]:
    """Patches first. A patch is a function that was given a tensor or a module during a model's call or `generate`."""
    (old_patches, old_all), (new_patches, new_all) = _counts(old), _counts(new)
    patches = sorted(old_patches.keys() ^ new_patches.keys())
    others = sorted((old_all.keys() ^ new_all.keys()) - {*patches})
    return [LoneFunction(name, old_patches[name], new_patches[name], is_patch=True) for name in patches] + [
        LoneFunction(name, old_all[name], new_all[name], is_patch=False) for name in others
    ]


def _counts(recording: Recording) -> tuple[Counter[str], Counter[str]]:
    patches, every = Counter[str](), Counter[str]()
    definitions = cache(_definitions)
    for path in recording.function_files:
        with path.open("rb") as lines:
            for file, line, name, is_patch, count in (it for text in lines for it in json.loads(text)):
                # Not by line or folder, which differ in a migrated copy and in each release's copy of remote code.
                title = f"{definitions(file).get((line, name), name)} in {Path(file).name}"
                every[title] += count
                if is_patch:
                    patches[title] += count
    return patches, every


def _definitions(file: str) -> dict[tuple[int, str], str]:
    """Each function's qualified name, by its first line and name. Python itself knows it only from 3.11."""
    try:
        return dict(_inside(ast.parse(Path(file).read_bytes()), ""))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}


def _inside(node: ast.AST, prefix: str) -> Iterator[tuple[tuple[int, str], str]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            name = getattr(child, "name", "<lambda>")
            yield (min(it.lineno for it in (child, *getattr(child, "decorator_list", ()))), name), prefix + name
            yield from _inside(child, f"{prefix}{name}.")
        else:
            yield from _inside(child, prefix)

"""Lines that may give other results after migration, depending on what the program is given at run time.

They cannot be judged from the source, so they get a note, which neither marks the code nor changes the exit status.
"""

import ast
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from kvcompat import history
from kvcompat.history.releases import Release
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.source import parse

_MODEL_CLASS = re.compile(r"(?:Model(?:For\w+)?|For(?:CausalLM|ConditionalGeneration)\w*)$")
_TOKEN_AXIS = re.compile(r"seq_(?:dim|axis)$")
_TRIGGER = re.compile(rb"(?:Model|ForC)\w*\.from_pretrained|output_attentions *= *True|seq_(?:dim|axis)")


def cautions(code: str, target: Release) -> list[tuple[int, str]]:
    """The first line of each kind, and its note."""
    lines: dict[str, int] = {}
    wanted = [number for number, line in enumerate(code.encode().splitlines(), 1) if _TRIGGER.search(line)]
    for node in _nodes_on(parse(code), wanted) if wanted else ():
        if isinstance(node, ast.Call | ast.Subscript):
            for text in _texts(node, code, target):
                lines[text] = min(node.lineno, lines.get(text, node.lineno))
    return sorted((line, text) for text, line in lines.items())


def _nodes_on(parent: ast.AST, lines: list[int]) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.stmt) or bisect_left(lines, node.lineno) < bisect_right(
            lines, node.end_lineno or 0
        ):
            yield node
            yield from _nodes_on(node, lines)


def _texts(node: ast.Call | ast.Subscript, code: str, target: Release) -> Iterator[str]:
    if match.calls(node, "from_pretrained") and isinstance(node.func, ast.Attribute):
        names_dtype = match.keyword(node, "dtype", "torch_dtype", "quantization_config", "load_in_4bit", "load_in_8bit")
        is_model = _MODEL_CLASS.search(match.last_name(node.func.value))
        if is_model and not names_dtype and target >= history.LOADS_SAVED_DTYPE:
            yield "this loaded float32 before 5.0, and now loads the checkpoint's dtype; name the one that you want"
    asked = match.keyword(node, "output_attentions") if isinstance(node, ast.Call) else None
    if asked and getattr(asked.value, "value", None) is True:
        yield 'weights now come only from stock attention and its subclasses, with attn_implementation="eager"'
    if isinstance(node, ast.Call):
        axis = match.argument(node, 0, "dim") if match.calls(node, "size") else None
    else:
        axis = node.slice if match.last_name(node.value) == "shape" else None
    if _TOKEN_AXIS.search(match.last_name(axis)) and "past_key_value" in code:
        yield f"`{match.last_name(axis)}` must now be 2 for every stock model, Falcon, MPT and BLOOM included"

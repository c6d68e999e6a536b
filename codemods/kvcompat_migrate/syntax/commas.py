"""Add to and remove from comma-separated lists, keeping their layout and comments.

libcst says which comma, line break and comment belongs to which item. It sees only the list being edited, since it
parses several times more slowly than `ast`, and it is imported on first use, since most runs edit no list.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

#: Maps the items to new ones, in place. None removes an item; further entries are appended.
Change = Callable[[list[str]], list[str | None]]

_LAST_LINE = re.compile(r"[^\r\n]*\Z")
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass
class _Item:
    code: str
    gap: str  # the space and comments up to the next item or the closing bracket


def edit_arguments(call: str, change: Change) -> str:
    node = _parse(f"({call})", call).value
    head = _code(node.func, call) + _code(node.whitespace_after_func, call)
    opening = _code(node.whitespace_before_args, call)
    return f"{head}({_rebuild(node.args, 'whitespace_after_arg', opening, change, call)})"


def edit_parameters(brackets: str, change: Change) -> str:
    node = _parse(f"def f{brackets}: pass", brackets)
    p = node.params
    items = [*p.posonly_params, p.posonly_ind, *p.params, p.star_arg, *p.kwonly_params, p.star_kwarg]
    opening = _code(node.whitespace_before_params, brackets)
    present = [item for item in items if hasattr(item, "comma")]
    return f"({_rebuild(present, 'whitespace_after_param', opening, change, brackets)})"


def edit_tuple(code: str, change: Change) -> str:
    """Edits a tuple as `ast` delimits it: with its own brackets, if it has any."""
    node = _parse(f"[{code}]", code).value
    if len(node.elements) > 1:
        return _rebuild(node.elements, "", "", change, code)
    inner = node.elements[0].value
    opening, closing = _code(inner.lpar[0].whitespace_after, code), _code(inner.rpar[0].whitespace_before, code)
    return f"({_rebuild(inner.elements, '', opening, change, code, closing)})"


def edit_imported_names(statement: str, change: Change) -> str:
    node = _parse(statement, statement)
    whole = _code(node, statement)
    if not getattr(node, "lpar", None):
        names = "".join(_code(name, statement) for name in node.names)
        return whole.removesuffix(names) + _rebuild(node.names, "", "", change, statement)
    opening, closing = _code(node.lpar.whitespace_after, statement), _code(node.rpar.whitespace_before, statement)
    return f"{whole.partition('(')[0]}({_rebuild(node.names, '', opening, change, statement, closing)})"


def _newline(text: str) -> str:
    return match.group() if (match := _LINE_END.search(text)) else "\n"


def _parse(code: str, like: str) -> Any:
    import libcst

    statement: Any = libcst.parse_module(code + _newline(like)).body[0]
    return statement.body[0] if isinstance(statement, libcst.SimpleStatementLine) else statement


def _code(node: Any, like: str) -> str:
    import libcst

    return libcst.Module([], default_newline=_newline(like)).code_for_node(node)


def _rebuild(nodes: Sequence[Any], space: str, opening: str, change: Change, like: str, closing: str = "") -> str:
    import libcst

    items = []
    for node in nodes:
        bare, gap = node.with_changes(comma=libcst.MaybeSentinel.DEFAULT), ""
        if isinstance(node.comma, libcst.Comma):
            gap = _code(node.comma.whitespace_after, like)
        if hasattr(node, space):
            gap += _code(getattr(node, space), like)
            bare = bare.with_changes(**{space: libcst.SimpleWhitespace("")})
        items.append(_Item(_code(bare, like), gap))
    trailing_comma = bool(nodes) and isinstance(nodes[-1].comma, libcst.Comma)
    if items:
        items[-1].gap += closing
    return opening + _join(items, change([item.code for item in items]), opening, trailing_comma, _newline(like))


def _join(items: list[_Item], codes: list[str | None], opening: str, trailing_comma: bool, newline: str) -> str:
    closing = items[-1].gap if items else ""
    before_last = items[-2].gap if len(items) > 1 else opening
    one_a_line = bool(_LINE_END.search(before_last)) and (len(items) > 1 or trailing_comma)
    separator = newline + _indent(before_last) if one_a_line else " "
    if items:
        items[-1].gap = closing.rstrip() + newline + _indent(before_last) if "#" in closing else separator

    kept: list[_Item] = []
    for index, code in enumerate(codes):
        gap = items[index].gap if index < len(items) else separator
        if code is not None:
            kept.append(_Item(code, gap))
        elif kept and "#" in gap:
            kept[-1].gap = kept[-1].gap.rstrip() + gap if "#" in kept[-1].gap else gap
        elif kept and not _LINE_END.search(kept[-1].gap) and _LINE_END.search(gap):
            kept[-1].gap = gap
    if not kept:
        return ""
    last = kept.pop()
    if _LINE_END.search(closing) or "#" in last.gap:
        closing = last.gap.rstrip() + newline + _indent(closing if _LINE_END.search(closing) else last.gap)
    return "".join(f"{item.code},{item.gap}" for item in kept) + last.code + "," * trailing_comma + closing


def _indent(gap: str) -> str:
    return match.group() if (match := _LAST_LINE.search(gap)) else ""

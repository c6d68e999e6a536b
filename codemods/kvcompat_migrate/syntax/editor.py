"""The edits that can be asked for, in terms of `ast` nodes."""

import ast
import re
from collections.abc import Callable
from functools import partial
from itertools import count

from kvcompat_migrate.syntax import commas, match
from kvcompat_migrate.syntax.source import Span, first_line
from kvcompat_migrate.syntax.splice import Edit
from kvcompat_migrate.syntax.tree import Tree

Part = str | ast.AST

_OPENING = re.compile(rb"[^(]*")
_CLOSING = re.compile(rb"(?:[\s,/()]|#[^\r\n]*[\r\n])*?\)(?=\s*(?:->|:))")
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant, ast.List, ast.ListComp)


def atom(node: ast.AST) -> tuple[Part, ...]:
    """The node, in brackets if it needs them to take an attribute or stand beside an operator."""
    return (node,) if isinstance(node, _ATOMS) else ("(", node, ")")


class Editor:
    def __init__(self, tree: Tree) -> None:
        self.tree, self.source = tree, tree.source
        self.edits: list[Edit] = []

    def add(self, node: ast.AST, edit: Edit) -> None:
        self.edits.append(edit)

    def replace(self, node: ast.AST, *parts: Part) -> None:
        """A node among the parts stands for its text, with whatever edits other rules make in it."""
        spans = tuple(part if isinstance(part, str) else self.source.span(part) for part in parts)
        self.add(node, Edit(self.source.span(node), spans))

    def wrap(self, node: ast.expr, function: str) -> None:
        brackets = 2 if isinstance(node, ast.Tuple) and self.is_bare(node) else 1
        self.replace(node, function, "(" * brackets, node, ")" * brackets)

    def is_bare(self, node: ast.Tuple) -> bool:
        """Whether a tuple lacks brackets of its own, and so would be read as several arguments."""
        code = self.source.code(node)
        call = ast.parse(f"f({code})", mode="eval").body
        return not isinstance(call, ast.Call) or len(call.args) > 1 or not code.endswith(")")

    def rename(self, node: ast.arg | ast.keyword, name: str) -> None:
        start = self.source.span(node).start
        self.add(node, Edit(Span(start, start + len((node.arg or "").encode())), (name,)))

    def insert_before(self, statement: ast.stmt, *lines: str, above_comments: bool = False) -> None:
        if not self.source.starts_line(statement):
            start = self.source.span(statement).start
            self.add(statement, Edit(Span(start, start), tuple(f"{line.partition('  #')[0]}; " for line in lines)))
            return
        number = first_line(statement)
        self.insert_above(statement, self.source.above_comments(number) if above_comments else number, *lines)

    def insert_above(self, statement: ast.stmt, number: int, *lines: str) -> None:
        """Whole lines above this one, indented like the statement."""
        start = self.source.line_span(number, number).start
        indent, newline = self.source.indent(statement.lineno), self.source.newline(statement.lineno)
        self.add(statement, Edit(Span(start, start), tuple(f"{indent}{line}{newline}" for line in lines)))

    def insert_after(self, statement: ast.stmt, *lines: str) -> None:
        number = statement.end_lineno or statement.lineno
        if not self.source.owns_lines(statement):
            end = self.source.span(statement).end
            self.add(statement, Edit(Span(end, end), tuple(f"; {line}" for line in lines)))
            return
        end = self.source.line_span(number, number).start + len(self.source.lines[number - 1].rstrip(b"\r\n"))
        indent, newline = self.source.indent(statement.lineno), self.source.newline(number)
        self.add(statement, Edit(Span(end, end), tuple(f"{newline}{indent}{line}" for line in lines)))

    def insert_first(self, function: match.Function, *lines: str) -> None:
        """Add lines at the top of a function, below its docstring."""
        start = 1 if ast.get_docstring(function) is not None and len(function.body) > 1 else 0
        self.insert_before(function.body[start], *lines, above_comments=True)

    def delete(self, *statements: ast.stmt) -> None:
        """Comments beside a statement stay. Pass all that leave one block together, in case that empties it."""
        gone = {number for item in statements for number in range(item.lineno, (item.end_lineno or 0) + 1)}
        for statement in statements:
            block = self.tree.block(statement)
            emptied = statement is block[0] and block is not self.tree.root.body and set(block) <= set(statements)
            if emptied or not self.source.owns_lines(statement):
                self.replace(statement, "pass")
            else:
                self._delete_lines(statement, gone)

    def _delete_lines(self, statement: ast.stmt, gone: set[int]) -> None:
        source, first, last = self.source, statement.lineno, statement.end_lineno or statement.lineno
        comment = source.rest_of_line(statement)
        if comment and not isinstance(statement, ast.Import | ast.ImportFrom):
            kept = source.indent(first) + comment + source.newline(last)
            self.add(statement, Edit(source.line_span(first, last), (kept,)))
            return
        following = next(number for number in count(last + 1) if number not in gone)
        between_blanks = source.line(first - 1).isspace() and source.line(following).isspace()
        self.add(statement, Edit(source.line_span(first - between_blanks, last)))

    def keep_only(self, test: ast.If, last: ast.stmt) -> None:
        """Put the last statement of an `if`, or its last `elif`, in the place of the whole."""
        is_elif = self.source.code(last).startswith("elif")
        self.add(test, Edit(Span(self.source.span(test).start, self.source.span(last).start + len("el") * is_elif)))

    def change_arguments(self, call: ast.Call, *, drop: tuple[ast.AST, ...] = (), append: tuple[str, ...] = ()) -> None:
        items = sorted([*call.args, *call.keywords], key=match.position)
        dropped = [item in drop or (isinstance(item, ast.keyword) and item.value in drop) for item in items]

        def change(codes: list[str]) -> list[str | None]:
            # Another rule may have appended to the list already.
            return [*(None if dropped[i : i + 1] == [True] else code for i, code in enumerate(codes)), *append]

        self._reshape(call, self.source.span(call), commas.edit_arguments, change)

    def change_parameters(
        self, function: match.Function, *, drop: tuple[str, ...] = (), append: tuple[str, ...] = ()
    ) -> None:
        """`append` goes last, but before `**kwargs`."""

        def change(codes: list[str]) -> list[str | None]:
            kept: list[str | None] = [None if re.split(r"\W", code)[0] in drop else code for code in codes]
            end = len(codes) - any(code.startswith("**") for code in codes)
            kept[end:end] = [code for code in append if code not in codes]
            return kept

        self._reshape(function, self._parameter_span(function), commas.edit_parameters, change)

    def default_to_none(self, function: match.Function, name: str, but: str = "") -> None:
        """Give a parameter a default, and with it those that follow."""
        ordered, defaults = match.parameters(function), match.defaults(function)
        for item in ordered[[item.arg for item in ordered].index(name) :]:
            if item.arg not in defaults and item.arg != but:
                self.replace(item, item, " = None" if item.annotation else "=None")

    def keep_elements(self, node: ast.Tuple, length: int) -> None:
        def change(codes: list[str]) -> list[str | None]:
            return [code if index < length else None for index, code in enumerate(codes)]

        self._reshape(node, self.source.span(node), commas.edit_tuple, change)

    def change_import(self, statement: ast.Import | ast.ImportFrom, drop: list[ast.alias], append: list[str]) -> None:
        def change(codes: list[str]) -> list[str | None]:
            pairs = zip(statement.names, codes, strict=True)
            return [*(None if alias in drop else code for alias, code in pairs), *append]

        self._reshape(statement, self.source.span(statement), commas.edit_imported_names, change)

    def _reshape(self, node: ast.AST, span: Span, how: Callable[..., str], change: commas.Change) -> None:
        self.add(node, Edit(span, (span,), partial(how, change=change)))

    def _parameter_span(self, function: match.Function) -> Span:
        opening = _OPENING.match(self.source.data, self.source.span(function).start)
        assert opening
        ends = [self.source.span(node).end for node in ast.iter_child_nodes(function.args)]
        closing = _CLOSING.match(self.source.data, max(ends, default=opening.end()))
        assert closing
        return Span(opening.end(), closing.end())

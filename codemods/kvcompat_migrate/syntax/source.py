"""Source text, addressed by the positions that `ast` reports."""

import ast
import re
import warnings
from itertools import accumulate
from typing import Any, NamedTuple

_INDENT = re.compile(rb"[ \t\f]*")


class Span(NamedTuple):
    start: int
    end: int


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # bad escapes in the user's strings are not ours to report
        return ast.parse(text)


def lines_of(text: str) -> list[str]:
    """With their ends. `str.splitlines` would also break at a form feed, which neither diff nor Jupyter does."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


class Source:
    """Holds UTF-8 bytes, because that is the unit of `col_offset`. Lines count from 1."""

    def __init__(self, text: str) -> None:
        self.data = text.encode()
        self.lines = self.data.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self.lines))]

    def span(self, node: Any) -> Span:
        return Span(
            self._starts[node.lineno - 1] + node.col_offset, self._starts[node.end_lineno - 1] + node.end_col_offset
        )

    def code(self, node: ast.AST) -> str:
        start, end = self.span(node)
        return self.data[start:end].decode()

    def line(self, number: int) -> str:
        return self.lines[number - 1].decode() if 1 <= number <= len(self.lines) else ""

    def line_span(self, first: int, last: int) -> Span:
        return Span(self._starts[first - 1], self._starts[last])

    def indent(self, number: int) -> str:
        match = _INDENT.match(self.lines[number - 1])
        return match.group().decode() if match else ""

    def newline(self, number: int) -> str:
        """How this line ends; the last line of a file may have to borrow from the one before."""
        for line in reversed(self.lines[max(number - 2, 0) : number]):
            if ending := line[len(line.rstrip(b"\r\n")) :]:
                return ending.decode()
        return "\n"

    def starts_line(self, node: Any) -> bool:
        return not self.lines[node.lineno - 1][: node.col_offset].strip()

    def rest_of_line(self, node: Any) -> str:
        return self.lines[node.end_lineno - 1][node.end_col_offset :].decode().strip()

    def owns_lines(self, statement: ast.stmt) -> bool:
        return self.starts_line(statement) and self.rest_of_line(statement)[:1] in ("", "#")

    def above_comments(self, number: int) -> int:
        """The first line of the comments that sit directly on this line, or the line itself."""
        while self.line(number - 1).lstrip().startswith("#") and self.indent(number - 1) == self.indent(number):
            number -= 1
        return number


def first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(decorator.lineno for decorator in getattr(statement, "decorator_list", ()))])

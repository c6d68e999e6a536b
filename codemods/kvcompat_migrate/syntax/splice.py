"""Apply edits to source text. An edit may sit inside another, so rules need not know of each other."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvcompat_migrate.syntax.source import Source, Span


@dataclass(frozen=True)
class Edit:
    """Puts `parts` in place of `span`. A span among the parts stands for that text, with the edits inside it."""

    span: Span
    parts: tuple[str | Span, ...] = ()
    finish: Callable[[str], str] | None = None


def _outermost_first(edit: Edit) -> tuple[int, bool, int]:
    start, end = edit.span
    return start, start != end, -end


def splice(source: Source, edits: Iterable[Edit]) -> str:
    unique = list(dict.fromkeys(edits))
    # Of two edits that wrap the same span, the later goes around the earlier.
    wrapping = [edit for edit in reversed(unique) if edit.span in edit.parts]
    ordered = sorted([*wrapping, *(edit for edit in unique if edit.span not in edit.parts)], key=_outermost_first)
    starts = [edit.span.start for edit in ordered]

    def render(span: Span, first: int) -> str:
        pieces, position = [], span.start
        for index in range(max(first, bisect_left(starts, span.start)), bisect_left(starts, span.end)):
            edit = ordered[index]
            if edit.span.start < position or edit.span.end > span.end:
                continue
            text = "".join(part if isinstance(part, str) else render(part, index + 1) for part in edit.parts)
            pieces += [source.data[position : edit.span.start].decode(), edit.finish(text) if edit.finish else text]
            position = edit.span.end
        return "".join([*pieces, source.data[position : span.end].decode()])

    return render(Span(0, len(source.data) + 1), 0)

"""A notebook as one Python module, since its cells share their imports and variables."""

import json
import re
from typing import Any

from kvcompat_migrate.syntax import check_syntax

CELL_MARK = "# kvcompat-cell"
_CELL = f"{CELL_MARK}\n\n"
_MASK = re.compile(r"(?:pass  )?# kvcompat-magic-(\d+)")
_TIMED = re.compile(r"^([ \t]*)(%(?:time|timeit|prun)(?: +-\w+ *\d*)* +)(?=\S)(?!.*\\$)", re.M)
_TIMER = re.compile(r"kvcompat_magic_(\d+); ")
_MAGIC = re.compile(r"^([ \t]*)((?:[\w, ]+=[ \t]*)?[%!](?:.*\\\r?\n)*[^\r\n]*|\?[^\r\n]*|[\w.]+\?\??)(?=\r?$)", re.M)
_PYTHON_CELL_MAGIC = re.compile(r"\s*%%(?:time|timeit|capture|prun|(?:write)?file +(?:-a +)?\S+\.py)\b")
_AUTOMAGIC = re.compile(r"^([ \t]*)((?:pip|conda|cd|ls|cat|mkdir|rm|cp|mv|env|run|matplotlib) [^=\r\n][^\r\n]*)", re.M)
_SOURCE_KEY = re.compile(r'"source"\s*:\s*')


def lines_of(text: str) -> list[str]:
    """With their ends. `str.splitlines` would also break at a form feed, which neither diff nor Jupyter does."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def holds_magic(code: str) -> bool:
    return bool(_MASK.search(code))


def _parses(code: str) -> bool:
    try:
        check_syntax(code)
    except SyntaxError:
        return False
    return True


class Notebook:
    def __init__(self, data: bytes) -> None:
        self._encoding = json.detect_encoding(data)
        self._text = data.decode(self._encoding)
        self._magics: list[str] = []
        #: The cells that do not parse, and that the rules would have had to see.
        self.unfinished: list[int] = []
        try:
            content = json.loads(self._text)
            language = content.get("metadata", {}).get("kernelspec", {}).get("language", "python")
            self._cells: list[dict[str, Any]] = content["cells"] if language.lower().startswith("python") else []
            self._numbers = [n for n, cell in enumerate(self._cells, 1) if cell["cell_type"] == "code"]
            sources = ["".join(self._cells[number - 1]["source"]) for number in self._numbers]
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"not a notebook of format 4 ({type(error).__name__}: {error})") from error
        self.code = "".join(f"{_CELL}{self._mask(*it)}\n" for it in zip(self._numbers, sources, strict=True))

    def _mask(self, number: int, source: str) -> str:
        """Put placeholders, line for line, where a cell is not Python."""
        if source.lstrip().startswith("%%") and not _PYTHON_CELL_MAGIC.match(source):
            return self._hide(source, "")
        masked = source
        for pattern, mask in ((_TIMED, self._time), (_MAGIC, self._pass), (_AUTOMAGIC, self._pass)):
            if not _parses(masked):
                masked = pattern.sub(mask, masked)
        if _parses(masked):
            return masked
        self.unfinished += [number] * bool(re.search("past_key_value|_cache\\b", source))
        return self._hide(source, "")

    def _pass(self, found: re.Match[str]) -> str:
        return found[1] + self._hide(found[2], "pass  ")

    def _time(self, found: re.Match[str]) -> str:
        """The rest of such a line is Python."""
        self._magics.append(found[2])
        return f"{found[1]}kvcompat_magic_{len(self._magics) - 1}; "

    def _hide(self, text: str, statement: str) -> str:
        first = len(self._magics)
        self._magics += text.split("\n")
        masks = [f"# kvcompat-magic-{index}" for index in range(first, len(self._magics))]
        return statement + "\n".join(masks)

    def sections(self, code: str) -> list[tuple[int | None, str]]:
        for pattern in (_TIMER, _MASK):
            code = pattern.sub(lambda found: self._magics[int(found[1])], code)
        cells = code.split(_CELL)[1:]
        return [(number, cell.removesuffix("\n")) for number, cell in zip(self._numbers, cells, strict=True)]

    def locate(self, code: str, line: int) -> tuple[int | None, int]:
        cells = "\n".join(code.split("\n")[:line]).split(_CELL)[1:] or [""]
        return self._numbers[len(cells) - 1], cells[-1].count("\n") + 1

    def encode(self, code: str) -> bytes:
        """Replace just the changed sources in the JSON text, so that outputs and layout stay as they are."""
        changed, decoder, pieces, position = dict(self.sections(code)), json.JSONDecoder(), [], 0
        keys = _SOURCE_KEY.finditer(self._text)
        for number, cell in enumerate(self._cells, 1):
            if "source" not in cell:
                continue
            values = ((key.end(), *decoder.raw_decode(self._text, key.end())) for key in keys)
            start, old, end = next(found for found in values if found[1] == cell["source"])
            if changed.get(number, "".join(old)) != "".join(old):
                pieces += [self._text[position:start], _dump(changed[number], like=self._text[start:end])]
                position = end
        return "".join([*pieces, self._text[position:]]).encode(self._encoding)


def _dump(source: str, like: str) -> str:
    layout = re.fullmatch(r"\[(\s*).*\"(\s*)\]", like, re.DOTALL)
    if not layout:
        return json.dumps(source, ensure_ascii=like.isascii())
    lines = (json.dumps(line, ensure_ascii=like.isascii()) for line in lines_of(source))
    return f"[{layout[1]}{(',' + (layout[1] or ' ')).join(lines)}{layout[2]}]"

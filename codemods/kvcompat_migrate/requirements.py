"""Make a project's requirement files ask for the target, and for kvcompat where its helpers are imported."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from kvcompat.dating.pins import pin_in
from kvcompat.history.releases import Release, spell

_PATTERNS = ("*requirements*.txt", "*requirements*.in", "requirements/*.txt", "constraints*.txt", "Pipfile")
_NAMES = ("pyproject.toml", "setup.py", "setup.cfg", "environment.yml", "environment.yaml")
_KVCOMPAT = ">=0.4"
_EXTRAS = r"(?P<name>transformers(?:\[[^\]\n]*\])?)"
_VERSIONS = r"(?P<versions>[ \t]*(?:[=<>~!]=*[ \t]*\d[\w.*+]*[ \t]*,?[ \t]*?)*(?<![ \t,])|[ \t]*@[ \t]*git\+[^\s\"']+|)"
_LINE = re.compile(
    rf"^(?P<lead>[ \t]*(?:-[ \t]+)?){_EXTRAS}{_VERSIONS}(?P<rest>[ \t]*(?:[;#][^\r\n]*)?)(?=\r?$)", re.M | re.I
)
_QUOTED = re.compile(rf"(?P<quote>[\"']){_EXTRAS}{_VERSIONS}(?P<rest>[ \t]*(?:;.*?)?)(?P=quote)", re.I)
_KEYED = re.compile(
    r"^transformers[ \t]*=[ \t]*(?:\{[^}\n]*?version[ \t]*=[ \t]*)?[\"'](?P<versions>[^\"']*)[^\r\n]*", re.M
)
_LIST = re.compile(r"(?:install_requires|dependencies)\s*=\s*\[(?:[^\[\]]|\[[^\]]*\])*$")


def files_in(folder: Path) -> Iterator[Path]:
    found = (path for pattern in (*_PATTERNS, *_NAMES) for path in sorted(folder.glob(pattern)))
    return (path for path in dict.fromkeys(found) if path.is_file())


def decode(data: bytes) -> tuple[str, str]:
    encoding = json.detect_encoding(data)  # PowerShell's `pip freeze >` writes UTF-16
    return data.decode(encoding, "surrogateescape"), encoding


def is_locked(text: str) -> bool:
    return bool(re.search(r"^transformers\S*\s*\\?\s*--hash", text, re.M))


def raised(text: str, path: Path, target: Release, adds_kvcompat: bool) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    adds = adds_kvcompat and not re.search(r"(?<!tool\.)\bkvcompat\b(?!-)", text) and "constraints" not in path.name

    def versions(found: re.Match[str]) -> str:
        old = found["versions"]
        pin = pin_in(f"transformers{'==' * old[:1].isdigit()}{old.strip()}", "")
        return old if pin and pin.releases.first >= target else f">={spell(target)}"

    def line(found: re.Match[str]) -> str:
        added = f"{newline}{found['lead']}kvcompat{_KVCOMPAT}" * adds
        return f"{found['lead']}{found['name']}{versions(found)}{found['rest']}{added}"

    def quoted(found: re.Match[str]) -> str:
        if not (found["versions"] or _LIST.search(text, 0, found.start())):  # the word alone may be anything
            return found[0]
        quote, is_item = found["quote"], bool(re.search(r"[\[,](?:\s|#.*)*$", text[: found.start()]))
        added = f", {quote}kvcompat{_KVCOMPAT}{quote}" * (adds and is_item)
        return f"{quote}{found['name']}{versions(found)}{found['rest']}{quote}{added}"

    def keyed(found: re.Match[str]) -> str:
        start, end = (it - found.start() for it in found.span("versions"))
        return f"{found[0][:start]}{versions(found)}{found[0][end:]}" + f'{newline}kvcompat = "{_KVCOMPAT}"' * adds

    if path.suffix in (".py", ".toml", ""):
        return _KEYED.sub(keyed, _QUOTED.sub(quoted, text))
    return _LINE.sub(line, text)

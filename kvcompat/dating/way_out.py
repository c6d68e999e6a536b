"""The way out that every refusal of old code has: running it on its own release."""

import re
import shlex
import sys
from collections.abc import Iterator
from types import FrameType

from kvcompat.dating.callers import home
from kvcompat.dating.dates import Date
from kvcompat.dating.register import register
from kvcompat.history.releases import spell

# No old release has what these serve: kvcompat's own caches, and migrated code.
_NOT_OLD_CODE = ("kvcompat.eviction.", "kvcompat.bridge.run.eviction", "kvcompat.helpers.")
# These refuse only old code, even if nothing has dated it. The others serve current code too.
_OLD_CODE = ("kvcompat.bridge.", "kvcompat.legacy.")


def own_release(raiser: FrameType) -> str | None:
    """The last sentence of an error that this frame raises, if it has one. It dates nothing anew."""
    if not home(raiser).startswith("kvcompat.") or home(raiser).startswith(_NOT_OLD_CODE):
        return None
    old = {date.module: date for date in register.known_dates() if date.is_old}
    date = next((old[name] for name in _modules_around(raiser) if name in old), None)
    if date is None and not home(raiser).startswith(_OLD_CODE):
        return None
    date = date or next(reversed(old.values()), None)
    release = _spelled(date) if date else "VERSION"
    flash = getattr(sys.modules.get("flash_attn"), "__loader__", None)
    options = ["--emulate-flash-attn"] if type(flash).__module__.startswith("kvcompat.") else []
    command = shlex.join(["kvcompat", "run", "--on", release, *options, *_program()])
    return f"If the program works on {f'transformers {release}' if date else 'an older transformers'}: {command}"


def _modules_around(frame: FrameType | None) -> Iterator[str]:
    while frame:
        yield home(frame)
        frame = frame.f_back


def _spelled(date: Date) -> str:
    """With the third number of its pin, if it has one."""
    pinned = re.search(rf"==\s*({re.escape(spell(date.last))}\.\d+)", date.source)
    return pinned[1] if pinned else spell(date.last)


def _program() -> list[str]:
    """Without its arguments, which may hold a secret."""
    main = sys.modules.get("__main__")
    if (spec := getattr(main, "__spec__", None)) and spec.name != "__main__":
        return ["-m", spec.name.removesuffix(".__main__")]
    return [sys.argv[0] if hasattr(main, "__file__") and sys.argv else "SCRIPT"]

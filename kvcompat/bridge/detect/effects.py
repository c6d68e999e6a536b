"""See that each patch takes effect, by watching which code runs in the first call that has it."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from kvcompat.bridge.detect.patches import Patch
from kvcompat.bridge.families import Family
from kvcompat.history.outline.uses import Use

#: For each decoder, the patches that have been seen to.
_settled: WeakKeyDictionary[Any, set[Patch]] = WeakKeyDictionary()


def checked(family: Family, decoder: Any, patches: list[Patch], call: Callable[[], Any]) -> Any:
    """The result of the call, unless it has passed over a patch that the old release would have used."""
    pending = [patch for patch in patches if patch not in _settled.get(decoder, ())]
    if not pending:
        return call()
    # A profiler cannot be put back, and neither can a debugger's tracer. Either of the two hooks sees every call.
    watch = sys.setprofile if sys.getprofile() is None else sys.settrace if sys.gettrace() is None else None
    if watch is None:
        return call()
    ran: set[CodeType] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        ran.add(frame.f_code)

    watch(note)
    try:
        result = call()
    finally:
        watch(None)
    if not any(code.co_name == "compile_wrapper" for code in ran):  # compiled code leaves no trace
        names = {name for code in ran for name in code.co_names}
        for patch in pending:
            if not _was_used(patch, ran, names):
                raise patch.refusal(family)
    _settled.setdefault(decoder, set()).update(pending)
    return result


def _was_used(patch: Patch, ran: set[CodeType], names: set[str]) -> bool:
    """A value leaves no trace, and some names are used only at times. For those, it is enough that code names them."""
    if patch.codes and patch.use is Use.ALWAYS:
        return not patch.codes.isdisjoint(ran)
    return not patch.is_lost or not patch.codes.isdisjoint(ran) or patch.name.lstrip(".") in names

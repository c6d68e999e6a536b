"""`GenerationConfig` as old code reads and subclasses it. Later releases leave its settings unset."""

from typing import Any

from transformers import GenerationConfig

from kvcompat.dating.callers import accessing_frame, caller_date, is_users_frame, users_caller
from kvcompat.dating.functions import Method, accepted
from kvcompat.dating.origin import defines
from kvcompat.dating.probes import is_probe
from kvcompat.history.defaults import ABSENT, changes, default, names_of
from kvcompat.history.releases import parse
from kvcompat.host.compiler import is_compiling
from kvcompat.host.modules import with_globals
from kvcompat.host.version import RELEASE, VERSION
from kvcompat.legacy.attributes import absent, for_class
from kvcompat.legacy.calls import date_asking
from kvcompat.patching import journal

_TOP_K = "generation_config.top_k"


def install() -> None:
    for name in names_of("generation_config"):
        row = f"generation_config.{name}"
        then = {repr(value) for release, value in changes(row).items() if release < RELEASE}
        if default(row, RELEASE) in (None, ABSENT) and then - {repr(default(row, RELEASE))}:
            journal.set(GenerationConfig, name, _Setting(row))
    if default(_TOP_K, RELEASE) is None:
        journal.wrap(GenerationConfig, "__init__", _keeping_no_limit)
    journal.wrap(GenerationConfig, "from_model_config", _for_subclasses)
    journal.for_each_subclass(GenerationConfig, _adapt)


class _Setting:
    def __init__(self, row: str) -> None:
        self.row, self.name = row, row.partition(".")[2]

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        if config is None:
            return for_class(self, owner, self.name)
        value = vars(config).get(self.name, ABSENT)
        if (value is None or value is ABSENT) and not is_compiling() and is_users_frame(frame := accessing_frame()):
            date = date_asking(frame)
            if date.is_old and (then := default(self.row, date.last)) != ABSENT:
                return then.copy() if isinstance(then, dict) else then
            value = None if date.is_old or not is_probe(frame) else value
        if value is ABSENT:
            raise absent(type(config), self.name)
        return value

    def __set__(self, config: Any, value: Any) -> None:
        is_lifted = value is None and self.row == _TOP_K and default(_TOP_K, date_asking(accessing_frame()).last)
        vars(config)[self.name] = 0 if is_lifted else value

    def __delete__(self, config: Any) -> None:
        del vars(config)[self.name]


def _keeping_no_limit(original: Method) -> Method:
    """`top_k=None` lifted the limit, and now asks for the default one."""

    def __init__(self: Any, **kwargs: Any) -> None:
        if kwargs.get("top_k", 0) is None and default(_TOP_K, caller_date().last):
            is_meant = users_caller() or default(_TOP_K, parse(kwargs.get("transformers_version") or VERSION))
            kwargs["top_k"] = 0 if is_meant else None
        original(self, **kwargs)

    return __init__


def _for_subclasses(original: Method) -> Method:
    """It looks up each of a subclass's settings on the base class."""

    def from_model_config(cls: Any, model_config: Any) -> Any:
        build = original if cls is GenerationConfig else with_globals(original, GenerationConfig=cls)
        return build(cls, model_config)

    return from_model_config


def _adapt(cls: Any) -> None:
    def lenient(original: Method) -> Method:
        return lambda self, *args, **kwargs: original(self, *args, **accepted(original, kwargs))

    if "validate" in vars(cls) and defines(cls, "validate"):
        journal.wrap(cls, "validate", lenient)

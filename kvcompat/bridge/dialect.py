"""The convention that an attention module's code speaks."""

import warnings
from enum import IntEnum, auto
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from kvcompat.bridge.families import Family
from kvcompat.bridge.usage import Usage
from kvcompat.errors import CompatError, CompatWarning
from kvcompat.host import rope
from kvcompat.host.version import RELEASE, VERSION, attention_cache_keyword
from kvcompat.legacy.attributes import own
from kvcompat.release import Release, spell

_LATER_PARAMETERS = {"cache_position", "position_embeddings"}


class Kind(IntEnum):
    STOCK = auto()  # transformers' own forward, or a wrapper that only passes calls on to it
    HOST = auto()  # the user's, written for the installed release
    TUPLE = auto()


class Dialect(NamedTuple):
    kind: Kind
    source: str = "stock attention"
    release: Release = RELEASE
    #: The parameters that it names, and whether it takes other keywords too.
    parameters: frozenset[str] = frozenset()
    takes_any_keyword: bool = True
    uses_sdpa: bool = False


STOCK = Dialect(Kind.STOCK)

_known: WeakKeyDictionary[Any, tuple[Any, Dialect]] = WeakKeyDictionary()


def forget() -> None:
    _known.clear()


def tuple_release(family: Family, written_for: Release | None) -> Release | None:
    """`written_for`, if it lies in the family's tuple era."""
    return written_for if written_for and written_for < family.milestones.takes_cache else None


def stock_release(family: Family, written_for: Release | None) -> Release:
    """Whose tuple-era forward stock attention runs, where no old function says."""
    return tuple_release(family, written_for) or family.plain_release


def dialect_of(
    family: Family, module: Any, forward: FunctionType, written_for: Release | None, is_bridged: bool
) -> Dialect:
    question = ref(forward), written_for, is_bridged
    known = _known.get(module)
    if known is None or known[0] != question:
        known = _known[module] = question, _detect(family, Usage(forward, module), written_for, is_bridged)
    return known[1]


def _detect(family: Family, usage: Usage, written_for: Release | None, is_bridged: bool) -> Dialect:
    source = usage.functions[0].__qualname__
    kind = _kind(family, usage, written_for, source)
    if kind is None:
        if is_bridged or (usage.cache_keywords and not _names_host_keyword(family, usage)):
            raise CompatError(
                f"Cannot tell from its code which transformers {source} was written for. Name that release, as in "
                'kvcompat.patch(model, written_for="4.33").'
            )
        kind = Kind.HOST  # nobody asked for this model to be bridged
    if kind is Kind.HOST:
        return Dialect(kind, source)
    usage.refresh()
    release = tuple_release(family, written_for) or family.guess_release(usage)
    uses_sdpa = "scaled_dot_product_attention" in usage.names
    return Dialect(kind, source, release, usage.parameters, usage.takes_any_keyword, uses_sdpa)


def _kind(family: Family, usage: Usage, written_for: Release | None, source: str) -> Kind | None:
    """None if the code does not say."""
    if usage.is_migrated:
        return Kind.HOST
    said_tuple = tuple_release(family, written_for) is not None
    later_signature = bool(usage.parameters & _LATER_PARAMETERS)
    delegates = usage.delegates_to(family.attention_class)

    if not usage.cache_keywords:
        if later_signature and not delegates:
            return Kind.HOST
        if said_tuple and not later_signature:
            return Kind.TUPLE
        expects_three = usage.unpacks_three and family.milestones.two_results <= RELEASE
        if delegates and not expects_three:
            return Kind.STOCK
        return Kind.HOST if written_for and written_for >= RELEASE else None
    if family.past_keyword not in usage.cache_keywords:
        return _cache_era(family, usage, source)

    if usage.uses_cache_methods and usage.reads_pair and not written_for:
        return Kind.HOST if later_signature and _names_host_keyword(family, usage) else None
    if usage.uses_cache_methods and not (usage.reads_pair and said_tuple):
        return _cache_era(family, usage, source)
    if usage.reads_pair:
        return Kind.TUPLE
    if later_signature or len(usage.cache_keywords) > 1 or (written_for and not said_tuple):
        return _cache_era(family, usage, source)
    if said_tuple or "cat" in usage.names or (delegates and usage.parameters & {"use_cache", "output_attentions"}):
        return Kind.TUPLE
    return Kind.STOCK if delegates and _names_host_keyword(family, usage) else None


def _names_host_keyword(family: Family, usage: Usage) -> bool:
    return attention_cache_keyword(family.name) in usage.cache_keywords


def _cache_era(family: Family, usage: Usage, source: str) -> Kind:
    """Attention that takes a Cache is not translated, so it must be in step with the installed release."""
    # Early Cache attention relies on a mask that later layers may leave out.
    is_early = "get_usable_length" in usage.names and not usage.parameters & _LATER_PARAMETERS
    if family.host_speaks_tuples or (
        _names_host_keyword(family, usage) and not (is_early and family.layer_keywords & _LATER_PARAMETERS)
    ):
        return Kind.HOST
    raise CompatError(
        f"{source} takes a Cache object, but not in the way that transformers {VERSION} passes one. kvcompat "
        f"translates attention that takes (key, value) tuples, as {family.prefix} did before "
        f"{spell(family.milestones.takes_cache)}. Rewrite it with kvcompat-migrate, or run it on its own release."
    )


def warn_of_other_base(module: Any, config: Any) -> bool:
    """Some old attention builds its rotary without reading the config. That is kept, since it decides the tokens."""
    base = getattr(own(module, "rotary_emb"), "base", None)
    if not isinstance(base, int | float) or base == rope.rope_theta(config):
        return False
    warnings.warn(
        f"{type(module).__name__} builds its rotary embedding with base {base:g}, but the model was trained with "
        f"{rope.rope_theta(config):g}. It did so on its own release too, so kvcompat keeps that. If it is not meant, "
        "pass base=config.rope_theta where the rotary embedding is built.",
        CompatWarning,
        stacklevel=2,
    )
    return True

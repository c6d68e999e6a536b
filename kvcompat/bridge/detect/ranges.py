"""Which releases a function can have been written for, from what it names and returns."""

from enum import Enum, auto
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from kvcompat import history
from kvcompat.bridge.calls.signatures import PAST
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families import Family
from kvcompat.dating.bytecode import reads_as_tuple
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import strings_in
from kvcompat.dating.origin import users_function
from kvcompat.dating.register import date_of_function
from kvcompat.history.families import Facts, Past, takes
from kvcompat.history.releases import NEVER, OLDEST, Lifetime, Release, before
from kvcompat.host.cache import acts_as_cache, find_keyword
from kvcompat.host.version import RELEASE

_CONVERTERS = {"from_legacy_cache", "to_legacy_cache"}
_CACHE_MEMBERS = {"key_cache", "value_cache", "seen_tokens", "update", "crop", "layers"}
_FUNCTIONS = FunctionType, MethodType, partial
_CACHE_WORDS = {"Cache", "DynamicCache", "get_seq_length", "get_usable_length", "cache_position", *_CONVERTERS}


class Level(Enum):
    ATTENTION = auto()
    LAYER = auto()
    DECODER = auto()


class ReleaseRange(NamedTuple):
    first: Release = OLDEST
    last: Release = NEVER

    def since(self, change: Release) -> "ReleaseRange":
        return ReleaseRange(max(self.first, change), max(self.last, change))

    def until(self, change: Release) -> "ReleaseRange":
        """Without the releases that came with `change`, unless there would be none left."""
        return ReleaseRange(self.first, max(self.first, min(self.last, before(change))))

    def pick(self, date: Date) -> Release:
        """The last release that both allow. If there is none, what the code itself shows counts."""
        return self.last if date.last < self.first else min(date.last, self.last)


_ANY = ReleaseRange()


@cache
def _lifetime(family: Family, keyword: str) -> Lifetime:
    """The releases in which the family's layers or attention took the cache under this name. Else those of Llama's."""

    def is_taken(facts: Facts) -> bool:
        return takes(facts, "attention", keyword) or takes(facts, "layer", keyword)

    return family.past.lifetime(is_taken) or Past("llama").lifetime(is_taken) or Lifetime()


def by_names(family: Family, keywords: set[str], names: set[str], allowed: ReleaseRange = _ANY) -> ReleaseRange:
    """`keywords` are those under which layers and attention get the cache."""
    if "cache" in keywords:
        return ReleaseRange(history.PLAIN_KEYWORD)
    if keyword := find_keyword(keywords):
        first, last = _lifetime(family, keyword)
        allowed = ReleaseRange(max(allowed.first, first), max(allowed.first, first, min(allowed.last, last)))
    if "cache_position" in names:
        allowed = allowed.since(family.milestones.cache_position).until(history.NO_CACHE_POSITION)
    return allowed.until(history.NO_HEAD_MASK) if names & {"head_mask", "layer_head_mask"} else allowed


def range_of(family: Family, usage: Usage, level: Level, delegates: bool) -> ReleaseRange:
    first, parameters = family.milestones, usage.parameters
    if level is Level.DECODER:
        allowed = _decoder(family, usage, delegates)
    else:
        start = ReleaseRange(first.takes_cache) if level is Level.ATTENTION else ReleaseRange()
        allowed = by_names(family, usage.cache_keywords, {*parameters, *usage.read_keywords}, start)
        allowed = (_attention if level is Level.ATTENTION else _layer)(family, usage, delegates, allowed)
    if (usage.takes_any_keyword and delegates) or not usage.cache_keywords or (delegates and level is Level.DECODER):
        return allowed  # what it does not name, it may still pass on
    if "position_embeddings" not in usage.own_names:
        allowed = allowed.until(first.angles)
        if "cache_position" not in usage.own_names and allowed.last < history.PLURAL_KEYWORD:
            allowed = allowed.until(first.cache_position)
    return allowed


def _attention(family: Family, usage: Usage, delegates: bool, allowed: ReleaseRange) -> ReleaseRange:
    change, sizes = family.milestones.no_present, {size - family.extra_results for size in usage.returned_sizes}
    if usage.picks_mask_rows:
        return ReleaseRange(history.SQUARE_MASK, history.SQUARE_MASK)
    if usage.returns_cache or (not family.present_comes_second and (3 in sizes or usage.unpacks_three)):
        return allowed.until(change)
    if 2 in sizes:
        return allowed.since(change)
    is_kept = takes(family.past.at(change), "attention", "use_cache")
    has_old_signature = {"position_ids", "use_cache"} <= usage.parameters and not is_kept
    return allowed.until(change) if has_old_signature else allowed


def _layer(family: Family, usage: Usage, delegates: bool, allowed: ReleaseRange) -> ReleaseRange:
    first, sizes = family.milestones, usage.unpacked_sizes
    if "output_attentions" in usage.parameters or usage.keeps_first or usage.returned_sizes:
        allowed = allowed.until(first.bare_layer)
    if usage.reads_pair or "padding_mask" in usage.parameters:
        return allowed.until(first.takes_cache)
    if delegates or not usage.cache_keywords:
        return allowed
    if (
        not (usage.names | usage.parameters) & {*_CACHE_WORDS, *_CACHE_MEMBERS, "position_embeddings"}
        and 2 not in sizes
    ):
        return allowed.until(first.takes_cache)  # it may have got a Cache as well, but then only passed it on
    if 2 in sizes and 3 not in sizes:
        return allowed.since(first.no_present)
    return allowed.until(first.no_present) if 3 in sizes or family.present_comes_second else allowed


def _decoder(family: Family, usage: Usage, delegates: bool) -> ReleaseRange:
    first, names = family.milestones, usage.own_names
    allowed = by_names(family, set(), usage.read_keywords | usage.parameters)
    if "cache" in usage.cache_keywords:
        return ReleaseRange(history.PLAIN_KEYWORD)
    if usage.cache_keywords:
        allowed = allowed.until(history.PLAIN_KEYWORD)
    if delegates:
        is_early = not usage.takes_any_keyword and "cache_position" not in names and "return_dict" in names
        return allowed.until(first.cache_position) if is_early else allowed
    if "past_key_value" in names:
        allowed = allowed.until(history.PLURAL_KEYWORD)
    if usage.indexes_layer_results or usage.keeps_first:
        allowed = allowed.until(first.bare_layer)
    elif usage.indexes_layer_results is False and first.bare_layer != NEVER:
        allowed = allowed.since(first.bare_layer)
    if names & _CONVERTERS:
        allowed = allowed.until(family.converters_end)
    if names & _CACHE_WORDS or "create_causal_mask" in names:
        return allowed.since(first.takes_cache)
    return allowed.until(first.takes_cache) if usage.cache_keywords else allowed


def of_hooks(family: Family, module: Any, level: Level, patched: Release | None, is_old_model: bool) -> Release | None:
    """The release that the user's hooks on a layer or an attention module expect. None if there are none."""
    releases = []
    for hooks, with_keywords in (
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        (module._forward_hooks, module._forward_hooks_with_kwargs),
    ):
        for key, hook in hooks.items():
            if (function := users_function(hook)) is None:
                continue
            date, change = date_of_function(function, patched), family.milestones.bare_layer
            keys = keys_read(hook, function, date) if key in with_keywords else set()
            allowed = by_names(family, keys, keys)
            is_open = (date.is_old or is_old_model) and date.may_be_before(change)
            if is_open and level is Level.LAYER and hooks is module._forward_hooks:
                output = _parameter_at(hook, function, 2 + (key in with_keywords))
                allowed = allowed.until(change) if output and reads_as_tuple(function.__code__, output) else allowed
            release = allowed.pick(date) if date.is_old or date.first <= allowed.last else NEVER
            releases.append(_plausible(family, release, date))
    return min(releases, default=None)


_keys_read: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()


def keys_read(hook: Any, function: FunctionType, date: Date) -> set[str]:
    if function not in _keys_read:
        reached = Usage(function, getattr(hook, "__self__", None)).functions
        _keys_read[function] = frozenset().union(*map(strings_in, reached))
    return set(_keys_read[function]) - ({"cache"} if date.is_old else set())  # in old code, a key of its own


def _parameter_at(hook: Any, function: FunctionType, place: int) -> str | None:
    """The parameter of its function that a hook's argument lands in."""
    place += isinstance(hook, MethodType) + len(getattr(hook, "args", ())) + (not isinstance(hook, _FUNCTIONS))
    code = function.__code__
    return code.co_varnames[place] if place < code.co_argcount else None


def _plausible(family: Family, release: Release, date: Date) -> Release:
    """While it still took tuples, some families' attention changed in ways that only an exact date can tell of."""
    is_guess = release != date.release and release < family.milestones.takes_cache
    return min(family.plain_release, max(date.last, release)) if is_guess else release


def of_call(
    family: Family,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given: dict[str, Any],
    date: Date,
    attention: Any = None,
) -> Release:
    """The release that a direct call of a layer or of attention is meant for.

    `given` is its arguments under the host's names, and `attention` the convention of the layer's.
    """
    first, values = family.milestones, (*args[1:], *kwargs.values())
    allowed = by_names(family, set(kwargs), set(kwargs))
    has_angles = any(
        isinstance(it, tuple | list) for name, it in given.items() if name.startswith("position_embeddings")
    )
    if any(acts_as_cache(value) for value in values):
        allowed = allowed.since(first.takes_cache)
    elif isinstance(given[PAST], tuple | list) or (
        not has_angles and any(isinstance(it, tuple | list) for it in values)
    ):
        allowed = allowed.until(first.takes_cache)
    if first.angles <= first.no_present and family.has_rotary and not has_angles and not family.shares_cache:
        allowed = allowed.until(first.no_present)
    mask = given.get("attention_mask")
    if getattr(mask, "ndim", 0) == 4 and given["attention_mask"].shape[2] > given["hidden_states"].shape[1]:
        # 4.38's square, caught by code that knows nothing of the `cache_position` which goes with it.
        allowed = (
            allowed.until(first.takes_cache)
            if RELEASE == history.SQUARE_MASK and "cache_position" not in given
            else allowed
        )
    if given.get("output_attentions"):
        allowed = allowed.until(first.bare_layer)
    if allowed.last < RELEASE and date.release is None:
        if attention and allowed.first <= attention.release <= allowed.last:
            return attention.release
        if given.get("use_cache") and not has_angles:  # with no Cache to fill, it waits for a pair
            allowed = allowed.until(first.takes_cache)
    return min(_plausible(family, allowed.pick(date), date), RELEASE)

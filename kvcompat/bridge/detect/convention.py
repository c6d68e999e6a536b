"""The convention that the user's forward has, on an attention module, a layer or a decoder."""

import warnings
from enum import IntEnum, auto
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from kvcompat.bridge.calls import signatures
from kvcompat.bridge.detect import ranges
from kvcompat.bridge.detect.ranges import Level
from kvcompat.bridge.detect.usage import Usage
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import Date
from kvcompat.errors import CompatError, CompatWarning
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host import rope
from kvcompat.host.cache import CACHE_KEYWORDS, find_keyword
from kvcompat.host.modules import member_of
from kvcompat.host.version import RELEASE

_LATER_PARAMETERS = {"cache_position", "position_embeddings"}
_NEED_WHOLE_MASK = {"scaled_dot_product_attention", "ALL_ATTENTION_FUNCTIONS"}
_ANY_BACKEND = frozenset({"sdpa", "flash"})


class Category(IntEnum):
    STOCK = auto()  # transformers' own forward, or a wrapper that only passes calls on to it
    HOST = auto()  # the user's, written for the host
    TUPLE = auto()
    CACHE = auto()  # takes a Cache, but not as the host passes it


OLD_CATEGORIES = Category.TUPLE, Category.CACHE


class Convention(NamedTuple):
    category: Category
    source: str = "stock attention"
    release: Release = RELEASE
    #: The parameters that it names, and whether it takes other keywords too.
    parameters: frozenset[str] = frozenset()
    takes_any_keyword: bool = True
    uses_sdpa: bool = False
    #: The name under which it looks for the cache, if it has one.
    keyword: str | None = None
    #: The first release that it can have been written for.
    earliest: Release = OLDEST
    delegates: bool = True
    #: The backends whose form of the mask it can use, None included. Under others it gets a whole, additive one.
    backends: frozenset[str] = _ANY_BACKEND
    reads_pair: bool = False
    slices_mask: bool = False
    picks_mask_rows: bool = False
    #: "file:line" of the user's function.
    place: str | None = None

    def accepted(self, arguments: dict[str, Any], usual: frozenset[str], keyword: str) -> dict[str, Any]:
        """Those of the arguments that it names and, if it takes any keyword, the usual ones."""
        wanted = self.parameters | usual if self.takes_any_keyword else self.parameters
        found = {name: value for name, value in arguments.items() if name in wanted and name != "hidden_states"}
        if signatures.PAST in arguments and (self.keyword or self.takes_any_keyword):
            found[self.keyword or keyword] = arguments[signatures.PAST]
        found.pop(signatures.PAST, None)
        return found


STOCK = Convention(Category.STOCK)

_known: WeakKeyDictionary[Any, tuple[Any, Convention]] = WeakKeyDictionary()


def forget() -> None:
    _known.clear()


def category_in(family: Family, release: Release) -> Category:
    return Category.CACHE if signatures.takes_cache(family, release) else Category.TUPLE


def tuple_release(family: Family, date: Date) -> Release | None:
    """The date's one release, if that lies in the family's tuple convention."""
    return date.release if date.is_before(family.milestones.takes_cache) else None


def stock_release(family: Family, date: Date) -> Release:
    """Whose tuple forward stock attention runs, where no old function says."""
    return tuple_release(family, date) or min(family.plain_release, date.last)


def convention_of(
    family: Family,
    module: Any,
    forward: FunctionType,
    date: Date,
    is_bridged: bool,
    level: Level = Level.ATTENTION,
) -> Convention:
    question = ref(forward), type(module), date, is_bridged
    known = _known.get(module)
    if known is None or known[0] != question:
        usage = Usage(forward, module, ignores_plain_keyword=date.is_old)
        if level is Level.ATTENTION:
            found = _attention(family, usage, date, is_bridged)
        else:
            found = _outer(family, usage, date, level)
        if found.category in OLD_CATEGORIES:
            usage.refresh()
        known = _known[module] = question, found
    return known[1]


def _described(family: Family, usage: Usage, category: Category, release: Release, **facts: Any) -> Convention:
    usual = signatures.keyword(family, release)
    named = usage.parameters.intersection(CACHE_KEYWORDS) or usage.cache_keywords
    keyword = usual if usual in named else find_keyword(named)
    signature = usage.parameters, usage.takes_any_keyword, bool(usage.names & _NEED_WHOLE_MASK)
    function = usage.functions[0]
    place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
    return Convention(category, function.__qualname__, release, *signature, keyword, place=place, **facts)


def _attention(family: Family, usage: Usage, date: Date, is_bridged: bool) -> Convention:
    delegates = usage.delegates_to(family.attention_class)
    category = _attention_category(family, usage, date, delegates, is_bridged)
    if category is None:
        if is_bridged or (usage.cache_keywords and not _names_host_keyword(family, usage)):
            raise CompatError(
                f"Cannot tell from its code which transformers {usage.functions[0].__qualname__} was written for. "
                'Name that release, as in kvcompat.patch(model, written_for="4.33").'
            )
        category = Category.HOST  # nobody asked for this model to be bridged
    if category is Category.TUPLE:
        return _described(
            family, usage, category, tuple_release(family, date) or min(family.guess_release(usage), date.last)
        )
    allowed = ranges.range_of(family, usage, Level.ATTENTION, delegates)
    release = allowed.pick(date) if category is Category.CACHE else RELEASE
    is_current = allowed.first <= RELEASE <= release and _takes_hosts_call(family, usage)
    if category is Category.CACHE and (family.host_takes_tuples or is_current):
        category = Category.HOST
    return _described(
        family,
        usage,
        category,
        min(release, RELEASE),
        earliest=allowed.first,
        delegates=delegates,
        backends=_backends(usage, delegates),
        slices_mask=usage.slices_mask,
        picks_mask_rows=usage.picks_mask_rows,
    )


def _backends(usage: Usage, delegates: bool) -> frozenset[str]:
    names = usage.names
    if "ALL_ATTENTION_FUNCTIONS" in names or (delegates and not names & {"softmax", "scaled_dot_product_attention"}):
        return _ANY_BACKEND
    uses = {
        "sdpa": {"scaled_dot_product_attention", "is_causal"} <= names,
        "flash": any("flash_att" in n for n in names),
    }
    return frozenset(backend for backend, is_used in uses.items() if is_used)


def _attention_category(family: Family, usage: Usage, date: Date, delegates: bool, is_bridged: bool) -> Category | None:
    """None if the code does not say. CACHE may yet turn out to be the host's way."""
    if usage.is_migrated:
        return Category.HOST
    said_tuple, said_cache = (
        date.is_before(family.milestones.takes_cache),
        not date.may_be_before(family.milestones.takes_cache),
    )
    named = usage.parameters | usage.read_keywords
    later_signature = bool(named & _LATER_PARAMETERS)

    if not usage.cache_keywords:
        if said_tuple and not later_signature:
            return Category.TUPLE
        expects_three = usage.unpacks_three and len(family.blank_results) + family.extra_results == 1
        is_dated = "cache_position" in named or 3 in usage.returned_sizes
        if (said_cache and (date.is_old or 3 in usage.returned_sizes)) or (later_signature and is_dated):
            return Category.CACHE
        if later_signature and not delegates:
            return Category.HOST
        if delegates and not expects_three:
            return Category.STOCK
        return Category.HOST if said_cache else None
    if family.past_keyword not in usage.cache_keywords:
        return Category.CACHE

    if usage.uses_cache_methods and usage.reads_pair and not (said_tuple or said_cache):
        return Category.CACHE if later_signature else None
    if usage.uses_cache_methods and not (usage.reads_pair and said_tuple):
        return Category.CACHE
    if usage.reads_pair:
        return Category.TUPLE
    if later_signature or len(usage.cache_keywords) > 1 or said_cache:
        return Category.CACHE
    lost_options = usage.parameters & {"use_cache", "output_attentions"}
    if usage.takes_any_keyword and not (date.is_old or is_bridged):
        lost_options -= {*family.host_parameters("attention")}
    if said_tuple or "cat" in usage.names or (delegates and lost_options):
        return Category.TUPLE
    if delegates:
        return Category.STOCK if _names_host_keyword(family, usage) else Category.CACHE
    is_always_told = family.milestones.cache_position == family.milestones.takes_cache
    return Category.TUPLE if is_always_told and "use_cache" in usage.parameters else None


def _names_host_keyword(family: Family, usage: Usage) -> bool:
    return signatures.keyword(family, RELEASE) in usage.cache_keywords


def _takes_hosts_call(family: Family, usage: Usage) -> bool:
    """Whether it would find the cache and its other arguments, and would not choke on the rest."""
    usual = signatures.attention_keywords(family, RELEASE) & family.passed_keywords
    finds_cache = _names_host_keyword(family, usage) or not usage.cache_keywords
    lacks = {"alibi", "position_embeddings"} & usage.required - family.passed_keywords
    return finds_cache and not lacks and (usage.takes_any_keyword or usual <= usage.parameters)


def _outer(family: Family, usage: Usage, date: Date, level: Level) -> Convention:
    """A layer's or a decoder's forward. One that does not name the cache is dated by its module alone."""
    is_layer = level is Level.LAYER
    delegates = usage.delegates_to(family.layer_class if is_layer else family.decoder_class)
    allowed = ranges.range_of(family, usage, level, delegates)
    release = allowed.pick(date)
    if not signatures.takes_cache(family, release):
        release = tuple_release(family, date) or min(release, family.guess_release(usage))
    lacks = is_layer and {"alibi"} & usage.required - family.layer_keywords
    passed = family.layer_keywords if is_layer else family.decoder_keywords
    is_fixed = not usage.takes_any_keyword and not passed - {"self", "hidden_states", "kwargs"} <= usage.parameters
    if usage.is_migrated or (release >= RELEASE and not (lacks or is_fixed)):
        category = Category.HOST if usage.cache_keywords else Category.STOCK
    else:
        category = category_in(family, min(release, RELEASE))
    found = _described(family, usage, category, min(release, RELEASE), earliest=allowed.first, delegates=delegates)
    return (
        found if is_layer else found._replace(keyword=find_keyword(usage.cache_keywords), reads_pair=usage.reads_pair)
    )


def warn_of_other_base(module: Any, config: Any) -> bool:
    """Some old attention builds its rotary without reading the config. That is kept, since it decides the tokens."""
    base = getattr(member_of(module, "rotary_emb"), "base", None)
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

"""Which release's `generate` a model was written for."""

import inspect
import sys
from functools import cached_property
from types import FunctionType
from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.detect.survey import Survey, survey
from kvcompat.bridge.families import Family, family_of
from kvcompat.bridge.links import unlinked
from kvcompat.dating.dates import Date
from kvcompat.dating.functions import accepted, attributes_in, globals_in, names_in, parameters_of, strings_in
from kvcompat.dating.origin import is_users_class, users_function
from kvcompat.dating.register import date_of_function
from kvcompat.history.releases import Release
from kvcompat.host import capabilities
from kvcompat.host import generation as host
from kvcompat.host.cache import find_keyword
from kvcompat.host.generation import PREPARE, UPDATE, GenerateConvention
from kvcompat.host.modules import config_of

_OLD_WORDS = ("past_key_values", "_extract_past_from_model_output")
_CACHE_WORDS = ("cache_position", "Cache", "DynamicCache", "get_seq_length", "seen_tokens")


def users_hook(model: Any, name: str) -> FunctionType | None:
    return users_function(unlinked(model, name))


def words_of(function: FunctionType | None) -> set[str]:
    return {*parameters_of(function), *names_in(function)} if function else set()


def _says_cache(function: FunctionType, date: Date) -> bool:
    """As a parameter or, in code that is not old, as a key: its own, or one that a helper works out."""
    helpers = filter(None, (users_function(function.__globals__.get(name)) for name in globals_in(function)))
    keys = (
        ()
        if date.is_old
        else set().union(*map(strings_in, (function, *helpers)), names_in(function) - attributes_in(function))
    )
    return "cache" in (*parameters_of(function), *keys)


def convention_for(hook: FunctionType | None, patched: Release | None = None) -> GenerateConvention:
    """The one that the hook shows, but none before its date."""
    date, words = date_of_function(hook, patched), words_of(hook)
    if hook is None or _says_cache(hook, date):
        return host.CONVENTION
    if words.isdisjoint(_OLD_WORDS) and "cache_position" not in parameters_of(hook):
        shown = host.convention_for(date.last)
    elif "next_sequence_length" in words or ("is_first_iteration" in words and "cache_position" not in words):
        shown = GenerateConvention.NEXT_LENGTH
    else:
        # Releases 4.38 to 4.41 had cache positions, but still began with None. Their hooks ask for the longest length.
        shown = (
            GenerateConvention.CACHE_POSITION
            if "cache_position" in words and "get_max_length" not in words
            else GenerateConvention.PAST_LENGTH
        )
    return min(max(shown, host.convention_for(date.first)), host.CONVENTION)


class Conventions:
    def __init__(self, model: Any, caller: Date) -> None:
        self.model, self.caller, self.patched = model, caller, state.written_for(model)
        base = getattr(model, "base_model", None)
        candidates: tuple[Any, ...] = base, getattr(base, "decoder", None), getattr(model, "model", None)
        self.decoder: Any = next(filter(family_of, candidates), None)
        known = None if model.config.is_encoder_decoder else family_of(self.decoder)
        #: Set if the bridge can keep the cache of this model.
        self.family: Family | None = (
            known if known and known.head_class and known.is_plain(config_of(self.decoder)) else None
        )
        self.prepare, self.update = users_hook(model, PREPARE), users_hook(model, UPDATE)
        self.prepare_words, self.update_words = words_of(self.prepare), words_of(self.update)
        self.prepare_convention, self.update_convention = (
            convention_for(self.prepare, self.patched),
            convention_for(self.update, self.patched),
        )
        self.forward = users_function(model.forward)
        self.forward_date = date_of_function(self.forward, self.patched)
        self.found = survey(known, self.decoder, caller) if known else Survey([], [], caller)
        #: Set if the bridge translates the calls inside the model.
        self.release = self.found.release
        self.has_users_attention = not self.found.is_stock or self.found.is_translated or self.found.decoder is not None

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.model.forward).parameters)

    @cached_property
    def keyword(self) -> str:
        """The name under which the model's forward takes the cache."""
        reads_old_name = (
            self.forward
            and "past_key_values" in words_of(self.forward)
            and not _says_cache(self.forward, self.forward_date)
        )
        return "past_key_values" if reads_old_name else find_keyword(self.parameters) or host.CACHE_KEYWORD

    @cached_property
    def knows_cache_objects(self) -> bool:
        date = self.forward_date
        if self.forward is None or self.family is not None or self.keyword == "cache":
            return True
        if not date.may_be_before(history.CACHE_FOR_EVERY_MODEL):
            return True
        owners = (type(self.model), type(getattr(self.model, "base_model", None)))
        scopes = [self.forward.__globals__, *(vars(sys.modules.get(cls.__module__, sys)) for cls in owners)]
        classes = (value for scope in scopes for value in scope.values() if isinstance(value, type))
        return any(cls.__name__.endswith("Cache") for cls in classes) or "get_seq_length" in names_in(self.forward)

    @cached_property
    def is_old(self) -> bool:
        """Whether the host would call the model in a way that its code does not expect."""
        if self.release is not None or min(self.prepare_convention, self.update_convention) < host.CONVENTION:
            return True
        if "cache_position" in self.prepare_words and capabilities.lacks_default_cache:
            return True
        if self.forward is None or self.keyword == "cache" or self.keyword not in words_of(self.forward):
            return False
        return (
            self.keyword != host.CACHE_KEYWORD
            or ("cache_position" in parameters_of(self.forward) and not capabilities.passes_cache_position)
            or (
                capabilities.passes_cache_position and self.prepare is None and not self.forward_takes("cache_position")
            )
            or ("num_logits_to_keep" in parameters_of(self.forward) and not capabilities.passes_num_logits)
            or (capabilities.gives_every_model_a_cache and not self.knows_cache_objects)
        )

    def forward_takes(self, keyword: str) -> bool:
        return bool(accepted(self.model.forward, {keyword: None}))

    @property
    def has_hooks(self) -> bool:
        return self.prepare is not None or self.update is not None

    @property
    def is_stock(self) -> bool:
        return self.forward is None and not self.is_old and not self.has_users_attention

    @cached_property
    def runs_untranslated(self) -> bool:
        """Whether the model, given the host's own cache, needs nothing from the bridge."""
        return self.is_stock and not self.has_hooks and self.family is not None and not self.family.host_returns_tuples

    @property
    def trims_mask(self) -> bool:
        """Whether the stock hook once cut the mask to what the cache can hold, before it took positions from it."""
        return self.prepare is None and (self.release or self.caller.last) < history.UNTRIMMED_MASK

    @property
    def is_bridged(self) -> bool:
        return any(
            state.is_bridged(part, self.caller) for part in (self.model, self.decoder if self.family else self.model)
        )

    @property
    def builds_own_cache(self) -> bool:
        """Whether the user's decoder makes a cache of its own class, and no DynamicCache."""
        forward = users_function(getattr(getattr(self.model, "base_model", None), "forward", None))
        if forward is None or not date_of_function(forward, self.patched).is_old:
            return False
        classes = [it for name in globals_in(forward) if isinstance(it := forward.__globals__.get(name), type)]
        caches = [cls for cls in classes if cls.__name__.endswith("Cache") and cls.__name__ != "Cache"]
        return bool(caches) and all(map(is_users_class, caches))

    @property
    def starts_with_none(self) -> bool:
        if self.prepare is None and self.builds_own_cache:
            return True
        if self.prepare is None or not self.knows_cache_objects:
            return not self.knows_cache_objects
        if self.prepare_convention is not GenerateConvention.CACHE_POSITION:
            return self.prepare_convention is GenerateConvention.PAST_LENGTH
        return not self._supports_cache_class or self.prepare_words.isdisjoint(_CACHE_WORDS)

    @property
    def looks_at_first_cache(self) -> bool:
        """Whether the user's code around the decoder was handed an empty cache on the first step."""
        date = self.forward_date if self.forward else self.caller
        is_watched = self.forward or self.found.decoder or self.model._forward_pre_hooks or self.model._forward_hooks
        if not (is_watched and (date.is_old or date.release) and self.family) or self.found.is_legacy:
            return False
        return date.first >= max(history.STARTS_WITH_A_CACHE, self.family.milestones.takes_cache)

    @property
    def needs_cache_without_layers(self) -> bool:
        """The host's has a length while it is empty. One with no layers yet means the same to code of any date."""
        is_plain = not (self.model.config.is_encoder_decoder or host.has_recurrent_state(self.model))
        date = date_of_function(self.prepare, self.patched)
        return self.forward is not None and is_plain and date.straddles(history.PREFILLED_LAYERS)

    @property
    def _supports_cache_class(self) -> bool:
        """Before every model was given a Cache, only one whose class or stock base said so was."""
        date, cls = date_of_function(self.prepare, self.patched), type(self.model)
        if self.family is not None:
            return not date.is_before(self.family.milestones.takes_cache)
        has_stock_base = any(base.__module__.startswith("transformers.models.") for base in cls.__mro__)
        return not date.is_before(history.CACHE_FOR_EVERY_MODEL) or getattr(
            cls, "_supports_cache_class", has_stock_base
        )

    @property
    def branches_on_tuples(self) -> bool:
        """Whether the model's own preparation got tuples back from the stock forward, and tells them from a Cache."""
        return self.starts_with_none and "Cache" in self.prepare_words

    @property
    def positions_follow_mask(self) -> bool:
        """Whether a token's keys are the same in whichever column it stands."""
        takes_positions = "position_ids" in self.parameters or bool(self.family and self.family.positions_follow_mask)
        return takes_positions and (self.prepare is None or "cumsum" in self.prepare_words)

"""One call of `generate`. The host picks the tokens; this keeps the cache, and decides what each step is fed.

The host is given the caller's input and no cache, which every release handles alike.
"""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from kvcompat.bridge import padding
from kvcompat.caches.bounded import BoundedCache
from kvcompat.caches.crop import cut
from kvcompat.caches.memory import PAD, UNKNOWN, Memory, encode, remember, reported_length
from kvcompat.caches.pairs import Meaning, PairCache
from kvcompat.errors import CompatError
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.feeding import Feeder, Inputs, cache_after, tokens_of
from kvcompat.generation.preparation import Preparation, accepted, positions_from
from kvcompat.generation.request import Request
from kvcompat.generation.reversal import copied, is_object, is_reversible
from kvcompat.generation.rows import select_rows
from kvcompat.generation.speculation import Speculation
from kvcompat.generation.turn import Turn
from kvcompat.host import generation as host
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import DynamicCache, given_cache, without_cache
from kvcompat.host.generation import Era

_LOGIT_COUNTS = ("logits_to_keep", "num_logits_to_keep")


class Run:
    def __init__(
        self, request: Request, conventions: Conventions, cache: Any, turn: Turn | None, speculation: Speculation | None
    ) -> None:
        self.request, self.conventions, self.model = request, conventions, request.model
        self.cache, self.turn, self.speculation = cache, turn, speculation
        self.feeder = Feeder(conventions.keyword, request.take("prefill_chunk_size"))
        #: The conversation before the first generated token, with a row for each of the host's.
        self.prompt: Any = None
        self.offset = turn.memory.offset if turn else None
        #: The columns that the host knows to have been fed, and those that the cache holds, drafts included.
        self.seen = self.held = turn.memory.seen if turn else 0
        self.max_length = 0
        self.steps = 0
        #: What the model's next call is to do, once its inputs have been prepared.
        self.next_call: Callable[[Callable[..., Any], Inputs], Any] | None = None
        self.is_in_hook = self.is_in_model = False

    # The first step.

    def _begin(self, input_ids: torch.Tensor, kwargs: Inputs, hook: Callable[..., Any]) -> None:
        request, conventions, turn = self.request, self.conventions, self.turn
        self.preparation, self.width = Preparation(conventions, hook), input_ids.shape[1]
        self.is_seq2seq = self.model.config.is_encoder_decoder
        self.is_as_given = turn is None or turn.is_as_given
        if turn is None:
            embeddings, mask = (None, None) if self.is_seq2seq else map(kwargs.get, ("inputs_embeds", "attention_mask"))
            self.prompt = encode(input_ids if embeddings is None else None, embeddings, mask).to(input_ids.device)
        else:
            rows = torch.arange(turn.memory.rows).repeat_interleave(len(input_ids) // turn.memory.rows)
            memory = turn.memory.with_rows(rows)
            self.prompt, self.offset = memory.tokens.to(input_ids.device), memory.offset
            if self.seen and len(rows) > turn.memory.rows:
                self.cache = select_rows(self.model, self.cache, rows)
        if self.cache is None:
            self.cache = self._first_cache(given_cache(kwargs), kwargs.get("use_cache", True))

        is_old = conventions.is_old or conventions.has_own_attention
        self.changes: Inputs = {}
        if not self.is_as_given or (is_old and self._lacks_mask(kwargs)):  # old `generate` always had one
            self.changes["attention_mask"] = (self.prompt != PAD).long()
        if not self.is_as_given and (kinds := kwargs.get("token_type_ids")) is not None:
            before = kinds[:, :1].expand(-1, max(self.prompt.shape[1] - kinds.shape[1], 0))
            self.changes["token_type_ids"] = torch.cat((before, kinds), dim=1)
        if is_old and "num_logits_to_keep" in conventions.parameters:  # set by 4.45 to 4.48
            self.changes["num_logits_to_keep"] = kwargs.get("num_logits_to_keep", 1)
        # Later hosts make the positions, where old hooks made their own.
        has_own = request.arguments.get("position_ids") is not None
        self.drops_positions = "position_ids" in kwargs and not has_own and (is_old or not self.is_as_given)
        if not self.is_as_given and getattr(kwargs.get("position_ids"), "ndim", 2) > 2:
            raise CompatError("This model's positions depend on the whole conversation. Pass the whole history.")
        is_stock = conventions.prepare is None or conventions.prepare_era >= Era.NEXT_LENGTH
        needs_old_ones = conventions.is_tuple_era and "position_ids" in conventions.parameters
        self.sets_positions = is_stock and not has_own and (self.drops_positions or needs_old_ones)
        if has_own or not conventions.positions_follow_mask:
            self.offset = None

    def _lacks_mask(self, kwargs: Inputs) -> bool:
        takes_mask = "attention_mask" in self.conventions.parameters or "attention_mask" in kwargs
        return takes_mask and not self.is_seq2seq and kwargs.get("attention_mask") is None

    @property
    def makes_own_cache(self) -> bool:
        """Whether a cache that the host would make by default is not wanted."""
        conventions = self.conventions
        if self.request.setting("cache_implementation") not in (None, "dynamic"):
            return False
        return self.cache is not None or conventions.family is not None or conventions.starts_with_none

    def _first_cache(self, from_host: Any, use_cache: bool) -> Any:
        conventions = self.conventions
        if from_host is not None or conventions.starts_with_none or not use_cache:
            return from_host
        return DynamicCache() if conventions.prepare and conventions.prepare_era > Era.PAST_LENGTH else None

    def _as_the_model_sees(self, kwargs: Inputs) -> Inputs:
        """After the first step, the host carries these changes on by itself."""
        kwargs = without_cache(kwargs)
        if not self.steps:
            kwargs |= self.changes
            if self.drops_positions:
                del kwargs["position_ids"]
        return kwargs

    # Each step.

    def conversation(self, input_ids: torch.Tensor) -> torch.Tensor:
        return torch.cat((self.prompt, input_ids[:, self.width :]), dim=1)

    def as_ids(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.masked_fill(tokens < 0, self.request.pad or 0)

    def prepare(self, hook: Callable[..., Any], input_ids: torch.Tensor, kwargs: Inputs) -> Inputs:
        if self.prompt is None:
            self._begin(input_ids, kwargs, hook)
        elif self.speculation is None:
            self.cache = given_cache(kwargs)  # beams and contrastive search may have replaced it
        elif self.speculation.foresaw(input_ids[:, -1], self._is_running(input_ids[:, :-1])):
            self.seen += 1
            outputs = self.speculation.ahead.popleft()[1]
            self.next_call = lambda model, inputs: outputs
            return {}
        else:
            self.take_back_drafts()
        self.input_ids, kwargs = input_ids, self._as_the_model_sees(kwargs)
        mask = None if self.is_seq2seq else kwargs.get("attention_mask")
        total = max(self.prompt.shape[1] + input_ids.shape[1] - self.width, 0 if mask is None else mask.shape[1])
        if self.steps:
            self.seen = 0 if self.cache is None or kwargs.get("use_cache") is False else total - 1
        self.draft = input_ids[:, :0]
        if self.speculation is not None:
            budget, is_running = self.max_length - input_ids.shape[1] - 1, self._is_running(input_ids)
            self.draft = self.speculation.draft(self.conversation(input_ids), self.cache, self.seen, budget, is_running)
            if kwargs.get("inputs_embeds") is not None and not self.steps:
                self.draft = input_ids[:, :0]
        self._undrafted = lambda: self._inputs(kwargs, range(self.seen, total))
        inputs = self._drafted(kwargs, total) if self.draft.shape[1] else self._undrafted()
        self.total, self.next_call = total, self._call
        return inputs

    def _drafted(self, kwargs: Inputs, total: int) -> Inputs:
        assert self.speculation is not None
        count = self.draft.shape[1]
        longer = {name: _extended(name, kwargs.get(name), count) for name in kwargs}
        inputs = self._inputs(
            longer | {name: count + 1 for name in _LOGIT_COUNTS if name in kwargs}, range(self.seen, total + count)
        )
        if tokens_of(inputs).shape[1] != total + count - self.seen:  # the hook insists on one token
            self.speculation.is_on, self.draft = False, self.draft[:, :0]
            return self._undrafted()
        return {**inputs, "return_last_logit": False} if inputs.get("return_last_logit") else inputs

    def _inputs(self, kwargs: Inputs, columns: range) -> Inputs:
        cache, mask, ids = self.cache, kwargs.get("attention_mask"), self.input_ids
        is_embedded = kwargs.get("inputs_embeds") is not None and not self.is_seq2seq
        if not self.is_as_given or (is_embedded and self.steps and self.seen):
            ids = self.as_ids(self.conversation(ids))
            kwargs = {name: value for name, value in kwargs.items() if name != "inputs_embeds" or not self.steps}
        ids = torch.cat((ids, self.draft), dim=1) if self.draft.shape[1] else ids
        if isinstance(cache, BoundedCache) and self.steps and len(ids) > 1 and self.request.beams == 1:
            mask = self._without_filler(mask)
            kwargs = {**kwargs, "attention_mask": mask}

        if is_embedded and not self.steps and self.seen:
            kwargs = {**kwargs, "inputs_embeds": self._embedded(kwargs["inputs_embeds"])}
            inputs = self.preparation.as_if_fresh(ids, kwargs, cache, columns)
        else:
            inputs = self.preparation.inputs(ids, kwargs, cache, columns, self.steps > 0 and len(columns) == 1)
        if self.is_seq2seq:
            return self._with_cache_position(inputs, columns)

        count = tokens_of(inputs).shape[1]
        if self.sets_positions and mask is not None:
            of_padding = self.conventions.family.pad_position if self.conventions.family else 1
            inputs["position_ids"] = positions_from(mask, of_padding)[:, -count:].to(tokens_of(inputs).device)
        if self.offset is not None and inputs.get("position_ids") is not None:
            inputs["position_ids"] = inputs["position_ids"] + self.offset.to(inputs["position_ids"].device)[:, None]
        return self._with_cache_position(inputs, columns)

    def _with_cache_position(self, inputs: Inputs, columns: range) -> Inputs:
        cache, conventions = given_cache(inputs), self.conventions
        if conventions.family is not None and (not is_object(cache) or isinstance(cache, BoundedCache)):
            inputs.pop("cache_position", None)  # the bridge works it out from what is stored
        elif conventions.prepare is None and self.turn and is_object(cache) and self._has_shrunk(cache, columns):
            inputs.pop("cache_position", None)
            if getattr(mask := inputs.get("attention_mask"), "ndim", 0) == 2 and not conventions.has_own_attention:
                stored = reported_length(cache)
                if (fitted := padding.fit(mask, stored, len(columns))) is None:
                    raise padding.misfit(mask, stored, len(columns))
                inputs["attention_mask"] = fitted
        elif "cache_position" not in conventions.parameters:
            inputs.pop("cache_position", None)
        elif conventions.prepare is None and inputs.get("cache_position") is None and conventions.forward:
            inputs["cache_position"] = torch.arange(columns.start, columns.stop, device=self.input_ids.device)
        return inputs

    @staticmethod
    def _has_shrunk(cache: Any, columns: range) -> bool:
        is_static = any(isinstance(layer, host_layers.StaticLayer) for layer in host_layers.layers_of(cache)[:1])
        return not is_static and reported_length(cache) < columns.start

    def _embedded(self, given: torch.Tensor) -> torch.Tensor:
        """Embeddings for the whole conversation. Those of cached tokens are never used."""
        if self.is_as_given:
            return given
        embeddings = self.model.get_input_embeddings()(self.as_ids(self.prompt)).to(given)
        tail = embeddings[:, -given.shape[1] :]
        is_given = self.prompt[:, -given.shape[1] :] == UNKNOWN
        tail[is_given] = given[:, -tail.shape[1] :][is_given]
        return embeddings

    def _has_ended(self, input_ids: torch.Tensor) -> torch.Tensor:
        """For each generated token, whether it or an earlier one is an EOS."""
        generated = input_ids[:, self.width :]
        return torch.isin(generated, generated.new_tensor(self.request.ends)).cummax(dim=1).values

    def _is_running(self, input_ids: torch.Tensor) -> torch.Tensor:
        return ~self._has_ended(input_ids).any(dim=1)

    def _without_filler(self, mask: torch.Tensor | None) -> torch.Tensor:
        """The padding after a row's EOS must not push the row's own tokens out of a bounded cache."""
        is_filler = self._has_ended(self.input_ids)[:, :-1]
        mask = torch.ones_like(self.conversation(self.input_ids)) if mask is None else mask.clone()
        mask[:, mask.shape[1] - is_filler.shape[1] :].masked_fill_(is_filler, 0)
        return mask

    def _call(self, model: Callable[..., Any], inputs: Inputs) -> Any:
        speculation, count, fed = self.speculation, self.draft.shape[1], given_cache(inputs)
        is_several = self.seen and is_object(fed) and self.total + count - self.seen > 1
        # Recurrent layers read one token when they have a state, and so did full static windows.
        if is_several and (host.has_recurrent_state(self.model) or not host_layers.takes_many(fed, self.total + count)):
            self.feeder.takes_many = False
        self.is_in_model = True
        if not count:
            outputs = self.feeder.feed(model, inputs, self.seen, logits=1)
        else:
            assert speculation is not None
            with host_layers.keeping_past(host_layers.layers_of(fed)) if is_object(fed) else nullcontext():
                outputs = self.feeder.feed(model, {**inputs, self.feeder.keyword: copied(fed)}, self.seen, count + 1)
            after = cache_after(fed, outputs)
            if (
                not is_object(after)
                and self.seen
                and (outputs.logits.shape[1] <= count or not is_reversible(after, self.total + count))
            ):
                # Eviction has set in, or only the last logits are given. The pairs from before are still whole.
                speculation.is_on, self.draft = False, self.draft[:, :0]
                return self._call(model, {**inputs, **self._undrafted()})
            if not speculation.is_checked:
                speculation.check(after, self.total + count)
            speculation.is_on &= self.feeder.takes_many is not False
        self.cache, self.seen, self.held = cache_after(fed, outputs), self.total, self.total + count
        self.is_in_model = False
        if isinstance(self.cache, PairCache):
            self.cache.meaning, self.cache.line = Meaning.IN_PLACE, None
        if speculation is not None and not speculation.is_checked:
            speculation.check(self.cache, self.held)
        self.has_drafted = count > 0
        return speculation.split(outputs, self.draft) if speculation is not None and count else outputs

    has_drafted = False

    def take_back_drafts(self) -> None:
        if self.speculation is not None and self.has_drafted:
            self.speculation.ahead.clear()
            self.cache = cut(self.cache, self.seen, self.held)
            self.held, self.has_drafted = self.seen, False

    def update(self, hook: Callable[..., Any], outputs: Any, model_kwargs: Inputs, options: Inputs) -> Inputs:
        """`_update_model_kwargs_for_generation`, which follows each step."""
        conventions, model_kwargs = self.conventions, self._as_the_model_sees(model_kwargs)
        if self.next_call is not None:  # the host has called a compiled model, or its `forward`
            self.cache, self.seen, self.held = cache_after(self.cache, outputs), self.total, self.total
            self.next_call = None
        if conventions.update is None:
            model_kwargs = hook(outputs, model_kwargs, **options)
        else:
            if conventions.update_era < host.ERA and "cache_position" in conventions.update_words:
                model_kwargs["cache_position"] = torch.tensor([self.seen - 1], device=self.input_ids.device)
            model_kwargs = hook(outputs, model_kwargs, **accepted(hook, options))
            if not is_object(self.cache) and self.speculation is None:
                self.cache = given_cache(model_kwargs)
        self.steps += 1
        if self.request.beams > 1 and self.cache is not None:  # reordering then shows which beam is which
            remember(self.cache, Memory((self.conversation(self.input_ids),), self.seen, self.offset))
        return {**without_cache(model_kwargs), host.CACHE_KEYWORD: self.cache}


def _extended(name: str, value: Any, count: int) -> Any:
    """One of the host's per-token arguments, with columns for drafted tokens."""
    if value is None or name not in ("attention_mask", "token_type_ids", "position_ids"):
        return value
    last = value[..., -1:].expand(*value.shape[:-1], count)
    if name == "position_ids":
        last = last + torch.arange(1, count + 1, device=value.device)
    return torch.cat((value, torch.ones_like(last) if name == "attention_mask" else last), dim=-1)


current_run: ContextVar[Run | None] = ContextVar("generate", default=None)

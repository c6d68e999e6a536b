"""One call of `generate`. The host picks the tokens; this keeps the cache, and counts what it has seen.

The host is given the caller's input and no cache, which every release handles alike.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from kvcompat.caches.crop import cut
from kvcompat.caches.pairs import Ownership, PairCache
from kvcompat.caches.token_log import encode, write_log
from kvcompat.dating.functions import accepted
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.drafts.speculation import Speculation
from kvcompat.generation.loop.feeder import Feeder, Inputs, cache_after, tokens_of
from kvcompat.generation.loop.rows import select_rows
from kvcompat.generation.loop.step_inputs import StepInputs, for_one_graph
from kvcompat.generation.request import Request
from kvcompat.generation.resume.align import Turn
from kvcompat.generation.resume.conversation import Conversation
from kvcompat.host import generation as host
from kvcompat.host.cache import DynamicCache, cache_of, given_cache, without_cache
from kvcompat.host.generation import GenerateConvention

Model = Callable[..., Any]


class Generation:
    # Both are made by the first step, when the host has worked out its rows.
    talk: Conversation
    steps: StepInputs

    def __init__(
        self, request: Request, conventions: Conventions, cache: Any, turn: Turn | None, speculation: Speculation | None
    ) -> None:
        self.request, self.conventions, self.model = request, conventions, request.model
        self.cache, self.turn, self.speculation = cache, turn, speculation
        is_known_causal = conventions.family is not None and conventions.is_stock
        self.feeder = Feeder(self.model, conventions.keyword, request.take("prefill_chunk_size"), is_known_causal)
        #: The columns that the host knows to have been fed, and those that the cache holds, drafts included.
        self.seen = self.held = turn.log.seen if turn else 0
        #: How many columns there are once the step under way has been fed.
        self.total = 0
        self.max_length = 0
        self.is_contrastive = bool(request.setting("penalty_alpha") and not request.setting("do_sample"))
        #: The host's sequences, as of the last step that was prepared.
        self.sequences: Any = None
        #: What the model's next call is to do, once its inputs have been prepared.
        self.next_call: Callable[[Model, Inputs], Any] | None = None
        self.is_first, self.is_in_hook, self.is_in_model = True, False, False
        self.compiles_eviction = False

    @property
    def makes_own_cache(self) -> bool:
        """Whether the cache that the host would make by default is not wanted."""
        if self.request.setting("cache_implementation") not in (None, "dynamic"):
            return False
        conventions = self.conventions
        is_particular = conventions.starts_with_none or conventions.needs_cache_without_layers
        return self.cache is not None or conventions.family is not None or is_particular

    def _begin(self, hook: Model, sequences: torch.Tensor, kwargs: Inputs) -> None:
        request, conventions, turn = self.request, self.conventions, self.turn
        if turn is None:
            own = {} if self.model.config.is_encoder_decoder else kwargs
            embeddings = own.get("inputs_embeds")
            prompt = encode(sequences if embeddings is None else None, embeddings, own.get("attention_mask"))
            offset = None
        else:
            rows = torch.arange(turn.log.rows).repeat_interleave(len(sequences) // turn.log.rows)
            log = turn.log.with_rows(rows)
            prompt, offset = log.tokens, log.offset
            if self.seen and len(rows) > turn.log.rows:
                self.cache = select_rows(self.model, self.cache, rows, turn.log.rows)
        is_as_given, pad = turn is None or turn.is_as_given, max(request.pad or 0, 0)
        self.talk = Conversation(
            prompt.to(sequences.device), sequences.shape[1], is_as_given, offset, pad, request.ends
        )
        self.steps = StepInputs(request, conventions, self.talk, hook, kwargs)

        if self.cache is None:
            self.cache = given_cache(kwargs)
        expects_one = (
            conventions.prepare is not None and conventions.prepare_convention > GenerateConvention.PAST_LENGTH
        )
        # The cache that a model makes by itself would drop what leaves a window, and so could not give drafts back.
        expects_one |= self.speculation is not None and conventions.runs_untranslated
        expects_one |= conventions.looks_at_first_cache
        if self.cache is None and expects_one and not conventions.starts_with_none and kwargs.get("use_cache", True):
            self.cache = None if self.model.config.is_encoder_decoder else DynamicCache()

    def prepare(self, hook: Model, sequences: torch.Tensor, kwargs: Inputs) -> Inputs:
        """`prepare_inputs_for_generation`, which comes before each step."""
        speculation = self.speculation
        if self.sequences is None:
            self._begin(hook, sequences, kwargs)
        elif speculation is None:
            self.cache = given_cache(kwargs)  # beams and contrastive search may have replaced it
        elif outputs := speculation.foreseen(sequences[:, -1], self.talk.is_running(sequences[:, :-1])):
            self.seen, self.next_call = self.seen + 1, lambda model, inputs: outputs
            return {}
        else:
            self.take_back_drafts()

        self.sequences, kwargs = sequences, self.steps.from_host(kwargs, self.is_first)
        mask = None if self.steps.is_seq2seq else kwargs.get("attention_mask")
        # Contrastive search passes the last token alone.
        self.total = max(self.talk.length(sequences), 0 if mask is None else mask.shape[1])
        if not self.is_first:
            self.seen = 0 if self.cache is None or kwargs.get("use_cache") is False else self.total - 1
        columns, draft = range(self.seen, self.total), sequences[:, :0]
        without_drafts = partial(self.steps.inputs, sequences, kwargs, self.cache, columns, draft)
        if speculation is not None and (kwargs.get("inputs_embeds") is None or not self.is_first):
            most = self.max_length - sequences.shape[1] - 1
            draft = speculation.draft(self.talk, sequences, self.cache, self.seen, most)
            if draft.shape[1]:
                inputs = self.steps.inputs(sequences, kwargs, self.cache, columns, draft)
                if tokens_of(inputs).shape[1] == len(columns) + draft.shape[1]:
                    self.next_call = partial(self._call_with_drafts, speculation, draft, without_drafts)
                    return inputs
                speculation.is_on = False  # the model's own hook insists on one token
        self.next_call = self._call
        return for_one_graph(without_drafts()) if self.compiles_eviction and not self.is_first else without_drafts()

    def _call(self, model: Model, inputs: Inputs) -> Any:
        self.is_in_model = True
        seen = 0 if given_cache(inputs) is None else self.seen  # the model's own hook may start afresh
        outputs = self.feeder.feed(model, inputs, seen, logits=1)
        self._advance(cache_after(given_cache(inputs), outputs), drafts=0)
        return outputs

    def _call_with_drafts(
        self,
        speculation: Speculation,
        draft: torch.Tensor,
        without_drafts: Callable[[], Inputs],
        model: Model,
        inputs: Inputs,
    ) -> Any:
        self.is_in_model = True
        outputs = speculation.attempt(self.feeder, model, inputs, self.seen, draft.shape[1])
        if outputs is None:
            return self._call(model, {**inputs, **without_drafts()})
        self._advance(cache_after(given_cache(inputs), outputs), drafts=draft.shape[1])
        return speculation.split(outputs, draft)

    def _advance(self, cache: Any, drafts: int) -> None:
        self.cache, self.seen, self.held, self.is_in_model = cache, self.total, self.total + drafts, False
        if isinstance(cache, PairCache):
            cache.ownership, cache.line = Ownership.IN_PLACE, None  # nobody else holds it
            # The bridge has checked the first step, and would only slow the others.
            if cache.is_hosts and not self.conventions.is_old:
                self.cache = cache.for_host()
            elif self.conventions.runs_untranslated and cache.is_whole and not cache.attached:
                self.cache = cache_of(cache.slots, cache.seen)
        if self.speculation is not None:
            self.speculation.check(cache, self.held)

    def take_back_drafts(self) -> None:
        if self.speculation is not None and self.speculation.forget():
            self.cache, self.held = cut(self.cache, self.seen, self.held), self.seen

    def update(self, hook: Model, outputs: Any, kwargs: Inputs, options: Inputs) -> Inputs:
        """`_update_model_kwargs_for_generation`, which follows each step."""
        conventions, kwargs = self.conventions, self.steps.from_host(kwargs, self.is_first)
        if self.next_call is not None:  # the host has called a compiled model
            self.next_call = None
            self._advance(cache_after(self.cache, outputs), drafts=0)
        if self.is_contrastive and given_cache(outputs) is not None:  # the host has picked rows from it
            self.cache = given_cache(outputs)
        if conventions.update is None:
            kwargs = hook(outputs, kwargs, **options)
        else:
            if conventions.update_convention < host.CONVENTION and "cache_position" in conventions.update_words:
                kwargs["cache_position"] = torch.tensor([self.seen - 1], device=self.sequences.device)
            kwargs = hook(outputs, kwargs, **accepted(hook, options))
            if self.speculation is None and given_cache(kwargs) is not given_cache(outputs):
                self.cache = given_cache(kwargs)
        self.is_first = False
        if self.steps.has_beams and self.cache is not None:  # reordering then shows which beam is which
            write_log(self.cache, self.talk.log(self.sequences, self.seen))
        return {**without_cache(kwargs), host.CACHE_KEYWORD: self.cache}


current_run: ContextVar[Generation | None] = ContextVar("generate", default=None)

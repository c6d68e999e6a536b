"""Prompt lookup and assisted decoding, underneath the host's ordinary loop.

A step is fed its token and some drafted ones. While the host goes on to pick those very tokens, it is handed the logits
that are already there. So sampling, stopping and streaming see one token at a time, as without drafts.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from kvcompat import history
from kvcompat.caches.forms import is_object, tensors_in
from kvcompat.errors import CompatError
from kvcompat.eviction.bounded import BoundedCache
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.drafts.drafters import Assistant, Drafter, PromptLookup
from kvcompat.generation.loop.feeder import Feeder, Inputs, cache_after, tokens_of
from kvcompat.generation.loop.undo import copied, is_reversible, tracks_tokens
from kvcompat.generation.request import Request
from kvcompat.generation.resume.conversation import Conversation
from kvcompat.host import capabilities, rope
from kvcompat.host import generation as host
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import given_cache
from kvcompat.host.outputs import rebuilt
from kvcompat.host.version import VERSION

_PER_TOKEN = ("hidden_states", "attentions", "decoder_hidden_states", "decoder_attentions", "cross_attentions")


def wants_drafts(request: Request) -> bool:
    lookup = request.setting("prompt_lookup_num_tokens") is not None
    return (
        lookup or request.arguments.get("assistant_model") is not None or bool(request.setting("assistant_early_exit"))
    )


def host_drafts_rightly(request: Request, conventions: Conventions) -> bool:
    """It takes one row, and looks for stops only after all the tokens of a step. Code that knows it expects that."""
    if request.ids is not None and len(request.ids) > 1:
        return False
    if _is_exotic(request) or not conventions.caller.may_be_before(history.LOOKUP_WITHOUT_EOS):
        return capabilities.looks_up_without_eos or request.setting("prompt_lookup_num_tokens") is None
    is_ordinary = conventions.is_stock and not request.has_other_stops and request.cache is None
    return is_ordinary and request.setting("prompt_lookup_num_tokens") is None and capabilities.assists_with_a_cache


def _is_exotic(request: Request) -> bool:
    return request.arguments.get("assistant_tokenizer") is not None or bool(request.setting("assistant_early_exit"))


def refuse_irreversible(request: Request) -> None:
    if isinstance(request.cache, BoundedCache):
        raise _irreversible()
    if host.has_recurrent_state(model := request.model):
        raise CompatError(
            f"{type(model).__name__} keeps a recurrent state, not only a key-value cache, so drafted tokens cannot be "
            "taken back. Generate without prompt_lookup_num_tokens or assistant_model."
        )


def _irreversible() -> CompatError:
    return CompatError(
        "Drafted tokens cannot be taken back from this cache or attention: it evicts tokens, or keeps more than their "
        "keys and values, and that cannot be undone. Generate without prompt_lookup_num_tokens or assistant_model."
    )


def _drafter_for(request: Request) -> Drafter:
    if _is_exotic(request):
        raise CompatError(
            f"transformers {VERSION} drafts with another tokenizer, or by early exit, only for one row of a stock "
            "model with no given cache or stop condition. Use prompt_lookup_num_tokens, or an assistant that has the "
            "same tokenizer."
        )
    count, longest_run = request.take("prompt_lookup_num_tokens"), request.take("max_matching_ngram_size")
    assistant = request.arguments.pop("assistant_model", None)
    if count is None:
        return Assistant(assistant, request.pad or 0)
    if not isinstance(count, int) or count < 1 or (longest_run is not None and longest_run < 1):
        raise CompatError("prompt_lookup_num_tokens and max_matching_ngram_size must be whole numbers above 0.")
    return PromptLookup(count, longest_run)


class Speculation:
    def __init__(self, request: Request, conventions: Conventions) -> None:
        refuse_irreversible(request)
        if request.setting("use_cache") is False:
            raise CompatError("Drafting tokens needs a cache, but use_cache is False.")
        if request.setting("cache_implementation") in ("hybrid", "sliding_window"):
            request.take("cache_implementation")  # a window that is written over cannot be wound back
        if hasattr(request.model.generation_config, "disable_compile"):
            request.arguments["disable_compile"] = True  # a compiled step takes one token
        self.model, self.drafter = request.model, _drafter_for(request)
        self.is_stock = conventions.is_stock
        self.is_on, self.is_checked, self.has_drafts = request.beams == 1, False, False
        #: Tokens that the cache holds ahead of the host, each with the outputs that follow from it.
        self.ahead: deque[tuple[torch.Tensor, Any]] = deque()

    def draft(self, talk: Conversation, sequences: torch.Tensor, cache: Any, seen: int, most: int) -> torch.Tensor:
        """The user's code runs once without drafts, to show whether it can give tokens back."""
        if seen:
            self.check(cache, seen)
        total = talk.length(sequences)
        most = min(most, self._steady_until(total) - total)
        if is_object(cache):
            most = min(most, host_layers.room(cache, seen) - (total - seen))
        if most < 1 or not self.is_on or not (self.is_checked or self.is_stock):
            return sequences[:, :0]
        draft = self.drafter.draft(talk.tokens(sequences), most, talk.is_running(sequences))
        if type(cache) in (tuple, list):  # its token axis is told by its size, so no other axis may have that size
            sizes = {size for tensor in tensors_in(cache[0]) for size in tensor.shape}
            while draft.shape[1] and total + draft.shape[1] in sizes:
                draft = draft[:, :-1]
        return draft

    def _steady_until(self, total: int) -> int:
        """Some rotary scalings depend on the last position of a step, which drafts would move."""
        config, kind = self.model.config, (rope.rope_scaling(self.model.config) or {}).get("type")
        if kind == "dynamic":
            return config.max_position_embeddings
        switch = getattr(config, "original_max_position_embeddings", None) or 0
        return switch if kind in ("longrope", "su") and total <= switch else host_layers.UNLIMITED

    def check(self, cache: Any, held: int) -> None:
        if not self.is_checked and (cache is None or not is_reversible(cache, held) or tracks_tokens(self.model, held)):
            raise _irreversible()
        self.is_checked = True

    def attempt(self, feeder: Feeder, model: Callable[..., Any], inputs: Inputs, seen: int, count: int) -> Any:
        """The outputs of a step with `count` drafts, or None if it has to be taken again without them."""
        cache, held = given_cache(inputs), seen + tokens_of(inputs).shape[1]
        inputs = {**inputs, feeder.keyword: copied(cache)}
        if inputs.get("return_last_logit"):
            inputs["return_last_logit"] = False
        with host_layers.keeping_past(host_layers.layers_of(cache) if is_object(cache) else []):
            outputs = feeder.feed(model, inputs, seen, count + 1)
        self.is_on = feeder.takes_many is not False
        # Eviction may set in at any step, and some heads give the last logits only.
        if outputs.logits.shape[1] > count and is_reversible(cache_after(cache, outputs), held):
            return outputs
        if is_object(cache) or not seen:
            raise _irreversible()
        self.is_on = False  # the pairs from before the step are still whole
        return None

    def split(self, outputs: Any, draft: torch.Tensor) -> Any:
        """The outputs for the step's own tokens. Those for each drafted token are kept for later."""
        count = draft.shape[1]

        def part(index: int) -> Any:
            start, stop = None if index == 0 else index - count - 1, index - count or None
            changes = {"logits": outputs.logits[:, index - count - 1 : stop]}
            for name, layers in outputs.items():
                if name in _PER_TOKEN and layers and layers[0] is not None:
                    keys = stop if name != "cross_attentions" else None
                    cut = (it[:, start:stop] if it.dim() == 3 else it[:, :, start:stop, :keys] for it in layers)
                    changes[name] = tuple(cut)
            return rebuilt(outputs, **changes)

        self.has_drafts = True
        self.ahead.extend((draft[:, index], part(index + 1)) for index in range(count))
        return part(0)

    def foreseen(self, picked: torch.Tensor, is_running: torch.Tensor) -> Any:
        """The outputs for the tokens that the host has picked, if they are the drafted ones."""
        is_foreseen = self.ahead and ((self.ahead[0][0] == picked) | ~is_running).all()
        return self.ahead.popleft()[1] if is_foreseen else None

    def forget(self) -> bool:
        """Returns whether the last step had drafts. Its cache then has to be trimmed, even if all were accepted."""
        had_drafts, self.has_drafts = self.has_drafts, False
        self.ahead.clear()
        return had_drafts

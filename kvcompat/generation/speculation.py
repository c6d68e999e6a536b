"""Prompt lookup and assisted decoding, underneath the host's ordinary loop.

A step is fed its token and some drafted ones. While the host goes on to pick those very tokens, it is handed the logits
that are already there. So sampling, stopping and streaming see one token at a time, as without drafts.
"""

from collections import deque
from typing import Any

import torch

from kvcompat.caches.bounded import BoundedCache
from kvcompat.caches.crop import tensors_in
from kvcompat.errors import CompatError
from kvcompat.generation.conventions import Conventions
from kvcompat.generation.drafters import Assistant, Drafter, PromptLookup
from kvcompat.generation.feeding import rebuilt
from kvcompat.generation.request import Request
from kvcompat.generation.reversal import is_object, is_reversible, tracks_tokens
from kvcompat.host import generation as host
from kvcompat.host import layers as host_layers
from kvcompat.host import rope
from kvcompat.host.version import VERSION


def wants_drafts(request: Request) -> bool:
    lookup = request.setting("prompt_lookup_num_tokens") is not None
    return (
        lookup or request.arguments.get("assistant_model") is not None or bool(request.setting("assistant_early_exit"))
    )


def host_assists_rightly(request: Request, conventions: Conventions) -> bool:
    """It takes one row and a cache of its own making, and looks for stops only after all the tokens of a step."""
    is_ordinary = not (conventions.is_old or conventions.has_own_attention or request.has_other_stops)
    is_fresh = request.cache is None and (request.ids is None or len(request.ids) == 1)
    is_lookup = request.setting("prompt_lookup_num_tokens") is not None
    return not is_lookup and is_ordinary and is_fresh and (host.ASSISTS_WITH_A_CACHE or _is_exotic(request))


def _is_exotic(request: Request) -> bool:
    return request.arguments.get("assistant_tokenizer") is not None or bool(request.setting("assistant_early_exit"))


def refuse_recurrent(model: Any) -> None:
    if host.has_recurrent_state(model):
        raise CompatError(
            f"{type(model).__name__} keeps a recurrent state, not only a key-value cache, so drafted tokens cannot be "
            "taken back. Generate without prompt_lookup_num_tokens or assistant_model."
        )


def _irreversible() -> CompatError:
    return CompatError(
        "Drafted tokens cannot be taken back from this cache or attention: it evicts tokens, or keeps more than their "
        "keys and values, and that cannot be undone. Generate without prompt_lookup_num_tokens or assistant_model."
    )


def drafter_for(request: Request) -> Drafter:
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
    def __init__(self, request: Request, conventions: Conventions, drafter: Drafter) -> None:
        if isinstance(request.cache, BoundedCache):
            raise _irreversible()
        if request.setting("use_cache") is False:
            raise CompatError("Drafting tokens needs a cache, but use_cache is False.")
        if request.setting("cache_implementation") in ("hybrid", "sliding_window"):
            request.take("cache_implementation")  # a window that is written over cannot be wound back
        if hasattr(request.model.generation_config, "disable_compile"):
            request.arguments["disable_compile"] = True  # a compiled step takes one token
        self.model, self.drafter = request.model, drafter
        self.is_stock = conventions.forward is None and not conventions.is_old and not conventions.has_own_attention
        self.is_on, self.is_checked = request.beams == 1, False
        #: Tokens that the cache holds ahead of the host, each with the outputs that follow from it.
        self.ahead: deque[tuple[torch.Tensor, Any]] = deque()

    def draft(self, tokens: torch.Tensor, cache: Any, seen: int, most: int, is_running: torch.Tensor) -> torch.Tensor:
        """The user's code runs once without drafts, to show whether it can give tokens back."""
        if seen and not self.is_checked:
            self.check(cache, seen)
        if not self.is_on or not (self.is_checked or self.is_stock):
            return tokens[:, :0]
        total = tokens.shape[1]
        most = min(most, self._steady_until(total) - total)
        if is_object(cache):
            room = min((layer.room(seen) for layer in host_layers.layers_of(cache)), default=None)
            is_plain = room is None and not hasattr(cache, "residual_length") and not hasattr(cache, "cache_processor")
            most = most if is_plain else min(most, (room or 0) - (total - seen))
        draft = self.drafter.draft(tokens, most, is_running) if most > 0 else tokens[:, :0]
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
        if cache is None or not is_reversible(cache, held) or tracks_tokens(self.model, held):
            raise _irreversible()
        self.is_checked = True

    def split(self, outputs: Any, draft: torch.Tensor) -> Any:
        """The outputs for the step's own tokens. Those for each drafted token are kept for later."""
        count = draft.shape[1]

        def part(index: int) -> Any:
            start, stop = None if index == 0 else index - count - 1, index - count or None
            changes = {"logits": outputs.logits[:, index - count - 1 : stop]}
            if outputs.get("hidden_states"):
                changes["hidden_states"] = tuple(states[:, start:stop] for states in outputs.hidden_states)
            if outputs.get("attentions") and outputs.attentions[0] is not None:
                changes["attentions"] = tuple(weights[:, :, start:stop, :stop] for weights in outputs.attentions)
            return rebuilt(outputs, **changes)

        self.ahead.extend((draft[:, index], part(index + 1)) for index in range(count))
        return part(0)

    def foresaw(self, picked: torch.Tensor, is_running: torch.Tensor) -> bool:
        return bool(self.ahead) and bool(((self.ahead[0][0] == picked) | ~is_running).all())

"""Giving a model several tokens on top of a cache, all at once if it can take that."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from kvcompat.caches.forms import is_object, reported_length, stored_length
from kvcompat.errors import CompatError
from kvcompat.generation.loop.causality import CausalityWatch
from kvcompat.generation.loop.undo import checkpoint, copied, tracks_tokens
from kvcompat.host import layers as host_layers
from kvcompat.host.cache import given_cache, without_cache
from kvcompat.host.outputs import rebuilt

Inputs = dict[str, Any]

_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_ALONG_TOKENS = dict.fromkeys(_TOKENS, 1) | dict.fromkeys(("position_ids", "token_type_ids", "cache_position"), -1)
# A wrong shape, however it is reported, or `NotCausal`.
_TAKES_ONE = (RuntimeError, AssertionError, ValueError, IndexError)
_PROBED = 3
_UNCHECKED = (
    "This attention runs on a kernel of its own and keeps a state outside the cache, so there is no way to check that "
    "it masks several new tokens from one another. Pass prefill_chunk_size=1."
)


def tokens_of(inputs: Inputs) -> torch.Tensor:
    return next(inputs[name] for name in _TOKENS if inputs.get(name) is not None)


def keep_last(inputs: Inputs, count: int) -> None:
    for name, axis in _ALONG_TOKENS.items():
        if (value := inputs.get(name)) is not None and value.shape[axis] > count:
            inputs[name] = value.narrow(axis, value.shape[axis] - count, count)


def is_text(inputs: Inputs) -> bool:
    """An image, say, belongs to tokens that a piece may not have."""
    has_others = any(
        torch.is_tensor(it) and name not in (*_ALONG_TOKENS, "attention_mask") for name, it in inputs.items()
    )
    return not has_others and "encoder_outputs" not in inputs


def cache_after(fed: Any, outputs: Any) -> Any:
    """Some models return tuples although they have updated the object that they were given."""
    returned = given_cache(outputs)
    is_updated = is_object(fed) and not is_object(returned) and reported_length(fed) >= reported_length(returned)
    return fed if is_updated else returned


def _piece(inputs: Inputs, start: int, stop: int) -> Inputs:
    later = tokens_of(inputs).shape[1] - stop

    def masked(mask: Any) -> Any:
        if isinstance(mask, dict):
            return {kind: masked(part) for kind, part in mask.items()}
        if mask is None or mask.dim() == 2:
            return mask if mask is None else mask[:, : mask.shape[1] - later]
        return mask[..., start:stop, :]  # for a static cache, so its width stays

    piece = {name: masked(value) if name == "attention_mask" else value for name, value in inputs.items()}
    for name, axis in _ALONG_TOKENS.items():
        if inputs.get(name) is not None:
            piece[name] = inputs[name].narrow(axis, start, stop - start)
    return piece


class Feeder:
    def __init__(self, model: Any, keyword: str, chunk: int | None, is_known_causal: bool) -> None:
        self.model = model
        self.keyword, self.chunk, self.is_known_causal = keyword, chunk, is_known_causal
        #: Whether the model takes several tokens with a filled cache. None until it has been tried.
        self.takes_many: bool | None = None
        self.has_restored = False

    def feed(self, model: Callable[..., Any], inputs: Inputs, seen: int, logits: int) -> Any:
        """`logits` says for how many of the last tokens they are needed."""
        if not (seen or self.chunk) or not is_text(without_cache(inputs)) or inputs.get("use_cache") is False:
            return model(**inputs)
        count, cache = tokens_of(inputs).shape[1], given_cache(inputs)
        if count == 1:
            return model(**inputs)
        if seen and is_object(cache) and not host_layers.takes_many(cache, seen + count):
            self.takes_many = False
        size = 1 if seen and self.takes_many is False else min(self.chunk or count, count)
        if not seen or self.takes_many is not None:
            return self._in_pieces(model, inputs, size, logits)
        restore = checkpoint(cache, seen) if is_object(cache) else lambda: None
        try:
            outputs = self._try_many(model, inputs, seen, size, logits, restore)
            self.takes_many = outputs is not None
            if outputs is None:
                restore()
                outputs = self._in_pieces(model, inputs, 1, logits)
        except BaseException:
            restore()
            self.has_restored = True
            raise
        return outputs

    def _try_many(
        self, model: Callable[..., Any], inputs: Inputs, seen: int, size: int, logits: int, restore: Callable[[], None]
    ) -> Any:
        """None if the model takes only one token at a time."""
        cache = given_cache(inputs)
        before, keys = reported_length(cache), {seen + size, stored_length(cache) + size}
        watch = CausalityWatch(size, keys)

        def attempt(part: Inputs, size: int) -> Any:
            return self._in_pieces(model, {**part, self.keyword: copied(cache)}, size, logits)

        try:
            with nullcontext() if self.is_known_causal else watch:
                outputs = attempt(inputs, size)
            if not (self.is_known_causal or watch.has_seen or size == 1):
                if tracks_tokens(self.model, seen + size):
                    raise CompatError(_UNCHECKED)
                restore()
                if not _agrees_with_single_steps(attempt, restore, inputs, self.model.dtype):
                    return None
                outputs = attempt(inputs, size)
        except (CompatError, torch.cuda.OutOfMemoryError):
            raise
        except _TAKES_ONE:
            return None
        # Some fast forwards do not fail, but look at one token only.
        return None if before == seen == reported_length(cache_after(cache, outputs)) - 1 else outputs

    def _in_pieces(self, model: Callable[..., Any], inputs: Inputs, size: int, logits: int) -> Any:
        count = tokens_of(inputs).shape[1]
        if size >= count:
            return model(**inputs)
        cache, states, weights = given_cache(inputs), [], []
        scores: list[torch.Tensor] = []
        for start in range(0, count, size):
            outputs = model(**{**_piece(inputs, start, min(start + size, count)), self.keyword: cache})
            cache = cache_after(cache, outputs)
            scores = [*scores, outputs.logits[:, -logits:].clone()][-logits:]
            states.append(outputs.get("hidden_states") or ())
            weights.append(outputs.get("attentions") or ())
        changes: dict[str, Any] = {"logits": torch.cat(scores, dim=1)}
        if states[0]:
            changes["hidden_states"] = tuple(torch.cat(layer, dim=1) for layer in zip(*states, strict=True))
        if weights[0] and weights[0][0] is not None:
            changes["attentions"] = tuple(map(_joined_weights, zip(*weights, strict=True)))
        return rebuilt(outputs, **changes)


def _agrees_with_single_steps(
    attempt: Callable[[Inputs, int], Any], restore: Callable[[], None], inputs: Inputs, dtype: torch.dtype
) -> bool:
    """The first few new tokens must give the same logits together as one by one."""
    count, results = min(tokens_of(inputs).shape[1], _PROBED), []
    for size in (count, 1):
        outputs = attempt(_piece(inputs, 0, count), size)
        results.append(outputs.logits[:, -1].float())
        restore()
    together, apart = results
    return bool((together - apart).abs().max() <= max(4 * torch.finfo(dtype).eps, 1e-4) * apart.abs().max())


def _joined_weights(pieces: tuple[torch.Tensor, ...]) -> torch.Tensor:
    width = max(piece.shape[-1] for piece in pieces)
    return torch.cat([torch.nn.functional.pad(piece, (0, width - piece.shape[-1])) for piece in pieces], dim=-2)

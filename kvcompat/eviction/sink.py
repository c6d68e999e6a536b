"""StreamingLLM's cache: the first tokens, and a window of the latest (Xiao et al., arXiv:2309.17453).

Attention depends only on the distance between a query and a key. So the window's keys keep the positions that they had
in the text, in a ring that is never rotated again, and the few sinks are moved up to stand just before it.
"""

from collections.abc import Sequence
from typing import Any

import torch

from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.eviction import unpatched
from kvcompat.eviction.attention import HIDDEN, Scoring, blocks, by_query, for_product, mix, score, weigh
from kvcompat.eviction.bounded import BoundedCache, check_size
from kvcompat.eviction.feed import Feed
from kvcompat.eviction.rotation import Rotation, check_static
from kvcompat.eviction.storage import Storage, by_channel, by_token
from kvcompat.host.cache import HOST_SINK_CACHES, Pair
from kvcompat.patching import process

_OLD_STEPS = ("_get_rerotation_cos_sin", "_apply_key_rotary_pos_emb", "_rotate_half")


class SinkCache(BoundedCache, *HOST_SINK_CACHES):  # type: ignore[misc]
    """Each token sees the first `num_sink_tokens` and the latest ones: `window_length` in all, itself included.

    Positions are those inside the cache. It needs `kvcompat.patch(model)` or `kvcompat.install()`, or else the model's
    `config`.
    """

    def __init__(self, window_length: int, num_sink_tokens: int, config: Any = None) -> None:
        BoundedCache.__init__(self)
        self.num_sink_tokens = check_size("num_sink_tokens", num_sink_tokens, 0)
        self.window_length = check_size(
            "window_length, which counts the sinks and the current token,", window_length, self.num_sink_tokens + 1
        )
        self.config = config
        if config is not None:
            unpatched.check_config(self, config)

    @property
    def budget(self) -> int:
        return self.window_length

    @property
    def _settings(self) -> dict[str, Any]:
        return {"window_length": self.window_length, "num_sink_tokens": self.num_sink_tokens}

    @property
    def _ring(self) -> int:
        return self.window_length - self.num_sink_tokens

    def check_model(self, kind: str | None, window: int | None) -> None:
        for name in _OLD_STEPS:
            if users_method(self, name):
                raise CompatError(
                    f"{type(self).__name__} overrides {name}, which was part of rotating the whole window on every "
                    "step. This SinkCache does not do that, so the override would not run. Remove it."
                )
        if kind is None:
            raise CompatError(
                "SinkCache needs rotary positions, and this model has learned ones or ALiBi. Use H2OCache."
            )
        check_static(kind, "SinkCache")
        if window is not None and window < self.window_length:
            raise CompatError(
                f"This model's sliding_window of {window} tokens would hide the sinks of a window_length of "
                f"{self.window_length}. Choose {window} or less."
            )

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor) -> Storage:
        room = by_channel if process.is_installed else by_token  # the model's own sdpa is slow on the first
        return Storage(keys=room(keys), values=room(values), sinks=by_token(keys, self.num_sink_tokens))

    def _can_go_back(self, count: int, peak: int) -> bool:
        # The last token took the slot of one that its replacement would not see either.
        return peak <= self.window_length or count == peak - 1

    def _slot(self, position: int) -> int:
        sinks = self.num_sink_tokens
        return position if position < sinks else sinks + (position - sinks) % self._ring

    def _ring_slots(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        sinks = self.num_sink_tokens
        return sinks + torch.arange(start - sinks, max(start, stop) - sinks, device=device) % self._ring

    def _latest(self, storage: Storage, count: int, most: int) -> Pair:
        """The last `most` of `count` tokens, as far as they are in the ring, oldest first."""
        ring = self._ring_slots(max(self.num_sink_tokens, count - most), count, storage.keys.device)
        return storage.keys[:, :, ring], storage.values[:, :, ring]

    def _evicted_at(self, feed: Feed, device: torch.device, sign: int = 1) -> Rotation:
        """Rotates each new token's share by the number of tokens that it no longer sees."""
        rotary = feed.rotary
        assert rotary is not None
        return feed.once(
            ("evicted", sign),
            device,
            lambda: rotary.onward(sign * (feed.positions + 1 - self.window_length).clamp(min=0), device),
        )

    @property
    def _steps_from(self) -> int:  # type: ignore[override]
        return self.num_sink_tokens

    def _store_one(self, storage: Storage, key: torch.Tensor, value: torch.Tensor, feed: Feed) -> Pair:
        """Returns all that the token sees, in the ring's order."""
        keys, values, device = storage.keys, storage.values, key.device
        if feed.fewest == feed.most:
            slot = self._slot(feed.most)
            keys.narrow(2, slot, 1).copy_(key)
            values.narrow(2, slot, 1).copy_(value)
        else:
            where = feed.per_row("slot", device, self._slot)[..., None].expand_as(key)
            keys.scatter_(2, where, key.to(keys.dtype))
            values.scatter_(2, where, value)
        if self.num_sink_tokens:
            keys.narrow(2, 0, self.num_sink_tokens).copy_(self._evicted_at(feed, device)(storage.sinks))
        used = min(feed.most + 1, self.window_length)
        return (keys, values) if used == keys.shape[2] else (keys[:, :, :used], values[:, :, :used])

    def _store_many(self, storage: Storage, keys: torch.Tensor, values: torch.Tensor, count: int) -> None:
        end = count + keys.shape[2]
        if (sinks := min(self.num_sink_tokens, end) - count) > 0:
            storage.sinks[:, :, count : count + sinks] = keys[:, :, :sinks]
            storage.values[:, :, count : count + sinks] = values[:, :, :sinks]
        start = max(count, self.num_sink_tokens, end - self._ring)
        ring = self._ring_slots(start, end, keys.device)
        storage.keys[:, :, ring], storage.values[:, :, ring] = (
            keys[:, :, start - count :],
            values[:, :, start - count :],
        )

    def _step(self, storage: Storage, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        query, key, value = qkv
        turn = feed.turn(query.device)
        keys, values = self._store_one(storage, turn(key), value, feed)
        scores = score(turn(query).mul_(scoring.scale), keys)
        if (unused := feed.unused(keys.shape[2], query.device)) is not None:
            scores.masked_fill_(unused, HIDDEN)
        return mix(weigh(scores), values, 1)

    def _read(self, storage: Storage, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        """Every token sees what it would have seen had it come alone."""
        queries, new_keys, new_values = qkv
        count, device, turn = feed.most, queries.device, feed.turn(queries.device)
        queries, new_keys = turn(queries).mul_(scoring.scale), turn(new_keys).to(new_keys.dtype)
        # One copy of the sinks cannot stand before every query's window, so here the queries move back to them.
        queries_in_cache = self._evicted_at(feed, device, -1)(queries)

        held = self._latest(storage, count, self._ring - 1)
        self._store_many(storage, new_keys, new_values, count)
        sinks, new_sinks = min(self.num_sink_tokens, count + feed.new), max(self.num_sink_tokens - count, 0)
        sink_keys, sink_values = storage.sinks[:, :, :sinks], storage.values[:, :, :sinks]
        keys, values = (
            for_product(torch.cat((old, new[:, :, new_sinks:]), 2))
            for old, new in zip(held, (new_keys, new_values), strict=True)
        )
        first = count + new_sinks - held[0].shape[2]  # the position of keys[0]

        mixed = torch.empty_like(queries)
        for block in blocks(feed.new):
            here = torch.arange(count + block.start, count + block.stop, device=device)[:, None]
            start, stop = max(count + block.start + 1 - self._ring, first), max(count + block.stop, first)
            near, distance = slice(start - first, stop - first), here - torch.arange(start, stop, device=device)
            scores = torch.cat(
                (score(queries_in_cache[:, :, block], sink_keys), score(queries[:, :, block], keys[:, :, near])), -1
            )
            is_hidden = torch.arange(sinks, device=device) > here, (distance < 0) | (distance >= self._ring)
            by_query(scores, len(here)).masked_fill_(torch.cat(is_hidden, -1), HIDDEN)
            weights = weigh(scores)
            mixed[:, :, block] = mix(weights[..., sinks:], values[:, :, near], len(here))
            mixed[:, :, block] += mix(weights[..., :sinks], sink_values, len(here))
        return mixed

    def _with_latest(self, storage: Storage, count: int, most: int) -> tuple[torch.Tensor, ...]:
        """The sinks' keys, the latest keys, all their values, and how many tokens are missing between the two."""
        keys, values = self._latest(storage, count, most)
        sinks = min(count, self.num_sink_tokens)
        values = torch.cat((storage.values[:, :, :sinks], values), 2)
        return storage.sinks[:, :, :sinks], keys, values, torch.tensor([[count - values.shape[2]]])

    def _in_order(self, storage: Storage, count: int, peak: int) -> Pair:
        assert self._rotary is not None
        was_cropped = self.window_length < peak > count
        sinks, keys, values, missing = self._with_latest(storage, count, self._ring - was_cropped)
        keys = self._rotary.onward(-missing, keys.device)(keys).to(keys.dtype)
        return torch.cat((sinks, keys), 2), values

    # For a model that runs its own attention.

    def _kept_beside(self, new: int, count: int) -> int:
        """The model gives all new tokens the same keys, so room is made for all of them first."""
        return min(count, max(self.window_length - new, self.num_sink_tokens))

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        is_counted = layer_idx and self._layers_to_come > 0
        return self._kept_beside(new_seq_length, self.seen - new_seq_length if is_counted else self.seen)

    def get_mask_sizes(self, query: Any, layer_idx: int = 0) -> tuple[int, int]:
        new = query if isinstance(query, int) else len(query)
        kept = self._kept_beside(new, self.seen)
        return kept + new, self.seen - kept

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.seen

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Pair:
        """Store rotated keys and their values, and return those that the new tokens attend to."""
        if layer_idx == 0:
            self._call = unpatched.UnpatchedCall.find(self, key_states)
            self.begin(self._call.feed, self._call.depth, key_states)
        pair = self._update(self._call, layer_idx, key_states.detach(), value_states.detach())
        self._layers_to_come -= 1
        keys, values = map(unpatched.without_gradient, pair)
        return keys, values

    @torch.inference_mode()
    def _update(
        self, call: unpatched.UnpatchedCall, index: int, new_keys: torch.Tensor, new_values: torch.Tensor
    ) -> Pair:
        feed, storage, device = call.feed, self._slots_for(index, new_keys, new_values), new_keys.device
        exact_keys = call.undo_offset(new_keys)
        if self._is_step(feed):
            keys, values = self._store_one(storage, exact_keys, new_values, feed)
            return call.add_offset(keys), values
        assert feed.rotary is not None
        sinks, keys, values, missing = self._with_latest(storage, feed.most, max(self._ring - feed.new, 0))
        self._store_many(storage, exact_keys, new_values, feed.most)
        keys = torch.cat((feed.rotary.onward(missing, device)(sinks).to(keys.dtype), keys), 2)
        return torch.cat((call.add_offset(keys), new_keys), 2), torch.cat((values, new_values), 2)

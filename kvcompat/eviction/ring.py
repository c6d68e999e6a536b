"""How a SinkCache stores tokens and attends to them.

Attention depends only on the distance between a query and a key. The model gives both at their positions in the cache,
and they are turned on to those in the text. So the window is a ring that is never rotated again, and only the few sinks
are moved up to stand just before it.
"""

from typing import NamedTuple

import torch

from kvcompat.eviction.architecture import Placed
from kvcompat.eviction.attention import (
    Scoring,
    as_columns,
    as_rows,
    blocks,
    by_query,
    cast,
    hide,
    mix,
    score,
    weigh,
)
from kvcompat.eviction.storage import Group, Storage, put
from kvcompat.eviction.tally import Feed
from kvcompat.host.cache import Pair
from kvcompat.ops.masks import future


class Ring(NamedTuple):
    sinks: int
    #: How many slots follow the sinks'.
    size: int

    def slots(self, places: torch.Tensor) -> torch.Tensor:
        """Of the tokens at these places in the text."""
        return places.minimum((places - self.sinks) % self.size + self.sinks)

    def evicted(self, places: torch.Tensor) -> torch.Tensor:
        """How many earlier tokens each of them does not see."""
        return (places - (self.sinks + self.size - 1)).clamp_(min=0)

    def _slots_between(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        return self.slots(torch.arange(start, max(start, stop), device=device))

    def held(self, storage: Storage, count: int, most: int) -> Pair:
        """Copies of the sinks and of at most that many later tokens, oldest first."""
        sinks = min(count, self.sinks)
        latest = self._slots_between(max(self.sinks, count - most), count, storage.keys.device)
        return (
            torch.cat((storage.sinks[:, :, :sinks], storage.keys[:, :, latest]), 2),
            torch.cat((storage.values[:, :, :sinks], storage.values[:, :, latest]), 2),
        )

    def store(self, storage: Storage, keys: torch.Tensor, values: torch.Tensor, count: int) -> None:
        """New tokens, at their positions in the text."""
        end = count + keys.shape[2]
        if (sinks := min(self.sinks, end) - count) > 0:
            for tensor, new in ((storage.sinks, keys), (storage.keys, keys), (storage.values, values)):
                tensor[:, :, count : count + sinks] = new[:, :, :sinks]
        start = max(count, self.sinks, end - self.size)
        slots = self._slots_between(start, end, keys.device)
        for tensor, new in ((storage.keys, keys), (storage.values, values)):
            tensor[:, :, slots] = new[:, :, start - count :]

    def read(
        self, storage: Storage, layer: Placed, qkv: list[torch.Tensor], count: int, scoring: Scoring, out: torch.Tensor
    ) -> None:
        """Every token sees what it would have seen had it come alone."""
        queries, new_keys, new_values = qkv
        new, device = queries.shape[2], queries.device
        places = torch.arange(count, count + new, device=device)
        evicted, turn = self.evicted(places), None
        if layer.rotor is not None:
            queries, new_keys = layer.rotor.without_gains(queries, new_keys)
            if count + new > self.sinks + self.size:
                turn = layer.rotor.by(evicted[None])
                new_keys = cast(turn(new_keys), new_keys)
        moved = queries if turn is None else turn(queries)

        old = self.held(storage, count, self.size - 1)
        self.store(storage, new_keys, new_values, count)
        keys, values = as_columns(torch.cat((old[0], new_keys), 2)), as_rows(torch.cat((old[1], new_values), 2))
        sink_keys, sink_values = as_columns(storage.sinks), as_rows(storage.values[:, :, : self.sinks])
        first, reach = old[0].shape[2], min(self.size, layer.window or self.size)
        for block in blocks(new):
            length, stop = block.stop - block.start, first + block.stop
            sinks, lag = min(self.sinks, stop), first + block.start + 1 - reach - self.sinks
            # The sinks take the columns of tokens that have left the window, so that one product serves both.
            columns = slice(max(lag, 0), stop)
            scores = score(moved[:, :, block], keys[:, :, columns], scoring)
            if sinks and (lag > 0 or turn is not None):
                scores[..., :sinks] = score(queries[:, :, block], sink_keys[:, :, :sinks], scoring)
                values[:, columns][:, :sinks] = sink_values[:, :sinks]
            each = by_query(scores, new_keys, length)
            hide(each[..., -length:], future(length, 0, device))
            if lag + length > 1:
                oldest = each[..., sinks : sinks + length]
                hide(oldest, torch.ones(oldest.shape[3:], dtype=torch.bool, device=device).tril_(min(lag, 0) - 1))
            if layer.window is not None:
                distances = (places - evicted)[block, None] - torch.arange(sinks, device=device)
                hide(each[..., :sinks], distances >= layer.window)
            out[:, block] = mix(weigh(scores, scoring, length), values[:, columns], new_values, length)


class RingStep:
    """One token for each row, in the layers of a group."""

    def __init__(self, ring: Ring, group: Group, feed: Feed) -> None:
        self.group, self.done, self.rotor = group, 0, group.layer.rotor
        keys, values = group.storages[0].keys, group.storages[0].values
        device, length = keys.device, ring.sinks + ring.size
        count, width = feed.before.to(device), min(feed.most + 1, length)
        self.width = None if width == keys.shape[2] else width
        self.is_real = None if feed.is_real is None else feed.is_real.to(device)[..., None, None]

        written = slot = ring.slots(count)
        self.turn = self.is_sink = None
        if self.rotor is not None and feed.most >= length:
            self.turn = self.rotor.by(ring.evicted(count))
            written = torch.cat((torch.arange(ring.sinks, device=device).expand(len(slot), -1), slot), 1)
        if feed.fewest < ring.sinks:
            is_sink = (torch.arange(ring.sinks, device=device) == count)[:, None, :, None]
            self.is_sink = is_sink if self.is_real is None else is_sink & self.is_real
        self.key_slots = written[:, None, :, None].expand(-1, keys.shape[1], -1, keys.shape[3])
        self.value_slots = slot[:, None, :, None].expand(-1, keys.shape[1], -1, values.shape[3])

        window, self.is_hidden = group.layer.window or width, None
        slides = window < width
        if slides or feed.fewest + 1 < width:
            slots = torch.arange(width, device=device)
            is_hidden = slots > count
            if slides:
                to_sinks = count.clamp(max=length - 1) - slots
                is_hidden |= to_sinks.where(slots < ring.sinks, (count - slots) % ring.size) >= window
            self.is_hidden = is_hidden[:, None, None, None]

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        index, storage = self.done, self.group.storages[self.done]
        self.done += 1
        if self.rotor is not None:
            query, key = self.rotor.without_gains(query, key)
        if self.is_sink is not None:
            storage.sinks.copy_(key.where(self.is_sink, storage.sinks))
        if self.turn is not None:  # all three at once
            batch, heads, written, size = self.key_slots.shape
            every = torch.cat((storage.sinks, key, query.reshape(batch, heads, -1, size)), 2)
            if index == 0:
                self.turn, self.sizes = self.turn.fitted(every), (written, every.shape[2] - written)
            key, query = cast(self.turn(every), key).split_with_sizes(self.sizes, 2)
        put(storage.keys, self.key_slots, key, self.is_real)
        put(storage.values, self.value_slots, value, self.is_real)
        columns, rows = self.group.operands(index, self.width)
        scores = score(query, columns, scoring)
        if self.is_hidden is not None:
            hide(by_query(scores, value, 1), self.is_hidden)
        return mix(weigh(scores, scoring, 1), rows, value, 1)

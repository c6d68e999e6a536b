"""How an H2OCache stores tokens and attends to them.

A layer has one slot more than the budget, since a token attends to all that is kept and to itself. The token that loses
is chosen when its slot is needed, and is never seen again.
"""

from typing import Any, NamedTuple

import torch

from kvcompat.eviction import rolling
from kvcompat.eviction.architecture import Placed
from kvcompat.eviction.attention import (
    Scoring,
    as_columns,
    as_rows,
    blocks,
    by_query,
    hide,
    mix,
    score,
    weigh,
)
from kvcompat.eviction.rotation import Rotor
from kvcompat.eviction.storage import Group, Storage, gather, put
from kvcompat.eviction.tally import Feed
from kvcompat.ops.masks import future

# More than any sum of attention.
_RECENT = 1e30


class Hitters(NamedTuple):
    budget: int
    recent: int
    is_rolling: bool

    def rotor(self, layer: Placed) -> Rotor | None:
        """If the layer's keys move."""
        return layer.rotor if self.is_rolling else None

    def claims(self, scores: torch.Tensor, order: torch.Tensor, end: Any, window: int | None) -> torch.Tensor:
        """Each token's claim to stay, where `end` is one past the latest order."""
        if window is not None and not self.is_rolling:  # the model will not look at it again
            scores = scores.masked_fill(order <= end - window, -torch.inf)
        # Sums are quicker than masks. A recent token outside the model's window is worth nothing either way.
        return scores.add((order - (end - self.recent - 1)).clamp_(0, 1), alpha=_RECENT)

    def weakest(self, scores: torch.Tensor, order: torch.Tensor, count: Any, window: int | None) -> torch.Tensor:
        """The slot of the token that has lost, where all slots are taken."""
        return self.claims(scores, order, self.budget + 1 if self.is_rolling else count, window).argmin(-1, True)

    def kept(self, storage: Storage, count: int, window: int | None) -> torch.Tensor:
        """The slots of the tokens that the next one will see, oldest first."""
        order = storage.order[..., :count]
        if count <= self.budget:
            return order.argsort(-1)
        return order.scatter(2, self.weakest(storage.scores, order, count, window), -1).argsort(-1)[..., 1:]

    def read(
        self, storage: Storage, layer: Placed, qkv: list[torch.Tensor], count: int, scoring: Scoring, out: torch.Tensor
    ) -> None:
        """The new tokens see all that is kept and all of one another. Eviction comes after the last."""
        queries, new_keys, new_values = qkv
        new, device, rotor = queries.shape[2], queries.device, self.rotor(layer)
        kept = self.kept(storage, count, layer.window)
        old, held = storage.map(lambda tensor: gather(tensor, kept)), kept.shape[2]
        end = (held if self.is_rolling else count) + new
        here = torch.arange(end - new, end, dtype=torch.int, device=device)
        if self.is_rolling:
            old.order[:] = torch.arange(held, device=device)
        old_keys, to_store = old.keys, new_keys
        if rotor is not None:
            queries, new_keys = rotor.without_gains(queries, new_keys)
            old_keys = rolling.unpacked(old.keys, rotor, old.order[0, :1] - self.budget)
            to_store = rolling.packed(new_keys, rotor, self.budget - here[None])
        every = Storage(
            keys=torch.cat((old.keys, to_store), 2),
            values=torch.cat((old.values, new_values), 2),
            scores=torch.nn.functional.pad(old.scores, (0, new)),
            order=torch.cat((old.order, here.expand(*kept.shape[:2], -1)), 2),
        )
        keys = as_columns(every.keys if rotor is None else torch.cat((old_keys, new_keys), 2))
        values, order = as_rows(every.values), every.order[:, :, None, None]

        for block in blocks(new):
            length, stop = block.stop - block.start, held + block.stop
            scores = score(queries[:, :, block], keys[:, :, :stop], scoring)
            each = by_query(scores, new_keys, length)
            if layer.alibi is not None:
                each += layer.bias(here[block, None], order[..., :stop])
            if layer.window is not None and end > layer.window:
                hide(each, order[..., :stop] <= here[block, None] - layer.window)
            hide(each[..., -length:], future(length, 0, device))
            weights = weigh(scores, scoring, length)
            every.scores[..., :stop] += weights.sum(1).view(*new_keys.shape[:2], -1)
            out[:, block] = mix(weights, values[:, :stop], new_values, length)

        used = min(held + new, self.budget + 1)
        stay = self.claims(every.scores, every.order, end, layer.window).topk(used).indices.sort().values
        for name, tensor in vars(every).items():
            vars(storage)[name][:, :, :used] = gather(tensor, stay)
        if self.is_rolling:
            storage.order[..., :used] = torch.arange(used, device=device)


class HittersStep:
    """One token for each row, in the layers of a group. Their slots are chosen, and their scores added, at once."""

    def __init__(self, hitters: Hitters, group: Group, feed: Feed) -> None:
        self.group, layer, budget = group, group.layer, hitters.budget
        keys, values = group.storages[0].keys, group.storages[0].values
        device, width = keys.device, min(feed.most, budget) + 1
        self.width = None if width == keys.shape[2] else width
        self.scores, order = group.scores[..., :width], group.order[..., :width]
        self.weights: list[torch.Tensor] = []
        is_real = None if feed.is_real is None else feed.is_real.to(device)[..., None]
        self.is_real = None if is_real is None else is_real[..., None]

        count = feed.before.to(device)[..., None]
        here = count.clamp(max=budget) if hitters.is_rolling else count
        slot = count.expand(*order.shape[:3], 1)
        if feed.most > budget:
            weakest, is_full = hitters.weakest(self.scores, order, count, layer.window), count > budget
            if hitters.is_rolling:
                moves_up = (order - order.gather(3, weakest)).clamp_(0, 1)
                order -= moves_up.mul_(is_full if is_real is None else is_full & is_real)
            slot = weakest.where(is_full, count)
        for tensor, entry in ((self.scores, self.scores.new_zeros(())), (order, here.int())):
            entry = entry.expand_as(slot) if is_real is None else entry.where(is_real, tensor.gather(3, slot))
            tensor.scatter_(3, slot, entry)
        self.key_slots, self.value_slots = (
            slot[..., None].expand(-1, -1, -1, -1, tensor.shape[3]).unbind() for tensor in (keys, values)
        )

        rotor, to_last = hitters.rotor(layer), None if feed.fewest >= budget else budget - here[..., 0]
        self.roller = None if rotor is None else rolling.Roller(rotor, group.phases, order, to_last)
        order, here = order[:, :, :, None, None], here[..., None, None]
        self.bias = None if layer.alibi is None else layer.bias(here, order).unbind()
        is_hidden = torch.arange(width, device=device) > count[..., None, None] if feed.fewest + 1 < width else None
        if layer.window is not None and feed.most >= layer.window:
            is_old = order <= here - layer.window
            is_hidden = is_old if is_hidden is None else is_old | is_hidden
        self.is_hidden = None if is_hidden is None else is_hidden.expand_as(order).unbind()

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        index = len(self.weights)
        storage = self.group.storages[index]
        if self.roller is not None:
            query, key = self.roller.packed(query, key)
        put(storage.keys, self.key_slots[index], key, self.is_real)
        put(storage.values, self.value_slots[index], value, self.is_real)
        columns, rows = self.group.operands(index, self.width)
        scores = score(query, columns if self.roller is None else self.roller.in_place(columns, index), scoring)
        if self.bias is not None:
            by_query(scores, value, 1).add_(self.bias[index])
        if self.is_hidden is not None:
            hide(by_query(scores, value, 1), self.is_hidden[index])
        self.weights.append(weights := weigh(scores, scoring, 1))
        if index + 1 == len(self.key_slots):
            gained = torch.stack(self.weights).sum(2).view_as(self.scores)
            self.scores += gained if self.is_real is None else gained.where(self.is_real[..., 0], 0)
        return mix(weights, rows, value, 1)

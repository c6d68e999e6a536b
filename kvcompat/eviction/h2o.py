"""H2O's cache: the latest tokens, and those that have had the most attention (Zhang et al., arXiv:2306.14048).

A layer has one slot more than the budget, since a token attends to all that is kept and to itself. The token that loses
is chosen when its slot is needed, and is never seen again.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction.attention import HIDDEN, Scoring, blocks, by_query, cast, for_product, mix, score, weigh
from kvcompat.eviction.bounded import BoundedCache, check_size
from kvcompat.eviction.feed import Feed
from kvcompat.eviction.rolling import Phases, paired, unpaired
from kvcompat.eviction.rotation import check_static
from kvcompat.eviction.storage import Storage, by_channel, by_token, gather
from kvcompat.host.cache import Pair
from kvcompat.ops.masks import future

# More than any sum of attention.
_RECENT = 1e30


class H2OCache(BoundedCache):
    """Each key head keeps its last `recent_size` tokens, and the `heavy_size` others with the most attention so far.

    Tokens keep their positions in the text or, with `rolling`, take those inside the cache. It needs
    `kvcompat.patch(model)`.
    """

    _spare_slots = 1

    def __init__(self, heavy_size: int, recent_size: int, rolling: bool = False) -> None:
        super().__init__()
        self.heavy_size = check_size("heavy_size", heavy_size, 0)
        self.recent_size = check_size("recent_size", recent_size, 0)
        check_size("heavy_size + recent_size", self.budget, 1)
        if not isinstance(rolling, bool):
            raise CompatError(f"rolling must be True or False, not a {type(rolling).__name__}.")
        self.rolling = rolling

    @property
    def budget(self) -> int:
        return self.heavy_size + self.recent_size

    @property
    def takes_positions(self) -> bool:  # type: ignore[override]
        return not self.rolling

    @property
    def _settings(self) -> dict[str, Any]:
        return {"heavy_size": self.heavy_size, "recent_size": self.recent_size, "rolling": self.rolling}

    def check_model(self, kind: str | None, window: int | None) -> None:
        if self.rolling and kind is None:
            raise CompatError("rolling=True needs rotary positions, and this model has learned ones or ALiBi.")
        if self.rolling and kind:
            check_static(kind, "H2OCache with rolling=True")

    def refuse_unpatched(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.needs_patch("has to see the attention scores")

    update = get_mask_sizes = refuse_unpatched

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        return self._stored

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor) -> Storage:
        numbers = by_token(keys[..., 0])
        room = by_token if self.rolling else by_channel
        return Storage(keys=room(keys), values=by_channel(values), scores=numbers.float(), order=numbers.int())

    def _can_go_back(self, count: int, peak: int) -> bool:
        return False  # the scores hold the attention of the later tokens

    def _next_order(self, count: int) -> int:
        return min(count, self.budget) if self.rolling else count

    def _claims(self, scores: torch.Tensor, order: torch.Tensor, end: Any, window: int | None) -> torch.Tensor:
        """Each token's claim to stay, where `end` is one past the latest order."""
        if window is not None and not self.rolling:  # the model will not look at it again
            scores = scores.masked_fill(order <= end - window, HIDDEN)
        # Sums are quicker than masks. A recent token outside the model's window is worth nothing either way.
        return scores.add((order - (end - self.recent_size - 1)).clamp_(0, 1), alpha=_RECENT)

    def _kept(self, storage: Storage, count: int, window: int | None) -> torch.Tensor:
        """The slots of the tokens that the next one will see, oldest first."""
        scores, order = storage.scores[..., :count], storage.order[..., :count]
        if count <= self.budget:
            return order.argsort(-1)
        claims = self._claims(scores, order, self._next_order(count - 1) + 1, window)
        kept = claims.topk(self.budget, sorted=False).indices
        return kept.gather(2, order.gather(2, kept).argsort(-1))

    def _clear(self) -> None:
        super()._clear()
        self._phases: dict[torch.device, Phases] = {}

    def _phases_in_cache(self, feed: Feed, like: torch.Tensor) -> Phases:
        if like.device not in self._phases:
            self._phases[like.device] = Phases.of(feed, self.budget + 1, like)
        return self._phases[like.device]

    def _take_slot(self, storage: Storage, feed: Feed, window: int | None) -> torch.Tensor:
        """Where each head puts the new token, as [batch, heads, 1]: in its next empty slot, or over its weakest."""
        device = storage.keys.device
        count = feed.per_row("count", device, int)
        if feed.most <= self.budget:
            return count.expand(-1, storage.keys.shape[1], -1)
        end = self.budget + 1 if self.rolling else feed.most if feed.fewest == feed.most else count
        slot = self._claims(storage.scores, storage.order, end, window).argmin(-1, keepdim=True)
        if self.rolling:
            moves_up = (storage.order - storage.order.gather(2, slot)).clamp_(0, 1)
            storage.order -= moves_up if feed.fewest > self.budget else moves_up * (count > self.budget)
        return slot if feed.fewest > self.budget else slot.where(count > self.budget, count)

    def _step(self, storage: Storage, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        query, key, value = qkv
        device, used = query.device, min(feed.most, self.budget) + 1
        if self.rolling:
            query, key = paired(query, feed), paired(key, feed)
        elif feed.rotary is not None:
            turn = feed.turn(device)
            query, key = turn(query), cast(turn(key), key)
        query = query * scoring.scale
        if scoring.window is not None and feed.most < scoring.window:
            scoring = scoring._replace(window=None)

        slot, here = self._take_slot(storage, feed, scoring.window), feed.per_row("order", device, self._next_order)
        where = slot[..., None].expand_as(key)
        storage.keys.scatter_(2, where, key)
        storage.values.scatter_(2, where, value)
        storage.scores.scatter_(2, slot, 0.0)
        storage.order.scatter_(2, slot, feed.once("entry", device, lambda: here.int().expand_as(slot)))
        if used < storage.keys.shape[2]:
            storage = storage.map(lambda tensor: tensor[:, :, :used])

        keys = storage.keys
        if self.rolling:
            phases = self._phases_in_cache(feed, keys)
            query = feed.once("here", device, lambda: phases.at(here)).turn(query)
            keys = phases.turn_each(keys, storage.order, feed)
        scores = score(query, keys)
        _add_bias(scores, here, storage.order, scoring)
        if (unused := feed.unused(used, device)) is not None:
            scores.masked_fill_(unused, HIDDEN)
        weights = weigh(scores)
        storage.scores += weights.sum(2)
        return mix(weights, storage.values, 1)

    def _read(self, storage: Storage, qkv: Sequence[torch.Tensor], feed: Feed, scoring: Scoring) -> torch.Tensor:
        """The new tokens see all that is kept and all of one another. Eviction comes after the last."""
        queries, keys, values = qkv
        count, device = feed.most, queries.device
        if self.rolling:
            queries, keys = paired(queries, feed), paired(keys, feed)
        elif feed.rotary is not None:
            turn = feed.turn(device)
            queries, keys = turn(queries), turn(keys).to(keys.dtype)

        kept = self._kept(storage, count, scoring.window)
        old, start = storage.map(lambda tensor: gather(tensor, kept)), self._next_order(count)
        held, end = kept.shape[2], start + feed.new
        here = torch.arange(start, end, dtype=torch.int, device=device)[None, None]
        every = Storage(
            keys=torch.cat((old.keys, keys), 2),
            values=torch.cat((old.values, values), 2),
            scores=torch.nn.functional.pad(old.scores, (0, feed.new)),
            order=torch.cat((old.order, here.expand(*kept.shape[:2], -1)), 2),
        )
        keys, values = every.keys, for_product(every.values)
        if self.rolling:
            every.order[:] = torch.arange(end, device=device)
            phases = feed.once("phases", device, lambda: Phases.of(feed, end, every.keys))
            queries, keys = phases.at(here).turn(queries), phases.turn(keys)
        queries, keys = queries * scoring.scale, for_product(keys)

        mixed = torch.empty_like(queries)
        for block in blocks(feed.new):
            new, stop = block.stop - block.start, held + block.stop
            scores = score(queries[:, :, block], keys[:, :, :stop])
            _add_bias(scores, here[..., block], every.order[..., :stop], scoring)
            by_query(scores, new)[..., -new:].masked_fill_(future(new, 0, device), HIDDEN)
            weights = weigh(scores)
            every.scores[..., :stop] += weights.sum(2)
            mixed[:, :, block] = mix(weights, values[:, :, :stop], new)

        used = min(held + feed.new, self.budget + 1)
        stay = self._claims(every.scores, every.order, end, scoring.window).topk(used).indices.sort().values
        for name, tensor in vars(every).items():
            vars(storage)[name][:, :, :used] = gather(tensor, stay)
        if self.rolling:
            storage.order[..., :used] = torch.arange(used, device=device)
        return mixed

    def _in_order(self, storage: Storage, count: int, peak: int) -> Pair:
        kept = self._kept(storage, count, None)
        keys = gather(storage.keys, kept)
        if self.rolling:
            assert self._rotary is not None
            keys = unpaired(keys, self._rotary)
        return keys, gather(storage.values, kept)


def _add_bias(scores: torch.Tensor, here: torch.Tensor, order: torch.Tensor, scoring: Scoring) -> None:
    """What the model itself does with distance. `here` is the queries' order, [batch or 1, 1, new]."""
    if scoring.window is None and scoring.slopes is None:
        return
    scores, order = by_query(scores, here.shape[2]), order[:, :, None, None]
    if scoring.slopes is not None:
        slopes = scoring.slopes.to(scores.device).view(*scores.shape[1:3], 1, 1)
        scores += (slopes * order).to(scores.dtype) * scoring.scale
    if scoring.window is not None:
        scores.masked_fill_(order <= here[:, :, None, :, None] - scoring.window, HIDDEN)

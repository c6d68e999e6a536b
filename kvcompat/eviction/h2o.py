"""H2O's cache: the latest tokens, and those that have had the most attention (Zhang et al., arXiv:2306.14048)."""

from typing import Any, NoReturn

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction import rolling, saving
from kvcompat.eviction.architecture import Architecture, Layer, Placed
from kvcompat.eviction.bounded import BoundedCache, check_size
from kvcompat.eviction.hitters import Hitters, HittersStep
from kvcompat.eviction.storage import Group, Storage, by_channel, by_token, gather
from kvcompat.eviction.tally import Feed
from kvcompat.host.cache import Pair, allow_loading


class H2OCache(BoundedCache):
    """Each key head keeps its last `recent_size` tokens, and the `heavy_size` others with the most attention so far.

    Tokens keep their positions in the text or, with `rolling`, take those inside the cache. It needs
    `kvcompat.patch(model)`.
    """

    _spare_slots = 1

    def __init__(self, heavy_size: int, recent_size: int, rolling: bool = False) -> None:
        if not isinstance(rolling, bool):
            raise CompatError(f"rolling must be True or False, not a {type(rolling).__name__}.")
        self.heavy_size = check_size("heavy_size", heavy_size, 0)
        self.recent_size = check_size("recent_size", recent_size, 0)
        self.rolling = rolling
        check_size("heavy_size + recent_size", self.budget, 1)
        super().__init__()

    @property
    def budget(self) -> int:
        return self.heavy_size + self.recent_size

    @property
    def takes_positions(self) -> bool:  # type: ignore[override]
        return not self.rolling

    @property
    def _settings(self) -> dict[str, Any]:
        return {"heavy_size": self.heavy_size, "recent_size": self.recent_size, "rolling": self.rolling}

    @property
    def _hitters(self) -> Hitters:
        return Hitters(self.budget, self.recent_size, self.rolling)

    def check_model(self, architecture: Architecture) -> None:
        if self.rolling and architecture.obstacle:
            raise CompatError(
                f"rolling=True moves tokens to other positions, but {architecture.obstacle}. Leave it out."
            )

    def refuse_unpatched(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.needs_patch("has to see the attention scores")

    update = get_mask_sizes = refuse_unpatched

    def get_usable_length(self, new_seq_length: int, layer_idx: int | None = 0) -> int:
        return self._stored

    def positions(self, feed: Feed) -> torch.Tensor:
        return (feed._replace(before=feed.before.clamp(max=self.budget)) if self.rolling else feed).places

    def last_position(self, feed: Feed) -> int:
        return min(feed.most, self.budget) + feed.new - 1 if self.rolling else feed.longest - 1

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor, layer: Layer, slots: int) -> Storage:
        numbers = by_token(keys[..., 0], slots)
        room = by_token if self.rolling and layer.rotation else by_channel
        return Storage(
            keys=room(keys, slots), values=by_channel(values, slots), scores=numbers.float(), order=numbers.int()
        )

    def _prepare(self, group: Group) -> None:
        group.stack("scores")
        group.stack("order")
        if (rotor := self._hitters.rotor(group.layer)) is not None:
            group.phases = rolling.phases(rotor, group.order.shape[3], self.budget)

    def _step(self, group: Group, feed: Feed) -> HittersStep:
        return HittersStep(self._hitters, group, feed)

    def _read(self, *args: Any, **kwargs: Any) -> None:
        self._hitters.read(*args, **kwargs)

    def _can_go_back(self, count: int, peak: int) -> bool:
        return False  # the scores hold the attention of the later tokens

    def _in_order(self, storage: Storage, layer: Placed, count: int, peak: int) -> Pair:
        kept = self._hitters.kept(storage, count, layer.window)
        keys = gather(storage.keys, kept)
        if (rotor := self._hitters.rotor(layer)) is not None:
            keys = rotor.with_gains(rolling.unpacked(keys, rotor, kept.new_full((1, 1), -self.budget))).to(keys.dtype)
        return keys, gather(storage.values, kept)


allow_loading(saving.restore, H2OCache)

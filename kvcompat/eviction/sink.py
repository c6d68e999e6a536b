"""StreamingLLM's cache: the first tokens, and a window of the latest (Xiao et al., arXiv:2309.17453)."""

from typing import Any

import torch

from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.eviction import saving, unpatched
from kvcompat.eviction.architecture import Architecture, Layer, Placed
from kvcompat.eviction.bounded import BoundedCache, check_size
from kvcompat.eviction.gradients import without_gradient
from kvcompat.eviction.ring import Ring, RingStep
from kvcompat.eviction.storage import Group, Storage, by_channel, by_token
from kvcompat.eviction.tally import Feed
from kvcompat.host.cache import HOST_SINK_CACHES, Pair, allow_loading
from kvcompat.patching import process

_OLD_STEPS = ("_get_rerotation_cos_sin", "_apply_key_rotary_pos_emb", "_rotate_half")


class SinkCache(BoundedCache, *HOST_SINK_CACHES):  # type: ignore[misc]
    """Each token sees the first `num_sink_tokens` and the latest ones: `window_length` in all, itself included.

    Positions are those inside the cache. It needs `kvcompat.patch(model)` or `kvcompat.install()`, or else the model's
    `config`.
    """

    config: Any = None

    def __init__(self, window_length: int, num_sink_tokens: int, config: Any = None) -> None:
        self.num_sink_tokens = check_size("num_sink_tokens", num_sink_tokens, 0)
        self.window_length = check_size(
            "window_length, which counts the sinks and the current token,", window_length, self.num_sink_tokens + 1
        )
        BoundedCache.__init__(self)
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
    def ring(self) -> Ring:
        return Ring(self.num_sink_tokens, self.window_length - self.num_sink_tokens)

    def check_model(self, architecture: Architecture) -> None:
        for name in _OLD_STEPS:
            if users_method(self, name):
                raise CompatError(
                    f"{type(self).__name__} overrides {name}, which was part of rotating the whole window on every "
                    "step. This SinkCache does not do that, so the override would not run. Remove it."
                )
        if architecture.obstacle:
            raise CompatError(f"SinkCache moves tokens to other positions, but {architecture.obstacle}. Use H2OCache.")
        self.check_window(max(layer.window or self.window_length for layer in architecture.layers))

    def check_window(self, window: int) -> None:
        if window < self.window_length:
            raise CompatError(
                f"This model's sliding_window of {window} tokens would hide the sinks of a window_length of "
                f"{self.window_length}. Choose {window} or less."
            )

    def positions(self, feed: Feed) -> torch.Tensor:
        return feed.places.clamp_(max=self.window_length - 1)

    def last_position(self, feed: Feed) -> int:
        return min(feed.longest, self.window_length) - 1

    def _allocate(self, keys: torch.Tensor, values: torch.Tensor, layer: Layer, slots: int) -> Storage:
        room = by_channel if process.is_installed else by_token  # the model's own sdpa is slow on the first
        return Storage(keys=room(keys, slots), values=room(values, slots), sinks=by_token(keys, self.num_sink_tokens))

    def _step(self, group: Group, feed: Feed) -> RingStep:
        return RingStep(self.ring, group, feed)

    def _read(self, *args: Any, **kwargs: Any) -> None:
        self.ring.read(*args, **kwargs)

    def _can_go_back(self, count: int, peak: int) -> bool:
        # The last token took the slot of one that its replacement would not see either.
        return peak <= self.window_length or count == peak - 1

    def _in_order(self, storage: Storage, layer: Placed, count: int, peak: int) -> Pair:
        was_cropped = self.window_length < peak > count
        keys, values = self.ring.held(storage, count, self.ring.size - was_cropped)
        if layer.rotor is not None:
            latest, missing = keys[:, :, self.num_sink_tokens :], count - keys.shape[2]
            latest.copy_(layer.rotor.by(torch.full((1, 1), -missing, device=keys.device))(latest))
            keys = layer.rotor.with_gains(keys).to(keys.dtype)
        return keys, values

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
            self._call = unpatched.UnpatchedCall(self, key_states)
        keys, values = self._call.update(layer_idx, key_states.detach(), value_states.detach())
        if not self._layers_to_come:
            del self._call
        return without_gradient(keys), without_gradient(values)


allow_loading(saving.restore, SinkCache)

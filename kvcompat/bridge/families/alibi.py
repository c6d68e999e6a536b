"""Bloom and MPT, which add a bias for distance to their scores, and whose masks were boolean."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.families.base import Family
from kvcompat.caches.pairs import Slot, is_pair
from kvcompat.eviction.architecture import Alibi
from kvcompat.history.releases import Release
from kvcompat.ops import masks
from kvcompat.ops.attention import split_heads


def _split_heads(self: Any, fused_qkv: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Queries, keys and values, each [batch, tokens, heads, size]."""
    return split_heads(fused_qkv, -1, 3 * self.head_dim).transpose(1, 2).chunk(3, -1)


class Mpt(Family):
    is_described = has_known_projections = True

    def project(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        fused, most = module.Wqkv(hidden), vars(module).get("clip_qkv")
        return (fused.clamp(-most, most) if most else fused).chunk(3, -1)

    def project_back(self, module: Any, merged: torch.Tensor) -> torch.Tensor:
        return module.out_proj(merged)

    def scale(self, module: Any, index: int, size: int) -> float:
        return module.softmax_scale

    def alibi(self, decoder: Any) -> Alibi:
        bias = decoder.build_mpt_alibi_tensor(decoder.num_heads, 2, device="cpu")
        return Alibi(tuple((bias[..., 1] - bias[..., 0]).flatten().tolist()))

    def takes_boolean_mask(self, release: Release) -> bool:
        return True

    def names(self) -> dict[str, Any]:
        return {"_make_causal_mask": masks.make_boolean_causal_mask, "_expand_mask": masks.expand_bloom_mask}


class Bloom(Mpt):
    unpacked_since = history.BLOOM_UNFOLDED

    def heads(self, module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return split_heads(module.query_key_value(hidden), -1, 3 * module.head_dim).chunk(3, -1)

    def results(self, module: Any, merged: torch.Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
        # With `slow_but_exact` it sums products with slices of the weight, and leaves out the bias.
        is_sliced = module.pretraining_tp > 1 and module.slow_but_exact
        output = merged @ module.dense.weight.T if is_sliced else module.dense(merged)
        return given["residual"] + output, *self.blank_results

    def scale(self, module: Any, index: int, size: int) -> float:
        return module.inv_norm_factor

    def alibi(self, decoder: Any) -> Alibi:
        two_tokens = torch.ones(1, 2, dtype=torch.long, device="cpu")
        bias = decoder.build_alibi_tensor(two_tokens, decoder.num_heads, torch.float32)
        return Alibi(tuple(bias[..., 1].flatten().tolist()))

    def takes_boolean_mask(self, release: Release) -> bool:
        return release < self.milestones.takes_cache

    def attributes(self) -> dict[str, Any]:
        return {**super().attributes(), "_split_heads": _split_heads}

    def extra_arguments(
        self, config: Any, padding: torch.Tensor | None, hidden: torch.Tensor, stored: int, head_mask: Any
    ) -> dict[str, Any]:
        if padding is None:
            padding = hidden.new_ones(len(hidden), stored + hidden.shape[1], dtype=torch.long)
        alibi = self.modeling.build_alibi_tensor(padding, config.n_head, hidden.dtype)
        return {**super().extra_arguments(config, padding, hidden, stored, head_mask), "alibi": alibi}

    def is_packed(self, slot: Slot) -> bool:
        return is_pair(slot) and slot[0].dim() == 3

    def packed(self, slot: Slot) -> Slot:
        return slot if self.is_packed(slot) else (slot[0].flatten(0, 1).mT, slot[1].flatten(0, 1))

    def unpacked(self, slot: Slot, batch: int) -> Slot:
        return slot[0].mT.unflatten(0, (batch, -1)), slot[1].unflatten(0, (batch, -1))

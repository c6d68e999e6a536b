"""GPT-J, CodeGen and GPT-Neo, whose attention hid the future itself."""

from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.bridge.families.base import Family
from kvcompat.bridge.families.kernels import Kernel
from kvcompat.host.modules import kept
from kvcompat.legacy import attention
from kvcompat.legacy.attributes import Restored
from kvcompat.legacy.calls import old_call
from kvcompat.ops.attention import merge_heads
from kvcompat.ops.rotary import shared


def _attn(
    self: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    head_mask: Any = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    query, key = query.float(), key.float()
    scores = query @ key.mT / self.scale_attn + attention.with_causality(attention_mask, query, key)
    weights = self.attn_dropout(scores.softmax(-1).to(value.dtype))
    weights = weights if head_mask is None else weights * head_mask
    return weights @ value, weights


def _through_attn(module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **unused: Any) -> tuple[Any, Any]:
    mixed, weights = module._attn(q, k, v, attention_mask, None)
    return mixed.transpose(1, 2), weights


def _dropout(module: Any) -> nn.Module:
    """Always the same one, since old code may put a hook on it."""
    return kept(module).setdefault("attn_dropout", nn.Dropout(module.attention_dropout)).train(module.training)


class GPTNeo(Family):
    is_described = applies_causality = True
    methods_changed = history.NO_HEAD_MASK

    def old_methods(self) -> dict[str, Any]:
        is_changed = not self.host_takes_tuples and "attention>._attn" in self.facts
        return {"_attn": attention.taking_head_mask(self.attention_class._attn)} if is_changed else {}


class GPTJ(GPTNeo):
    causal_buffer = "bias"

    def attributes(self) -> dict[str, Any]:
        return {
            **super().attributes(),
            **attention.causal_buffers(-1e9, self.causal_buffer),
            "attn_dropout": Restored(_dropout),
            "scale_attn": Restored(lambda module: torch.tensor(float(module.head_dim)).sqrt()),
            "embed_positions": Restored(self._table),
            "pos_embd_dim": Restored(lambda module: module.rotary_dim or module.embed_dim),
            "_get_embed_positions": lambda module, rows: module.embed_positions.to(rows.device).repeat(len(rows), 1, 1),
            "_attn": _attn,
            "_split_heads": staticmethod(self.split_heads),
            "_merge_heads": staticmethod(merge_heads),
        }

    def _table(self, module: Any) -> torch.Tensor:
        call, sizes = old_call.get(), (module.config.max_position_embeddings, module.rotary_dim or module.embed_dim)
        device = call.device if call else torch.device("cpu")
        table = shared(
            (self.name, *sizes, device), lambda: self.modeling.create_sinusoidal_positions(*sizes).to(device)
        )
        kept(module)["table"] = table
        return table

    @staticmethod
    def split_heads(tensor: torch.Tensor, num_attention_heads: int, attn_head_size: int, rotary: bool) -> torch.Tensor:
        heads = tensor.unflatten(-1, (num_attention_heads, attn_head_size))
        return heads if rotary else heads.transpose(-3, -2)

    def kernel(self, module: Any, backend: str) -> Kernel | None:
        return super().kernel(module, backend) if "flash" in backend else _through_attn

    def angles_without_module(
        self, module: Any, hidden: torch.Tensor, positions: torch.Tensor, from_host: dict[str, Any]
    ) -> Any:
        return module.embed_positions.to(positions.device)[positions].to(hidden.dtype).chunk(2, -1)


class CodeGen(GPTJ):
    causal_buffer = "causal_mask"

    @staticmethod
    def split_heads(x: torch.Tensor, n_head: int, dim_head: int, mp_num: int) -> torch.Tensor:
        return x.reshape(*x.shape[:-2], n_head, dim_head)

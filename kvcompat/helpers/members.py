"""The attributes and methods that stock modules have lost, put back on one module."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.helpers.callers import attention_in, config_of, index_of, is_attention, is_model, is_stock, stock_class
from kvcompat.helpers.configs import old_config
from kvcompat.helpers.past import past_of, stored_tokens
from kvcompat.helpers.private_methods import private_methods
from kvcompat.helpers.rotary import RotaryTable
from kvcompat.history import migration
from kvcompat.history.releases import Release, parse, spell
from kvcompat.host import rope
from kvcompat.ops import extended_masks
from kvcompat.ops.masks import by_columns, prepare_4d_causal_attention_mask
from kvcompat.ops.rotary import Rope, shared

_MARK = "_kvcompat_restored"
#: For a modeling module's name, the rotary class that old code has put in place of the stock one.
_rotary_classes: dict[str, Any] = {}


def old_module(module: Any, written_for: str) -> Any:
    """The same object. If it is a model, layer or attention module, it now has what it had in that release."""
    return restored(module, parse(written_for))


def restored(module: Any, release: Release) -> Any:
    if not isinstance(module, nn.Module) or _MARK in vars(module):
        return module
    members: dict[str, Any] = {_MARK: True}
    if is_model(module):
        members |= _of_model(module, release)
    elif is_attention(module):
        if (config := config_of(module)) is None:
            return module
        module.config = config
        members |= _of_attention(module, release)
        if release < migration.NO_PAIRS:
            module.register_forward_pre_hook(partial(_before_stock_attention, release), with_kwargs=True)
    elif stock_class(module) and (attention := restored(attention_in(module), release)) is not None:
        kinds = getattr(getattr(attention, "config", None), "layer_types", None)
        if kinds and (index := getattr(attention, "layer_idx", None)) is not None:
            members |= {"attention_type": kinds[index], "is_sliding": kinds[index] == "sliding_attention"}
    # They stay out of the submodules and buffers, so that the state dictionary keeps its keys.
    vars(module).update({name: value for name, value in members.items() if not hasattr(module, name)})
    if "rotary_emb" in members and hasattr(type(module), "_init_rope") and "rotary_emb" not in module._modules:
        with torch.device("cpu"):  # the stock constructor used to call this override
            type(module)._init_rope(module)  # type: ignore[attr-defined]
        module.rotary_emb.to(next((it.device for it in module.parameters() if not it.is_meta), "cpu"))
    return module


def _of_attention(module: Any, release: Release) -> dict[str, Any]:
    config = module.config
    sources = (
        (name, old_config(config) if it in migration.ROPE_SETTINGS else config, it)
        for name, it in migration.COPIED_SETTINGS.items()
    )
    members = {name: getattr(source, it) for name, source, it in sources if hasattr(source, it)}
    size: Any = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
    members |= {"is_decoder": True, "_flash_attn_uses_top_left_mask": False, "_shape": partial(_shape, size)}
    vars(module).update({name: it for name, it in private_methods(module).items() if _is_replaceable(module, name)})
    members["_flash_attention_forward"] = partial(_flash_attention, module)
    settings = rope.parameters(config)
    if size and ("rope_theta" in settings or hasattr(config, "rope_theta") or hasattr(config, "rotary_emb_base")):
        members["rotary_ndims"] = int(size * rope.rotary_fraction(config))
        members |= {"rotary_emb": _rotary(module, release), "_init_rope": partial(_init_rope, module, release)}
    is_split = config.model_type in history.ONE_ROPE_BASE and len({it["rope_theta"] for it in settings.values()}) > 1
    if is_split and release < history.NO_CACHE_POSITION:
        raise CompatError("`rope_theta` was for all of this model's layers. Set it in each part of `rope_parameters`.")
    if config.model_type == "gpt_neox":
        members["norm_factor"] = module.head_size**-0.5
    if config.model_type in ("gpt2", "gpt_neox", "gptj") and release < history.VERSION_FIVE:
        length, device = config.max_position_embeddings, next(module.parameters()).device
        members["bias"] = shared((length, device), lambda: torch.ones(1, 1, length, length).tril().bool().to(device))
    return members


def _is_replaceable(module: Any, name: str) -> bool:
    """A stock method of that name takes other arguments now, which the old ones include."""
    return not hasattr(module, name) or (name == "_attn" and is_stock(module._attn))


def attention_dropout(module: Any, weights: torch.Tensor) -> torch.Tensor:
    """`module.attention_dropout(weights)`, where that was a layer and is now a rate."""
    rate = module.attention_dropout
    return rate(weights) if callable(rate) else nn.functional.dropout(weights, rate, module.training)


def _shape(size: int, tensor: torch.Tensor, seq_len: int, bsz: int) -> torch.Tensor:
    return tensor.view(bsz, seq_len, tensor.shape[-1] // size, size).transpose(1, 2).contiguous()


def _flash_attention(
    module: Any,
    *states: Any,
    dropout: float = 0.0,
    softmax_scale: float | None = None,
    use_sliding_windows: bool = False,
) -> Any:
    window = module.config.sliding_window if use_sliding_windows else None
    return flash_attention(*states, is_causal=True, dropout=dropout, softmax_scale=softmax_scale, sliding_window=window)


def flash_attention(*args: Any, sliding_window: int | None = None, **kwargs: Any) -> Any:
    """`_flash_attention_forward` as it was up to 4.55, when a window let a query see one token more."""
    from transformers.modeling_flash_attention_utils import _flash_attention_forward

    kwargs.setdefault("attn_implementation", "flash_attention_2")
    return _flash_attention_forward(*args, sliding_window=sliding_window and sliding_window + 1, **kwargs)


def replace_rotary(modeling: Any, rotary_class: Any) -> None:
    """Makes the attention modules of one modeling file use this rotary class, which has the old constructor."""
    _rotary_classes[modeling.__name__] = rotary_class


class _StockRotary(RotaryTable):
    """For given positions it asks the family's own class, which knows how that orders its channels."""

    rows: Any

    def forward(self, x: torch.Tensor, position_ids: Any = None, seq_len: Any = None) -> Any:
        is_rows = torch.is_tensor(position_ids) and position_ids.ndim == 2 and not self.is_retuned
        return self.rows(x, position_ids) if is_rows else super().forward(x, position_ids, seq_len)


def _rotary(module: Any, release: Release) -> Any:
    settings, device = Rope.from_config(module.config), next(module.parameters()).device
    if replacement := _rotary_classes.get(stock_class(module).__module__):
        factor = {} if settings.kind == "default" else {"scaling_factor": settings.factor}
        with torch.device("cpu"):
            built = replacement(settings.dim, settings.max_positions, base=settings.base, **factor)
        return built if device.type == "meta" else built.to(device)
    ndim = 4 if release < history.FLAT_TABLES else 2
    table = _StockRotary(config=module.config, ndim=ndim, whole=ndim == 4 and module.config.model_type == "gpt_neox")
    table.rows = partial(stock_angles, module)
    return table


def _init_rope(module: Any, release: Release) -> None:
    module.rotary_emb = _rotary(module, release)


def _before_stock_attention(release: Release, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Stock attention has to know its layer, and to use a rotary module that old code has given it."""
    if not is_stock(module.forward):
        return None
    if getattr(module, "layer_idx", 0) is None:
        index_of(module)
    if "rotary_emb" not in module._modules or kwargs.get("position_ids") is None:
        return None
    hidden, positions = args[0] if args else kwargs["hidden_states"], kwargs["position_ids"]
    if "position_ids" in inspect.signature(module.rotary_emb.forward).parameters:
        if module.config.model_type == "llama" and release >= migration.ANGLES_FROM_MODEL:
            return None  # the model's own came first
        angles = module.rotary_emb(hidden, positions)
    else:
        tables = module.rotary_emb(hidden, seq_len=int(positions.max()) + 1)
        angles = tuple(table.flatten(0, -2)[positions] for table in tables)
    return args, {**kwargs, "position_embeddings": angles}


def stock_angles(attention: Any, hidden_states: torch.Tensor, position_ids: torch.Tensor) -> Any:
    """The `position_embeddings` that its model would give a stock attention module, if any."""
    if "_model_rotary" not in vars(attention):
        names = vars(sys.modules[stock_class(attention).__module__])
        found = next(
            (it for name, it in names.items() if name.endswith("RotaryEmbedding") and "Vision" not in name), None
        )
        vars(attention)["_model_rotary"] = found and found(attention.config).to(hidden_states.device)
    return attention._model_rotary and attention._model_rotary(hidden_states, position_ids)


def _extended(name: str, fill: int | None, kwargs: dict[str, Any], length: int) -> dict[str, Any]:
    """A mask that is filled up with ones, or token types with the last of them."""
    if (old := kwargs.get(name)) is not None:
        last = old[:, -1:] if fill is None else torch.full_like(old[:, -1:], fill)
        kwargs[name] = torch.cat([old, last.expand(-1, length - old.shape[1])], dim=-1)
    return kwargs


def _of_model(model: Any, release: Release) -> dict[str, Any]:
    backend = getattr(getattr(model, "config", None), "_attn_implementation", None)
    methods = extended_masks.get_head_mask, extended_masks.get_extended_attention_mask
    return {
        **{it.__name__: partial(it, model) for it in (*methods, extended_masks.invert_attention_mask)},
        "_attn_implementation": backend,
        "_use_sdpa": backend == "sdpa",
        "_use_flash_attention_2": backend == "flash_attention_2",
        "_prepare_decoder_attention_mask": prepare_4d_causal_attention_mask,
        "_update_causal_mask": partial(_update_causal_mask, model),
        "_extract_past_from_model_output": partial(_extract_past, release),
        "_extend_attention_mask": partial(_extended, "attention_mask", 1),
        "_extend_token_type_ids": partial(_extended, "token_type_ids", None),
        "_get_initial_cache_position": _initial_cache_position,
    }


def _update_causal_mask(model: Any, mask: Any, embeds: torch.Tensor, columns: Any = None, *_: Any, **__: Any) -> Any:
    if (model.config._attn_implementation or "").startswith("flash"):
        return mask if mask is not None and not mask.all() else None
    if mask is not None and mask.ndim == 4:
        return mask
    window = getattr(model.config, "sliding_window", None)
    if columns is None:  # attention picked the rows itself
        columns = torch.arange(model.config.max_position_embeddings, device=embeds.device)
    width = max(int(columns[-1]) + 1, 0 if mask is None else mask.shape[-1])
    return by_columns(mask, columns, len(embeds), width, embeds.dtype, window)


def _extract_past(release: Release, outputs: Any, standardize_cache_format: bool = False) -> Any:
    past = past_of(outputs, spell(release))
    return past if release < history.STARTS_WITH_A_CACHE else ("past_key_values", past)


def _initial_cache_position(*args: Any) -> dict[str, Any]:
    """It took `(input_ids, model_kwargs)`, and later `(length, device, model_kwargs)`."""
    *given, kwargs = args
    length, device = (given[0].shape[1], given[0].device) if torch.is_tensor(given[0]) else given
    length = kwargs["inputs_embeds"].shape[1] if kwargs.get("inputs_embeds") is not None else length
    kwargs["cache_position"] = torch.arange(stored_tokens(kwargs.get("past_key_values")), length, device=device)
    return kwargs

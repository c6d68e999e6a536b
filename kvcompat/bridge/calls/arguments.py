"""What old layers and attention were given in a step: the mask, the positions and the rest."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.calls import old_masks, signatures
from kvcompat.bridge.detect.convention import Category, Convention
from kvcompat.bridge.run.step import LayerCall, Step, context_for
from kvcompat.host.cache import CACHE_KEYWORDS, given_cache
from kvcompat.host.modules import backend_of
from kvcompat.legacy import causal_masks
from kvcompat.legacy.calls import OldCall
from kvcompat.ops import masks

_ANGLES = "position_embeddings"
_HOSTS_OWN = {
    *CACHE_KEYWORDS,
    *("hidden_states", "alibi", "head_mask", "layer_head_mask", "padding_mask", "return_dict", "output_hidden_states"),
    *("encoder_hidden_states", "encoder_attention_mask"),
}


def prepare(
    step: Step, call: LayerCall, hidden: torch.Tensor, from_host: dict[str, Any], layer: Convention | None = None
) -> tuple[OldCall, dict[str, Any]]:
    """The arguments of the attention, or of the `layer` around it. Those that need the same ones share them.

    They hold the Cache, but not a tuple slot.
    """
    place = call.stored, call.window, hidden.device, step.head_mask is not None and call.index
    key = call.convention, layer, *place, tuple(from_host)
    if step.follows_host or key not in step.prepared:
        family, convention = step.family, layer or call.convention
        usual = (signatures.layer_keywords if layer else signatures.attention_keywords)(family, convention.release)
        arguments = _all(step, call, hidden, from_host, convention)
        sources = {name: name for name in from_host.keys() - arguments.keys() - _HOSTS_OWN}
        if convention.release >= history.PASSES_KEYWORDS:
            usual = usual.union(sources)
        elif convention.category is Category.STOCK:
            usual = usual.union(family.special_parameters)
        # Some layers were given the angles of every kind of layer, and used their own.
        angles = (name for name in {_ANGLES, *usual, *convention.parameters} if name.startswith(_ANGLES))
        sources |= {name: name if name in from_host else _ANGLES for name in angles}
        arguments |= dict.fromkeys(sources)
        if signatures.takes_cache(family, convention.release):
            arguments[signatures.PAST] = call.past
        keyword = signatures.keyword(family, convention.release, "layer" if layer else "attention")
        accepted = convention.accepted(arguments, usual, keyword)
        sources = {name: source for name, source in sources.items() if name in accepted}
        context = context_for(step.decoder, convention.release, hidden.device)
        context = context._replace(reach=step.reach, has_counted_positions=step.has_counted_positions)
        step.prepared[key] = context, accepted, sources
    context, shared, sources = step.prepared[key]
    return context, shared | {name: from_host.get(source) for name, source in sources.items()} if sources else shared


def _all(
    step: Step, call: LayerCall, hidden: torch.Tensor, from_host: dict[str, Any], convention: Convention
) -> dict[str, Any]:
    family, config = step.family, step.decoder.config
    if step.follows_host:
        return _as_the_hosts(step, call, hidden, from_host, convention)
    mask = None if call.mask is None else masks.moved(call.mask, hidden.device)
    flat = mask if mask is not None and mask.dim() == 2 else None
    heads = step.head_mask if step.head_mask is None or step.head_mask.dim() == 1 else step.head_mask[call.index]
    arguments = {
        "padding_mask": flat if "padding_mask" in convention.parameters and masks.is_padded(flat) else None,
        "position_ids": step.positions.to(hidden.device),
        "cache_position": None if step.cache_position is None else step.cache_position.to(hidden.device),
        "output_attentions": step.output_attentions,
        "use_cache": step.use_cache,
        **family.extra_arguments(config, flat, hidden, call.stored, heads),
    }
    if signatures.takes_cache(family, call.convention.release):
        return {"attention_mask": old_masks.with_cache(step, call, mask, hidden, arguments), **arguments}
    return {"attention_mask": old_masks.with_pairs(step, call, mask, hidden), **arguments}


def _as_the_hosts(
    step: Step, call: LayerCall, hidden: torch.Tensor, from_host: dict[str, Any], convention: Convention
) -> dict[str, Any]:
    """The host has made the cache and the mask, and knows best what they hold."""
    family, call.past = step.family, given_cache(from_host)
    mask, positions = from_host.get("attention_mask"), from_host.get("position_ids")
    backend = backend_of(step.decoder.config).partition("_")[0]
    is_understood = backend == "eager" or (backend in call.convention.backends and not step.output_attentions)
    if (
        call.attends
        and not is_understood
        and (mask is None or getattr(mask, "ndim", 0) == (2 if backend == "flash" else 4))
    ):
        stored = causal_masks.stored(call.past, call.index, hidden.shape[1])
        mask = old_masks.from_hosts(family, step.decoder.config, mask, hidden, stored, call.convention)
    return {
        **{name: from_host[name] for name in _HOSTS_OWN.difference(CACHE_KEYWORDS) if name in from_host},
        "attention_mask": mask,
        "position_ids": step.positions if positions is None else positions,
        "cache_position": from_host.get("cache_position", step.cache_position),
        "output_attentions": step.output_attentions,
        "use_cache": step.use_cache,
    }

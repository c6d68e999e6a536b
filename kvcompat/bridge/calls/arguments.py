"""What old layers and attention were given in a step: the mask, the positions and the rest."""

from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.calls import old_masks, signatures
from kvcompat.bridge.detect.convention import Convention
from kvcompat.bridge.run.step import LayerCall, Step, context_for
from kvcompat.host.cache import CACHE_KEYWORDS
from kvcompat.legacy.calls import OldCall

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
    key = call.convention, layer, call.stored, call.window, hidden.device, step.head_mask is not None and call.index
    if key not in step.prepared:
        family, convention = step.family, layer or call.convention
        usual = (signatures.layer_keywords if layer else signatures.attention_keywords)(family, convention.release)
        arguments = _all(step, call, hidden, from_host, convention)
        if signatures.takes_cache(family, convention.release):
            others = {name: value for name, value in from_host.items() if name not in arguments.keys() | _HOSTS_OWN}
            arguments |= {**others, signatures.PAST: call.past}
            usual = usual.union(others) if convention.release >= history.PASSES_KEYWORDS else usual
        accepted = convention.accepted(arguments, usual, signatures.keyword(family, convention.release))
        step.prepared[key] = context_for(step.decoder, convention.release, hidden.device), accepted
    return step.prepared[key]


def _all(
    step: Step, call: LayerCall, hidden: torch.Tensor, from_host: dict[str, Any], convention: Convention
) -> dict[str, Any]:
    family, config = step.family, step.decoder.config
    mask = None if call.mask is None else call.mask.to(hidden.device)
    flat = mask if mask is not None and mask.dim() == 2 else None
    heads = step.head_mask if step.head_mask is None or step.head_mask.dim() == 1 else step.head_mask[call.index]
    arguments = {
        "padding_mask": flat if "padding_mask" in convention.parameters and old_masks.is_padded(flat) else None,
        "position_embeddings": from_host.get("position_embeddings"),
        "position_ids": step.positions.to(hidden.device),
        "cache_position": None if step.cache_position is None else step.cache_position.to(hidden.device),
        "output_attentions": step.output_attentions,
        "use_cache": step.use_cache,
        **family.extra_arguments(config, flat, hidden, call.stored, heads),
    }
    if signatures.takes_cache(family, call.convention.release):
        return {"attention_mask": old_masks.with_cache(step, call, mask, hidden, arguments), **arguments}
    return {"attention_mask": old_masks.with_pairs(step, call, mask, hidden), **arguments}

"""Run one step of a model with old code.

The host runs the layers as if there were no cache, which every release does alike. Each attention module, or the layer
around it, gets its cache, mask and positions from the step instead.
"""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch

from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.call import DecoderCall, DecoderResult
from kvcompat.bridge.calls import user_masks
from kvcompat.bridge.detect.survey import NO_ATTENTION, Survey
from kvcompat.bridge.layer import LayerLink
from kvcompat.bridge.links import CheckpointLink
from kvcompat.bridge.run.step import LayerCall, Step
from kvcompat.errors import CompatError
from kvcompat.host.outputs import option


def run(
    call: DecoderCall,
    found: Survey,
    layer_calls: list[LayerCall],
    stored: int,
    seen: int,
    cache_position: torch.Tensor | None = None,
) -> DecoderResult:
    layers, by_module = found.stack, link(found, layer_calls)
    is_counted, covered = call.positions is None, call.mask.shape[1] if call.has_flat_mask else 0
    if is_counted:
        call.positions = call.family.default_positions(call.mask, stored, call.tokens)
    call.positions = call.positions.reshape(-1, call.queries)
    positions = call.positions.long() if cache_position is None else call.positions
    step = Step(
        call.family,
        call.decoder,
        call.layout,
        by_module,
        positions.clone(),  # old code writes into it
        call.arguments.pop("head_mask", None),
        call.use_cache,
        call.output_attentions,
        cache_position,
        found.layers,
        found.caller,
        frozenset(patch.name for patch in found.patches) & user_masks.BUILDERS,
        reach=max((stored if is_counted else seen) + call.queries, covered),
        has_counted_positions=is_counted,
    )
    if call.checkpoints:
        CheckpointLink.attach_within(call.decoder, layers)

    # Someone else's checkpointing replays a layer from the host's own arguments, so they keep the padding.
    host_mask = call.mask[:, -call.queries :] if call.has_flat_mask else call.unpadded()
    with ExitStack() as stack:
        inputs = _watch_inputs(call, layers, stack) if found.layers else None
        outputs = step.run(call.run_host, None, attention_mask=host_mask, use_cache=False, output_attentions=False)
    if inputs is not None:
        outputs["hidden_states"] = (*inputs, outputs["last_hidden_state"])
    weights = tuple(layer_call.weights for layer_call in layer_calls) if call.output_attentions else None
    return DecoderResult(outputs, None, weights)


def link(found: Survey, layer_calls: list[LayerCall]) -> dict[Any, list[LayerCall]]:
    """The calls by the module that is to catch each: the layer where that is old, and else its attention."""
    by_module = defaultdict(list)
    for layer, attention, layer_call in zip(found.stack, found.attentions, layer_calls, strict=True):
        if layer in found.layers or attention is not NO_ATTENTION:
            by_module[layer if layer in found.layers else attention].append(layer_call)
    for module in by_module:
        (LayerLink if module in found.layers else AttentionLink).attach(module)
    return dict(by_module)


def _watch_inputs(call: DecoderCall, layers: list[Any], stack: ExitStack) -> list[torch.Tensor] | None:
    """Later releases collect hidden states from layers of the stock class alone."""
    is_stock = all(isinstance(layer, call.family.layer_class) for layer in layers)
    if is_stock or not option(call.decoder, call.arguments, "output_hidden_states", False):
        return None
    inputs: list[torch.Tensor] = []
    for layer in dict.fromkeys(layers):
        stack.enter_context(layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]), prepend=True))
    return inputs


def check_mask(call: DecoderCall, mask: Any) -> None:
    if not isinstance(mask, torch.Tensor) or mask.dim() not in (2, 4) or len(mask) not in (1, call.batch):
        raise CompatError(f"Old attention needs an attention_mask of shape [{call.batch}, tokens], or a 4-D one.")

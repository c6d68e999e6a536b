"""Translate the stock model's call of a layer that has an old forward, or old hooks."""

from functools import partial
from typing import Any

import torch

from kvcompat.bridge.attention import keep_present
from kvcompat.bridge.calls import arguments, signatures
from kvcompat.bridge.context import current_step
from kvcompat.bridge.families import Family
from kvcompat.bridge.links import CallLink
from kvcompat.bridge.run.step import Step
from kvcompat.dating.functions import named
from kvcompat.host.version import RELEASE, checkpoints_itself
from kvcompat.legacy.calls import call_in, old_call


class LayerLink(CallLink):
    def call(self, *args: Any, **kwargs: Any) -> Any:
        step = None if old_call.get() is not None else current_step.get()
        if step is None or self.module not in step.layers:
            return self.target(*args, **kwargs)
        from_host = named(step.family.host_parameters("layer"), args, kwargs)
        return self._in_step(step, args[0] if args else kwargs["hidden_states"], from_host)

    def _in_step(self, step: Step, hidden: torch.Tensor, from_host: dict[str, Any]) -> Any:
        family, call, convention = step.family, step.next_call(self.module), step.layers[self.module]
        takes_cache = signatures.takes_cache(family, convention.release)
        step.from_host[self.module] = from_host
        context, kwargs = arguments.prepare(step, call, hidden, from_host, convention)
        if not takes_cache and (convention.keyword or convention.takes_any_keyword):
            kwargs = kwargs | {
                convention.keyword or signatures.keyword(family, convention.release, "layer"): family.to_attention(
                    call.past, convention.release
                )
            }
        layer, run = self.module, partial(self.target, **kwargs)
        if _has_lost_checkpointing(family, layer):
            run = partial(layer._gradient_checkpointing_func, run)
        results = call_in(context, run, hidden)
        results = (results,) if isinstance(results, torch.Tensor) else results
        if step.output_attentions:
            call.weights = signatures.weights_among(results)
        if takes_cache:
            call.present = signatures.cache_among(results)
        else:
            place = 2 if step.output_attentions and not signatures.layer_puts_present_first(family) else 1
            keep_present(step, call, convention, results[place] if len(results) > place else None)
        if (stock := step.for_host.pop(layer, None)) is not None and step.follows_host:
            return (results[0], *stock[1:]) if isinstance(stock, tuple) else results[0]
        for_host = signatures.layer_results(family, RELEASE, results[0], (), [call.past] * step.follows_host)
        has_routers = from_host.get("output_router_logits") and isinstance(for_host, tuple)
        return (*for_host, (stock or results)[-1]) if has_routers else for_host


def _has_lost_checkpointing(family: Family, layer: Any) -> bool:
    """Later layers checkpoint inside their forward, which old code replaces."""
    is_wanted = layer.training and getattr(layer, "gradient_checkpointing", False) and torch.is_grad_enabled()
    return is_wanted and family.layers_checkpoint_themselves and not checkpoints_itself(layer.forward)

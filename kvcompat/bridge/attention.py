"""Translate one call of a tuple-era attention module."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat.bridge import padding, parts
from kvcompat.bridge.dialect import Dialect
from kvcompat.bridge.families import Family
from kvcompat.bridge.links import Link
from kvcompat.bridge.step import LayerCall, Step, current_step, takeover
from kvcompat.errors import CompatError
from kvcompat.host.cache import Cache, given_cache
from kvcompat.host.compiler import is_compiling
from kvcompat.host.version import RELEASE
from kvcompat.legacy import masks
from kvcompat.legacy.caller import OldCall, module_called_by_host, old_call

# From here, eager GPT-NeoX was given the causal mask too.
_WHOLE_MASK_FROM = (4, 44)


class AttentionLink(Link):
    """Takes over `module(...)`. It sits outside the hooks and `forward`, so those are the user's to set and to see."""

    attribute = "_call_impl"

    #: Set by each call of the model, for calls that come from outside one.
    outside: tuple[Family, Dialect] | None = None
    #: Whether the slots that the module returns are in the usual layout. None until it has returned one.
    keeps_usual_layout: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "outside": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or old_call.get() is not None or takeover.get() is not None:
            return self.target(*args, **kwargs)
        step = current_step.get()
        hidden = args[0] if args else kwargs["hidden_states"]
        if step is not None and self.module in step.calls:
            return self._in_step(step, hidden, kwargs)
        if self.outside is None:
            return self.target(*args, **kwargs)
        family, dialect = self.outside
        if not module_called_by_host():  # old code, calling in its own dialect
            return _speak(OldCall(dialect.release, hidden.device, {}), self.target, *args, **kwargs)
        return self._from_layer(family, dialect, hidden, kwargs)

    def _in_step(self, step: Step, hidden: torch.Tensor, from_host: dict[str, Any]) -> Any:
        family, call = step.family, step.next_call(self.module)
        dialect = call.dialect
        try:
            context, shared = _prepare(step, call, hidden, from_host)
            past = {family.past_keyword: family.to_attention(call.past, dialect.release)}
            results = self._run(family, dialect, context, hidden, shared | past)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if blame := self._blame(step, call, hidden.shape[1], error):
                raise blame from error
            raise
        output, call.weights, present = _unpack(family, dialect, results, step.output_attentions)
        if step.use_cache:
            if present is None:
                raise CompatError(
                    f"{dialect.source} returned no cache for layer {call.index}, although use_cache was true, so later "
                    "steps would not see these tokens. Return (key, value) from it, or pass use_cache=False."
                )
            call.present = family.from_attention(present, step.layout.batch, dialect.release)
        return _for_layer(family, output)

    def _blame(self, step: Step, call: LayerCall, queries: int, error: Exception) -> CompatError | None:
        """Input that only the attention itself could accept or refuse, and that it has refused."""
        if isinstance(error, CompatError | torch.cuda.OutOfMemoryError):
            return None
        if call.past is not None and self.keeps_usual_layout is None and not step.layout.holds(call.past):
            return step.layout.mismatch(call.past, call.index)
        if call.mask is not None and call.mask.shape[-1] != call.stored + queries:
            return padding.misfit(call.mask, call.stored, queries)
        return None

    def _from_layer(self, family: Family, dialect: Dialect, hidden: torch.Tensor, from_host: dict[str, Any]) -> Any:
        """A stock layer that is running without its model: called directly, or by someone else's checkpointing."""
        past = given_cache(from_host)
        if isinstance(past, Cache):
            raise CompatError(
                f"{dialect.source} was given a Cache by a call that kvcompat did not see begin. Call the model rather "
                "than its layers, and call kvcompat.install() before anything wraps the model's forward."
            )
        stored, mask = 0 if past is None else past[0].shape[-2], from_host.get("attention_mask")
        if mask is None or mask.dim() == 2:
            mask = _causal_mask(family, None, mask, hidden, stored, dialect, None)
        elif not family.host_speaks_tuples:
            mask = family.in_form(
                _as_additive(mask, hidden)[:, :, : hidden.shape[1], : hidden.shape[1]], dialect.release
            )
        arguments = {"use_cache": False, "output_attentions": False, **from_host}
        arguments |= {"attention_mask": mask, family.past_keyword: past}
        if "alibi" in family.keywords:
            arguments.setdefault("alibi", None)
        context = OldCall(dialect.release, hidden.device, {})
        results = self._run(family, dialect, context, hidden, _accepted(family, dialect, arguments))
        return results if family.host_speaks_tuples else _for_layer(family, results[0])

    def _run(
        self, family: Family, dialect: Dialect, context: OldCall, hidden: torch.Tensor, kwargs: dict[str, Any]
    ) -> Any:
        if family.hidden_by_keyword and (dialect.takes_any_keyword or "hidden_states" in dialect.parameters):
            return _speak(context, self.target, hidden_states=hidden, **kwargs)
        return _speak(context, self.target, hidden, **kwargs)


def _speak(context: OldCall, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = old_call.set(context)
    try:
        return function(*args, **kwargs)
    finally:
        old_call.reset(token)


def _accepted(family: Family, dialect: Dialect, arguments: dict[str, Any]) -> dict[str, Any]:
    wanted = dialect.parameters.union(family.keywords_in(dialect.release) if dialect.takes_any_keyword else ())
    return {name: value for name, value in arguments.items() if name in wanted and name != "hidden_states"}


def _prepare(
    step: Step, call: LayerCall, hidden: torch.Tensor, from_host: dict[str, Any]
) -> tuple[OldCall, dict[str, Any]]:
    """A layer's arguments, but for its slot. Layers that need the same ones share them, as they did."""
    key = call.dialect, call.stored, call.window, hidden.device, step.head_mask is not None and call.index
    if key not in step.prepared:
        family, mask = step.family, None if call.mask is None else call.mask.to(hidden.device)
        flat = mask if mask is not None and mask.dim() == 2 else None
        heads = step.head_mask if step.head_mask is None or step.head_mask.dim() == 1 else step.head_mask[call.index]
        arguments = {
            "attention_mask": _mask(step, call, mask, hidden),
            "padding_mask": flat if "padding_mask" in call.dialect.parameters and _is_padded(flat) else None,
            "position_embeddings": from_host.get("position_embeddings"),
            "position_ids": step.positions.to(hidden.device),
            "output_attentions": step.output_attentions,
            "use_cache": step.use_cache,
            **family.extra_arguments(step.decoder.config, flat, hidden, call.stored, heads),
        }
        context = OldCall(call.dialect.release, hidden.device, {})
        step.prepared[key] = context, _accepted(family, call.dialect, arguments)
    return step.prepared[key]


def _is_padded(mask: torch.Tensor | None) -> bool:
    return mask is not None and not mask.all()


def _as_additive(mask: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    is_additive = mask.is_floating_point() and mask.max() <= 0
    return mask if is_additive or mask.min() < 0 else masks.additive(mask == 0, hidden.dtype)


def _mask(step: Step, call: LayerCall, mask: torch.Tensor | None, hidden: torch.Tensor) -> Any:
    """The mask in the dialect's form."""
    family, dialect = step.family, call.dialect
    if mask is not None and mask.dim() == 4:
        return family.in_form(_as_additive(mask, hidden), dialect.release)
    if family.applies_causality and not dialect.uses_sdpa and dialect.release < _WHOLE_MASK_FROM:
        return None if mask is None else masks.expand_mask(mask, step.decoder.dtype, 1)
    return _causal_mask(family, step.decoder, mask, hidden, call.stored, dialect, call.window)


def _causal_mask(
    family: Family, decoder: Any, flat: Any, hidden: torch.Tensor, stored: int, dialect: Dialect, window: int | None
) -> Any:
    if flat is None:
        flat = hidden.new_ones(len(hidden), stored + hidden.shape[1], dtype=torch.bool)
    if built := parts.own_mask(family, decoder, flat, hidden, stored, window):
        return built[0]
    return family.causal_mask(flat, hidden, stored, dialect.release, window)


def _unpack(family: Family, dialect: Dialect, results: Any, output_attentions: bool) -> tuple[Any, Any, Any]:
    """Output, weights and present."""
    if isinstance(results, tuple | list):
        if family.present_comes_second and len(results) >= 2:
            return results[0], results[2] if output_attentions and len(results) > 2 else None, results[1]
        if len(results) == 3:
            return results[0], results[1], results[2]
    order = "(output, present)" if family.present_comes_second else "(output, weights, present)"
    raise CompatError(f"{dialect.source} takes its cache as a tuple, so it has to return {order}.")


def _for_layer(family: Family, output: torch.Tensor) -> tuple[Any, ...]:
    """The layer is told that there is neither a cache nor weights to pass on; the step collects both."""
    return (output, None) if family.milestones.two_results <= RELEASE else (output, None, None)

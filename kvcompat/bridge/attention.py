"""Translate one call of an old attention module."""

from typing import Any

import torch

from kvcompat.bridge.calls import arguments, padding, signatures
from kvcompat.bridge.context import current_step
from kvcompat.bridge.detect.convention import Convention
from kvcompat.bridge.families import Family
from kvcompat.bridge.families.host_attention import extras_among, flattened
from kvcompat.bridge.links import CallLink
from kvcompat.bridge.run.step import LayerCall, Step
from kvcompat.dating.callers import module_called_by_host
from kvcompat.dating.functions import named
from kvcompat.errors import CompatError
from kvcompat.host.attention import takeover
from kvcompat.host.version import RELEASE
from kvcompat.legacy.calls import OldCall, call_in, old_call


class AttentionLink(CallLink):
    """The hooks and `forward` stay the user's to set and to see."""

    #: Set by each call of the model, for calls that come from outside one.
    outside: Convention | None = None
    #: Whether the slots that the module returns are in the usual layout. None until it has returned one.
    keeps_usual_layout: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "outside": None}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if old_call.get() is not None or takeover.call is not None:
            return self.target(*args, **kwargs)
        step = current_step.get()
        hidden = args[0] if args else kwargs["hidden_states"]
        if step is not None and self.module in step.calls:
            return self._in_step(step, hidden, args[1:], kwargs)
        if self.outside is None or module_called_by_host():
            return self.target(*args, **kwargs)
        return call_in(OldCall(self.outside.release, hidden.device, {}), self.target, *args, **kwargs)

    def _in_step(self, step: Step, hidden: torch.Tensor, others: tuple[Any, ...], from_host: dict[str, Any]) -> Any:
        family, call = step.family, step.next_call(self.module)
        names = family.host_parameters("attention")[1 : len(others) + 1] if others else []
        if names and not {*names} <= {*family.special_parameters}:
            from_host, others, names = named(names, others, from_host), (), []
        step.from_host[self.module] = from_host
        convention = call.convention
        takes_cache = convention.release >= family.milestones.takes_cache
        try:
            if call.arguments is not None:
                context, kwargs = call.arguments
            else:
                context, kwargs = arguments.prepare(step, call, hidden, from_host)
                if not takes_cache:
                    kwargs = kwargs | {family.past_keyword: family.to_attention(call.past, convention.release)}
            if others:  # such as Bloom's residual, which has always come by position
                rest = {name: value for name, value in kwargs.items() if name not in names}
                results = call_in(context, self.target, hidden, *others, **rest)
            elif family.hidden_by_keyword and (
                convention.takes_any_keyword or "hidden_states" in convention.parameters
            ):
                results = call_in(context, self.target, hidden_states=hidden, **kwargs)
            else:
                results = call_in(context, self.target, hidden, **kwargs)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            if (
                call.arguments is None
                and not step.follows_host
                and (blame := self._blame(step, call, hidden.shape[1], error, takes_cache))
            ):
                raise blame from error
            raise
        extras: tuple[Any, ...] = ()
        if family.extra_results:
            results = flattened(results)
            results, extras = results[: -family.extra_results], extras_among(family, results)
        if takes_cache:
            if not isinstance(results, tuple | list):
                raise CompatError(f"{convention.source} has to return a tuple that starts with its output.")
            output, call.weights = results[0], signatures.weights_among(results) if step.output_attentions else None
            call.present = (
                signatures.cache_among(results) if convention.release < family.milestones.no_present else None
            )
        else:
            output, call.weights, present = _unpack(family, convention, results, step.output_attentions)
            keep_present(step, call, convention, present)
        # The layer is told that there is neither a cache nor weights to pass on; the step collects both.
        blanks = family.blank_results
        if step.follows_host and "present" in family.facts:  # then the host hands its own cache back
            blanks = (*blanks[:-1], call.past)
        return family.nested((output, *blanks, *extras), RELEASE)

    def _blame(
        self, step: Step, call: LayerCall, queries: int, error: Exception, takes_cache: bool
    ) -> CompatError | None:
        """Input that only the attention itself could accept or refuse, and that it has refused."""
        if isinstance(error, CompatError | torch.cuda.OutOfMemoryError):
            return None
        is_unchecked = call.past is not None and self.keeps_usual_layout is None and not takes_cache
        if is_unchecked and not step.layout.holds(call.past):
            return step.layout.mismatch(call.past, call.index)
        if (
            call.mask is not None
            and call.mask.shape[-1] != call.stored + queries
            and not (takes_cache and call.mask.all())
        ):
            return padding.misfit(call.mask, call.stored, queries)
        return None


def keep_present(step: Step, call: LayerCall, convention: Convention, present: Any) -> None:
    """Note what a tuple layer or attention has returned as its slot."""
    if call.arguments is not None:
        call.present = present  # the layer's caller gets it as it is
    elif step.use_cache:
        if present is None:
            raise CompatError(
                f"{convention.source} returned no cache for layer {call.index}, although use_cache was true, so later "
                "steps would not see these tokens. Return (key, value) from it, or pass use_cache=False."
            )
        call.present = step.family.from_attention(present, step.layout.batch, convention.release)


def _unpack(family: Family, convention: Convention, results: Any, output_attentions: bool) -> tuple[Any, Any, Any]:
    """Output, weights and present."""
    if isinstance(results, tuple | list):
        if family.present_comes_second and len(results) >= 2:
            return results[0], results[2] if output_attentions and len(results) > 2 else None, results[1]
        if len(results) == 3:
            return results[0], results[1], results[2]
    order = "(output, present)" if family.present_comes_second else "(output, weights, present)"
    raise CompatError(f"{convention.source} takes its cache as a tuple, so it has to return {order}.")

"""Old stock attention, played by the host's own forward. Its projections, norms and caps are then never redone."""

from functools import partial
from typing import Any

import torch

from kvcompat.bridge.context import as_host, current_step
from kvcompat.dating.functions import accepted, parameters_of
from kvcompat.dating.origin import users_method
from kvcompat.errors import CompatError
from kvcompat.history.releases import Release
from kvcompat.host.cache import Pair, find_keyword, given_cache
from kvcompat.host.modules import config_of, member_of, twin, with_globals
from kvcompat.host.rope import takes_seq_len
from kvcompat.host.version import RELEASE
from kvcompat.legacy import attention, causal_masks
from kvcompat.legacy.calls import OldCall, call_in, old_call
from kvcompat.ops import masks

_OUTPUT_PROJECTIONS = "o_proj", "out_proj", "dense", "c_proj"


class _OneLayer:
    """What the host takes for its cache: a pair, one layer of a Cache, or nothing yet."""

    def __init__(self, past: Any, angles: Any) -> None:
        self.past, self.present = past, None
        self.angles = dict(zip(("cos", "sin"), angles, strict=True)) if isinstance(angles, tuple) else {}

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.present = present = attention.append(self.past, keys, values, **self.angles)  # type: ignore[assignment]
        return present

    def get_seq_length(self, *args: Any) -> int:
        return attention.stored_in(self.past)

    get_usable_length = get_seq_length

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self.past, "cache", None), name)


def with_slot(family: Any, module: Any, hidden: torch.Tensor, given: dict[str, Any]) -> tuple[Any, ...]:
    """Takes the arguments of tuple attention, and gives its results. `backend` among them picks the kernel."""
    call, step = old_call.get(), current_step.get()
    assert call is not None
    if family.host_attention is None:
        raise CompatError("Call kvcompat.install() before anything replaces the forward of the stock attention.")
    past = family.from_attention(given_cache(given), len(hidden), call.release)
    from_host = step.from_host.get(module, {}) if step else {}
    arguments = {name: given.get(name, from_host.get(name)) for name in family.host_parameters("attention")}
    arguments["attention_mask"] = _mask(family, module, hidden, given.get("attention_mask"), past, call.release)
    arguments |= {"use_cache": True, "output_attentions": True}
    swapped: dict[str, Any] = {}
    if "position_embeddings" in arguments and given.get("position_embeddings") is None:
        arguments["position_embeddings"], swapped = _angles(family, module, hidden, given, past, from_host)
    if kernel := family.kernel(module, given.get("backend", "eager")):
        swapped["eager_attention_forward"] = partial(call_in, call, kernel)

    store = _OneLayer(past, arguments.get("position_embeddings"))
    arguments[find_keyword(arguments) or ""] = past if family.host_takes_tuples else store
    heads = next((it for name in ("head_mask", "layer_head_mask") if (it := given.get(name)) is not None), None)
    heads = None if arguments.keys() & {"head_mask", "layer_head_mask"} else heads
    forward = with_globals(family.host_attention, **swapped) if swapped else family.host_attention
    del arguments["hidden_states"]
    results = flattened(as_host(forward, eager(module, heads), hidden, **accepted(forward, arguments)))

    weights = next((it for it in results[1 : len(results) - family.extra_results] if torch.is_tensor(it)), None)
    weights = weights if heads is None or weights is None else weights * heads.view(1, -1, 1, 1)
    present = results[int(family.facts["present"])] if family.host_takes_tuples else store.present
    present = present if isinstance(past, attention.CacheLayer) else family.to_attention(present, call.release)
    is_wanted = given.get("output_attentions") or "output_attentions" not in family.keywords
    present, weights = present if given.get("use_cache", True) else None, weights if is_wanted else None
    middle = (present, *[weights] * (weights is not None)) if family.present_comes_second else (weights, present)
    return results[0], *middle, *extras_among(family, results)


def flattened(results: Any) -> Any:
    """GPT-NeoX-Japanese returned the usual results as the first of two."""
    is_nested = isinstance(results, tuple) and results and isinstance(results[0], tuple)
    return (*results[0], *results[1:]) if is_nested else results


def extras_among(family: Any, results: Any) -> tuple[Any, ...]:
    return tuple(results[len(results) - family.extra_results :])


def eager(module: Any, heads: torch.Tensor | None = None) -> Any:
    """The module as it is under the eager backend. Masking a head's weights is the same as masking its output."""
    changes = {}
    if (config := member_of(module, "config")) is not None:
        changes["config"] = twin(config, _attn_implementation_internal="eager")
    if heads is not None:
        name = next(name for name in _OUTPUT_PROJECTIONS if name in module._modules)
        project = module._modules[name]
        changes[name] = lambda x: project((x.unflatten(-1, (heads.numel(), -1)) * heads.view(-1, 1).to(x)).flatten(-2))
    return twin(module, **changes)


def _mask(family: Any, module: Any, hidden: torch.Tensor, mask: Any, past: Any, release: Release) -> Any:
    if family.host_takes_tuples or getattr(mask, "ndim", 4) != 4:
        return mask
    config, stored = config_of(module), attention.stored_in(past)
    if mask is not None:
        mask = family.additive(mask, hidden.dtype, release, config)
    if family.applies_causality and release < family.milestones.takes_cache:
        causal = masks.make_causal_mask(hidden.shape[:2], hidden.dtype, hidden.device, stored)
        mask = causal if mask is None else torch.minimum(mask, causal)
    if mask is None:
        return None
    is_static = isinstance(past, attention.CacheLayer) and causal_masks.static_width(past.cache)
    return family.in_form(mask if is_static else mask[..., : stored + hidden.shape[1]], RELEASE, config)


def rotary_of(family: Any, module: Any) -> Any:
    """Attention's own, unless that is a stock one which needs more than positions."""
    rotary = getattr(module, "rotary_emb", None)
    return rotary if family.has_rotary or type(rotary) is not family.rotary_class else None


def _angles(
    family: Any, module: Any, hidden: torch.Tensor, given: dict[str, Any], past: Any, from_host: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """From attention's own rotary module, and what must then stand for `apply_rotary_pos_emb`."""
    positions = given.get("position_ids")
    if positions is None:
        positions = masks.columns_after(attention.stored_in(past), hidden)[None]
    if (rotary := rotary_of(family, module)) is None:
        return family.angles_without_module(module, hidden, positions, from_host), {}
    call: OldCall | None = old_call.get()
    assert call is not None
    apply = users_method(family.modeling, "apply_rotary_pos_emb")
    indexes = (
        apply is not None and "position_ids" in parameters_of(apply) and call.release < family.milestones.rotates_rows
    )
    if not (
        indexes or takes_seq_len(type(rotary)) or (family.rotary and call.release < family.milestones.rotates_rows)
    ):
        return rotary(hidden, positions), {}
    tables = attention.tables_for(module, hidden, past, positions)
    if indexes:
        return tables, {"apply_rotary_pos_emb": partial(family.modeling.apply_rotary_pos_emb, position_ids=positions)}
    return tuple(table.flatten(0, -2)[positions] for table in tables), {}

"""How each release called a family's modules, and what they returned."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.families import Family
from kvcompat.history.releases import NEVER, OLDEST, Release
from kvcompat.host.cache import CACHE_KEYWORDS, acts_as_cache, find_keyword

#: The name under which the bridge carries the cache among arguments, whatever a release calls it.
PAST = "PAST"


def takes_cache(family: Family, release: Release) -> bool:
    return release >= family.milestones.takes_cache


def _listed(names: str) -> tuple[str, ...]:
    return tuple(PAST if name in CACHE_KEYWORDS else name for name in names.split(",") if name != "hidden_states")


@cache
def order(family: Family, role: str, release: Release) -> tuple[str, ...]:
    """The parameters of the forward of a decoder or a head, or those after the hidden states in any other."""
    return _listed(family.past.conventions_at(release).get(f"{role}()", ""))


@cache
def attention_keywords(family: Family, release: Release) -> frozenset[str]:
    """What a layer passed to its attention."""
    passed = _listed(family.past.conventions_at(release)["passed"])
    unnamed = ("output_attentions",) if release >= history.PASSES_KEYWORDS else ()
    return frozenset((*passed, *unnamed, PAST))


@cache
def layer_keywords(family: Family, release: Release) -> frozenset[str]:
    return frozenset(name for name in order(family, "layer", release) if not name.startswith("encoder"))


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the cache under `PAST`."""
    arguments: dict[str, Any] = {PAST: None}
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        if name not in CACHE_KEYWORDS:
            arguments[name] = value
        elif value is not None:
            arguments[PAST] = value
    return arguments


def spelled(arguments: dict[str, Any], keyword: str) -> dict[str, Any]:
    return {keyword if name == PAST else name: value for name, value in arguments.items()}


@cache
def keyword(family: Family, release: Release, role: str = "attention") -> str:
    """The name under which attention, or a layer, got the cache."""
    return find_keyword(family.past.conventions_at(release)[f"{role}()"].split(",")) or history.cache_keyword(release)


def fitting(family: Family, release: Release, past: Any) -> Release:
    """`release`, unless this cache is of the other convention."""
    if past is None or acts_as_cache(past) == takes_cache(family, release):
        return release
    return family.milestones.takes_cache if acts_as_cache(past) else family.plain_release


def attention_results(family: Family, release: Release, output: Any, weights: Any, present: Any) -> tuple[Any, ...]:
    if release >= family.milestones.no_present:
        return output, weights
    if family.present_comes_second:
        return (output, present) if weights is None else (output, present, weights)
    return output, weights, present


def layer_results(family: Family, release: Release, hidden: Any, weights: Sequence[Any], present: Sequence[Any]) -> Any:
    """`weights` and `present` hold one item if it was asked for."""
    first = family.milestones
    if release >= first.bare_layer:
        return hidden
    if release >= first.no_present:
        return (
            (hidden, *(weights or [None]))
            if layer_puts_present_first(family) and first.bare_layer == NEVER
            else (hidden, *weights)
        )
    return (hidden, *present, *weights) if layer_puts_present_first(family) else (hidden, *weights, *present)


def layer_puts_present_first(family: Family) -> bool:
    """Before the weights, as the layers that called it `layer_past` did."""
    return keyword(family, OLDEST, "layer") == "layer_past"


def weights_among(results: Sequence[Any]) -> torch.Tensor | None:
    """For the Cache convention, whose results differ in order and number."""
    return next((item for item in results[1:] if isinstance(item, torch.Tensor) and item.dim() > 2), None)


def cache_among(results: Sequence[Any]) -> Any:
    return next(filter(acts_as_cache, results[1:]), None)

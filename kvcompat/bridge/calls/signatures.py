"""How each release called a family's modules, and what they returned."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from kvcompat import history
from kvcompat.bridge.families import Family
from kvcompat.history.families import attention_cache_keyword
from kvcompat.history.releases import Release
from kvcompat.host.cache import CACHE_KEYWORDS, acts_as_cache

#: The name under which the bridge carries the cache among arguments, whatever a release calls it.
PAST = "PAST"


def takes_cache(family: Family, release: Release) -> bool:
    return release >= family.milestones.takes_cache


def _had(family: Family, name: str, release: Release) -> bool:
    first = family.milestones
    conditions = {
        "cache_position": first.cache_position <= release < history.NO_CACHE_POSITION,
        "position_embeddings": first.angles <= release,
        "position_ids": family.first_with_positions <= release,
        "output_attentions": release < first.bare_layer,
        "return_dict": release < first.no_return_dict,
        "head_mask": release < history.NO_HEAD_MASK,
        "layer_head_mask": release < history.NO_HEAD_MASK,
        "key_value_states": release < history.OPT_NO_CROSS_ATTENTION,
        "alibi": release < history.FALCON_NO_ALIBI,
    }
    return conditions.get(name, True)


@cache
def order(family: Family, names: str, release: Release) -> tuple[str, ...]:
    """One of the family's `*_order` attributes, as of a release."""
    return tuple(name for name in names.split() if _had(family, name, release))


def attention_order(family: Family, release: Release) -> tuple[str, ...]:
    is_later = release >= family.milestones.no_present
    return order(family, family.later_attention_order if is_later else family.attention_order, release)


@cache
def attention_keywords(family: Family, release: Release) -> frozenset[str]:
    """What a layer passed to its attention."""
    later = order(family, "cache_position position_embeddings", release)
    return frozenset((*family.keywords_in(release), *later, PAST))


@cache
def layer_keywords(family: Family, release: Release) -> frozenset[str]:
    return frozenset(name for name in order(family, family.layer_order, release) if not name.startswith("encoder"))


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


def keyword(family: Family, release: Release) -> str:
    return attention_cache_keyword(family.name, release)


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
        return (hidden, *(weights or [None])) if family.layer_always_returns_weights else (hidden, *weights)
    return (hidden, *present, *weights) if family.present_comes_second else (hidden, *weights, *present)


def weights_among(results: Sequence[Any]) -> torch.Tensor | None:
    """For the Cache convention, whose results differ in order and number but hold no other tensor after the first."""
    return next((item for item in results[1:] if isinstance(item, torch.Tensor)), None)

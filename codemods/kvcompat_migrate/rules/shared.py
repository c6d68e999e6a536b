"""Steps that several rules take."""

from collections.abc import Callable, Collection
from typing import Any

import libcst as cst

from kvcompat import history
from kvcompat_migrate.analysis.caches import KEYWORD
from kvcompat_migrate.plan import Plan
from kvcompat_migrate.tree import dotted, parameters

BY_HAND = "port it by hand, or run the original with `kvcompat run`"

_OWN_CONVENTION = rf"def \w+\((?:[^()]|\([^()]*\))*\b{KEYWORD}\b|trust_remote_code|self\.{KEYWORD}\b|\n +{KEYWORD}: "


def rewrites_keyword_only(plan: Plan) -> bool:
    """Whether `cache` can simply be written: the code is recent, and all that takes or has a cache is transformers'."""
    module = plan.module
    if module.is_before(history.PREFILLED_LAYERS) or "cache_position" in module.code or module.caches.shows_pairs:
        return False
    return not (f'"{KEYWORD}"' in module.code or f"'{KEYWORD}'" in module.code or module.has(_OWN_CONVENTION))


def restore(plan: Plan, names: Collection[str], applies: Callable[[Any], bool] = lambda receiver: True) -> None:
    """Wrap the objects of which the code uses these lost members."""
    module, roles = plan.module, plan.module.roles
    own = {it.attr.value for it in module.attributes(*names) if module.is_stored(it) and dotted(it.value) == "self"}
    for receiver, name in module.receivers(names):
        scope = module.scopes[receiver]
        if scope and [dotted(receiver)] == parameters(scope)[:1]:
            owner = module.owner(scope)
            is_defined = name in own or any(name in roles.methods(it) for it in roles.lineage(owner))
            if scope in roles.entries or (owner and (is_defined or not roles.stock_bases(owner))):
                continue
        if applies(receiver) and not module.origin(receiver) and not isinstance(receiver, cst.Call):
            plan.wrap(receiver, "old_module")


def leave_dead_patches(plan: Plan, names: Collection[str]) -> None:
    """Overrides of methods that transformers no longer calls, unless the project calls them itself."""
    module, roles = plan.module, plan.module.roles
    places: list[tuple[Any, str]] = [(it, it.attr.value) for it in module.attributes(*names) if module.is_stored(it)]
    for cls in roles.classes.values():
        if any(base not in ("PreTrainedModel", "GenerationMixin") for base in roles.stock_bases(cls)):
            own = roles.methods(cls).keys()
            places += [(cls, name) for name in names if name in own and not (name == "_init_rope" and "forward" in own)]
    for node, name in places:
        if not module.has(rf"(?<!super\(\))\.{name}\("):
            plan.leave(node, f"transformers no longer calls `{name}`", BY_HAND)

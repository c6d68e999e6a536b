"""`seen_tokens`, `get_usable_length` and `get_max_length` are gone, or mean something else."""

import ast
import re

from kvcompat import history
from kvcompat_migrate.analysis import caches, members
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_SEEN = ("seen_tokens", "_seen_tokens")
_LIMITS = ("get_max_length", "get_max_cache_shape")
_OLD_WORDS = re.compile(r"\._?seen_tokens|get_usable_length|key_cache|legacy_cache")


def run(plan: Plan) -> None:
    module = plan.module
    for node in members.uses_of(module, *_SEEN):
        _seen_tokens(plan, node)
    for node in members.uses_of(module, "get_usable_length", *_LIMITS):
        call = module.call_of(node)
        if not call or match.has_unpacking(call) or module.project.mentions(module, _overridden(node.attr)):
            if not (module.definition(node) or _is_modern_limit(plan, node)):
                plan.leave(
                    node, f"the stock caches no longer have the old `{node.attr}`", "use get_seq_length, or define it"
                )
        elif node.attr == "get_usable_length":
            index = match.argument(call, 1, "layer_idx")
            plan.replace(call, node.value, ".get_seq_length(", *([index] if index else []), ")")
        elif not _is_modern_limit(plan, node):
            plan.replace(call, plan.name("max_cache_length"), "(", node.value, ")")
    for call in members.probes_of(module, *_SEEN, "get_usable_length"):
        plan.leave(call, f"caches no longer have `{match.string(call.args[1])}`", "use get_seq_length")


def _overridden(method: str) -> str:
    """A pattern for code after which the method no longer means what it did on the stock cache."""
    if method == "get_usable_length":
        return r"def (get_usable_length|get_seq_length)\b|SinkCache\("
    return rf"def {method}\b"


def _is_modern_limit(plan: Plan, node: ast.Attribute) -> bool:
    """Both methods also exist on some supported releases, where no limit is -1 rather than None."""
    if node.attr not in _LIMITS:
        return False
    module, call = plan.module, plan.module.call_of(node)
    found = match.assignment(module.parent(call)) if call else None
    uses = module.scope(node).reads(match.dotted(found[0])) if found else [call or node]
    if any(
        match.tested_for_none(module.parent(use)) or isinstance(module.parent(use), ast.If | ast.BoolOp) for use in uses
    ):
        return False
    if node.attr == "get_max_length":
        return plan.target >= history.SIGNED_MAX_LENGTH and not _OLD_WORDS.search(module.text)
    return plan.target < history.NO_MAX_CACHE_SHAPE


def _seen_tokens(plan: Plan, node: ast.Attribute) -> None:
    module = plan.module
    owner = caches.cache_subclass(module, node)
    initialiser = match.methods(owner).get("__init__") if owner else None
    if initialiser and any(
        match.same(item, node) and not match.is_read(item) for item in module.scopes[initialiser].nodes(ast.Attribute)
    ):
        return  # the subclass keeps the count itself
    if not match.is_read(node) or members.evicts(module):
        reason = "caches no longer count the tokens seen, and this project evicts, so the length will not do"
        plan.leave(node, reason, "keep the count yourself")
    else:
        plan.replace(node, node.value, ".get_seq_length()")


RULE = Rule(
    "cache-lengths",
    "replace seen_tokens, get_usable_length and get_max_length",
    ("seen_tokens", "get_usable_length", *_LIMITS),
    run,
)

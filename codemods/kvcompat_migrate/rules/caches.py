"""Code that holds a model's cache: tuples became a `Cache`, which then lost members, and is now called `cache`."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import libcst as cst

from kvcompat import history
from kvcompat.history import migration
from kvcompat_migrate.analysis.caches import KEYWORD, callee_of
from kvcompat_migrate.plan import Plan, Rule, call, with_argument
from kvcompat_migrate.rules.shared import BY_HAND, rewrites_keyword_only
from kvcompat_migrate.tree import called, dotted, keywords, last_name, parameters, string

_LENGTHS = ("seen_tokens", "_seen_tokens", "get_usable_length", "get_max_length", "get_max_cache_shape")
_GIVEN = rf"\b{KEYWORD}=(?!{KEYWORD}|None)"
_LISTS = ("key_cache", "value_cache")
_KEYS = (KEYWORD, "past_key_value")


def _is_outdated(plan: Plan) -> bool:
    return plan.crosses(history.PLAIN_KEYWORD) or plan.module.release < plan.options.target


def _keyword(plan: Plan) -> None:
    module, is_plain = plan.module, rewrites_keyword_only(plan)
    if not plan.crosses(history.PLAIN_KEYWORD):
        return
    for node in module.all(cst.Call):
        is_output = "Output" in module.stock_name(node.func)
        if is_output or (
            is_plain and (module.caches.may_be_model(node) or module.stock_name(node.func) or called(node) == "dict")
        ):
            for arg in node.args:
                if arg.keyword and arg.keyword.value == KEYWORD:
                    plan.replace(arg.keyword, "cache")
    for read in module.caches.reads if is_plain else ():
        plan.replace(read.attr, "cache")


def _keys(plan: Plan) -> Iterator[tuple[Any, Any, Any]]:
    """Each use of the cache's name as a key: the string, what holds the cache, and the expression that reads it."""
    module = plan.module
    for key in (it for it in module.all(cst.SimpleString) if string(it) in _KEYS):
        parent = module.parents[key]
        outer = module.parents[parent]
        if isinstance(parent, cst.Index):
            yield key, module.parents[outer].value, module.parents[outer]
        elif called(outer) in ("get", "pop") and outer.args[0] is parent and isinstance(outer.func, cst.Attribute):
            yield key, outer.func.value, outer
        elif called(outer) in ("getattr", "hasattr") and outer.args[1:2] == (parent,):
            yield key, outer.args[0].value, outer if called(outer) == "getattr" else None
        elif isinstance(parent, cst.Comparison) and isinstance(parent.comparisons[0].operator, cst.In | cst.NotIn):
            yield key, parent.comparisons[0].comparator, None


def _store(plan: Plan, target: Any, *name: str) -> bool:
    """`holder.past_key_values = value`, as a statement of its own."""
    statement = plan.module.parents[plan.module.parents[target]]
    if not isinstance(statement, cst.Assign) or len(statement.targets) > 1:
        return False
    plan.edit(
        statement,
        lambda new: cst.Expr(call("set_past", new.targets[0].target.value, new.value, *name), new.semicolon),
        "set_past",
    )
    return True


def _reads(plan: Plan) -> None:
    module, caches = plan.module, plan.module.caches
    if not _is_outdated(plan) or rewrites_keyword_only(plan):
        return
    for read in caches.reads:
        if not module.is_stored(read):
            plan.edit(
                read,
                lambda new: call("past_of", new.value, plan.stamp).with_changes(lpar=new.lpar, rpar=new.rpar),
                "past_of",
            )
        elif not _store(plan, read):
            plan.leave(read, f"a model's output no longer has `{KEYWORD}`", "assign to it in a statement of its own")
    for key, holder, read in _keys(plan):
        scope, name = module.scopes[key], dotted(holder)
        if (
            not name or name == "self" or (scope in module.roles.entries and name in _given(scope))
        ):  # a decorator gives those the old keys
            continue
        other = () if string(key) == KEYWORD else (key.value,)
        if read and module.is_stored(read):
            if scope and name in _given(scope):
                _store(plan, read, *other)
            continue
        plan.replace(key, f"cache_key({', '.join((name, *other))})", "cache_key")
        if read and module.is_before(history.CACHE_TRIPLES):
            plan.edit(read, lambda new: call("old_past", new, plan.stamp), "old_past")
    for node in caches.read_as_pairs if plan.crosses(history.CACHE_TRIPLES) else ():
        scope = module.scopes[node]
        is_handed_in = scope and scope not in module.roles.entries and dotted(node) in parameters(scope)
        if is_handed_in and not module.is_before(migration.NO_PAIRS) and not module.is_stored(node):
            plan.wrap(node, "old_cache")


def _given(function: cst.FunctionDef) -> list[str]:
    rest = function.params.star_kwarg
    return [*parameters(function), *([rest.name.value] if rest else [])]


def _unpacks_cache(plan: Plan, node: cst.Call) -> bool:
    """Whether it is given `**` a dictionary that may hold a cache."""
    module, scope = plan.module, plan.module.scopes[node]
    for arg in (it for it in node.args if it.star == "**"):
        if scope in module.roles.entries and dotted(arg.value) in _given(scope) and called(node) != "__init__":
            return (
                called(node) in ("forward", "generate")
                or "forward" in called(node)
                or dotted(node.func).startswith("self.")
            )
        is_given = module.has(_GIVEN) if module.is_before(history.REFUSES_TUPLES) else module.gives_cache
        is_passed_on = called(node) == "generate" and is_given
        if is_passed_on or dotted(arg.value) in module.caches.dictionaries:
            return True
    return False


def _passing(plan: Plan) -> None:
    module, caches, roles = plan.module, plan.module.caches, plan.module.roles
    if not _is_outdated(plan) or rewrites_keyword_only(plan):
        return
    is_old, layers = module.is_before(history.PREFILLED_LAYERS), set(caches.layer_calls)
    for node in module.all(cst.Call):
        names, name = keywords(node).keys(), module.stock_name(node.func)
        is_told = bool(names & {KEYWORD, "cache_position", "num_logits_to_keep"}) or _unpacks_cache(plan, node)
        is_told |= called(node) == "generate" and "inputs_embeds" in names and module.is_before(history.NO_LEADING_BOS)
        is_scored = last_name(module.parents[node]) in ("logits", "loss") and "attention_mask" not in names
        is_model = is_old and not is_scored and (dotted(node.func) in caches.models or "output_attentions" in names)
        scope = module.scopes[node]
        is_original = scope in roles.entries and "forward" in called(node) and not called(node).startswith("_")
        is_inside = (
            roles.is_whole_model and (KEYWORD not in names or scope in roles.blocks) and called(node) != "generate"
        )
        is_output = KEYWORD in names and any(
            "Output" in it for it in roles.stock_bases(roles.classes.get(dotted(node.func)))
        )
        is_callable = caches.may_be_model(node) and node not in layers and "mask" not in name and not is_inside
        if is_output or (is_callable and (is_told or is_model or is_original or caches.given_to(node))):
            plan.wrap(node.func, "old_call")
    if module.is_before(migration.NO_PAIRS):
        for function in dict.fromkeys(module.scopes[it] for it in caches.read_as_pairs if dotted(it) == KEYWORD):
            is_plain = function and KEYWORD in parameters(function) and not function.asynchronous
            if is_plain and function not in roles.entries and function.name.value != "forward":
                plan.decorate(function, "takes_pairs")


def _reuse(plan: Plan) -> None:
    for node in plan.module.doubts:
        plan.leave(
            node,
            "this cache is used again: as tuples it stayed as it was, and as a Cache it grows",
            "delete these two lines, and run again with --written-for",
        )


def _is_made_old(plan: Plan, receiver: Any) -> bool:
    """Whether a variable can only hold a cache that a decorator has given, or that `cache-lists` has built."""
    module, name, scope = plan.module, dotted(receiver), plan.module.scopes[receiver]
    if scope and name in _given(scope):
        return scope in module.roles.blocks and name in _KEYS
    return (
        name.isidentifier() and module.is_before(history.PREFILLED_LAYERS) and (scope, name) in module.caches.built_here
    )


def _members(plan: Plan, names: Collection[str]) -> None:
    module = plan.module
    for receiver, _ in module.receivers(names):
        is_own = dotted(receiver) in ("self", "cls", "args") or called(receiver) in ("super", "past_of", "old_past")
        is_made_old = _is_made_old(plan, receiver)
        if not (is_own or is_made_old or module.origin(receiver)):
            plan.wrap(receiver, "old_cache")


def _lengths(plan: Plan) -> None:
    if plan.crosses(history.PREFILLED_LAYERS):
        _members(plan, _LENGTHS)
    elif plan.crosses(history.NO_MAX_CACHE_SHAPE):
        _members(plan, ("get_max_cache_shape",))


def _old_class(plan: Plan) -> str:
    return "ListCache" if plan.module.is_before(history.PREFILLED_LAYERS) else "IndexedCache"


def _lists(plan: Plan) -> None:
    module = plan.module
    if plan.crosses(history.PREFILLED_LAYERS):
        _members(plan, _LISTS)
        for node in module.all(cst.Call):
            if module.stock_name(node.func) == "DynamicCache" and not node.args:
                plan.replace(node.func, "ListCache", "ListCache")
            elif (
                module.stock_name(node.func) in ("StaticCache", "SlidingWindowCache")
                and len(node.args) > len(keywords(node)) + 1
            ):
                plan.leave(
                    node,
                    "the parameters of the static caches have moved",
                    "pass `config` and `max_cache_len` by keyword",
                )
    elif plan.crosses(history.CACHE_TRIPLES) and module.caches.shows_pairs:
        for node in module.all(cst.Call):
            if module.stock_name(node.func) == "DynamicCache":
                plan.replace(node.func, "IndexedCache", "IndexedCache")


def _converters(plan: Plan) -> None:
    module = plan.module
    if not plan.crosses(history.VERSION_FIVE):
        return
    _members(plan, ("to_legacy_cache",))
    for node in module.attributes("from_legacy_cache"):
        if module.stock_name(node.value) == "DynamicCache":
            plan.replace(node.value, _old_class(plan), _old_class(plan))
        elif name := module.stock_name(node.value):
            plan.leave(node, f"`{name}.from_legacy_cache` is gone", "pass the pairs to the constructor")


def _crop(plan: Plan) -> None:
    module = plan.module
    if not module.may_be_before(history.RELATIVE_CROP) or plan.options.target < history.RELATIVE_CROP:
        return
    for method in module.attributes("crop") if module.caches.nodes or "Cache" in module.code else ():
        node, scope = module.call_of(method), module.scopes[method]
        if not node or len(node.args) != 1 or isinstance(node.args[0].value, cst.UnaryOperation | cst.Tuple):
            continue
        is_handed_in = (
            scope and dotted(method.value).partition(".")[0] in parameters(scope) and dotted(method.value) != "self"
        )
        if (method.value in module.caches.nodes or is_handed_in) and keywords(node).keys() <= {"max_length"}:

            def change(new: cst.Call) -> cst.Call:
                cropped = call("crop_cache", cst.ensure_type(new.func, cst.Attribute).value, new.args[0].value)
                return (
                    cropped if module.is_before(history.RELATIVE_CROP) else with_argument(cropped, "zero_empties=False")
                )

            plan.edit(node, change, "crop_cache")


def _subclass(plan: Plan) -> None:
    module = plan.module
    for cls in module.roles.classes.values():
        bases = [it.value for it in cls.bases if module.stock_name(it.value) in ("Cache", "DynamicCache")]
        update = module.roles.methods(cls).get("update")
        if not bases:
            continue
        has_lists = any(cls in module.ancestors(it) for it in module.attributes(*_LISTS))
        if plan.crosses(history.PREFILLED_LAYERS) or (has_lists and module.may_be_before(history.PREFILLED_LAYERS)):
            plan.replace(bases[0], "ListCache", "ListCache")
        elif update and not update.params.star_kwarg and plan.crosses(history.PLAIN_KEYWORD):
            plan.edit(update.params, lambda new: new.with_changes(star_kwarg=cst.Param(cst.Name("kwargs"))))
        keys = {string(it) for it in module.all(cst.SimpleString) if module.scopes[it] is update}
        is_fed = module.has(r"cache_kwargs *= *\{|layer_idx, *\{")
        if (
            update
            and keys & {"cos", "sin", "cache_position"}
            and not is_fed
            and plan.options.target >= history.NO_CACHE_KWARGS
        ):
            plan.leave(cls, "stock attention no longer passes `cache_kwargs` to `update`", BY_HAND)


def _model_given(plan: Plan, built: cst.Call) -> str | None:
    """The one model that this cache is handed to, if its name already stands for it where the cache is built."""
    module, scope = plan.module, plan.module.scopes[built]
    uses = {built, *(it for target in module.assigned_to(built) for it in module.uses(scope, dotted(target)))}
    takers = (callee_of(it) for it in module.all(cst.Call) if keywords(it).get(KEYWORD) in uses)
    models = {
        re.sub(r"\.(?:generate|forward)$", "", dotted(it)) for it in takers if dotted(it) not in module.caches.functions
    }
    if len(models) != 1 or not (model := models.pop()):
        return None
    return (
        None if any(module.is_stored(it) and module.is_after(it, built) for it in module.uses(scope, model)) else model
    )


def _sink_cache(plan: Plan) -> None:
    module = plan.module
    for node in (it for it, path in module.stock_references if path.endswith(".SinkCache")):
        built = module.call_of(node)
        model = built and _model_given(plan, built)
        if plan.options.vendors or isinstance(module.parents[module.parents[node]], cst.ClassDef):
            continue  # `removed-names` leaves it to a person
        if model and built:
            plan.add_argument(built, f"config={model}.config")
        elif built:
            plan.leave(node, "`SinkCache` is gone from transformers", "pass `config=model.config` to kvcompat's")
        plan.replace(node, "kvcompat.SinkCache", "", home="kvcompat")


KEYWORD_RULE = Rule("cache-keyword", "write `cache` for `past_key_values`", (KEYWORD,), _keyword)
READS = Rule("tuple-reads", "read a cache from an output or from keywords in its old form", _KEYS, _reads)
PASSING = Rule(
    "tuple-passing",
    "adapt calls of a model, and functions of pairs",
    (KEYWORD, "use_cache", "return_dict", "cache_position", "output_attentions", "inputs_embeds"),
    _passing,
)
REUSE = Rule(
    "cache-reuse",
    "report a cache that is used again, where the date leaves its meaning open",
    (KEYWORD, "return_dict"),
    _reuse,
)
LENGTHS = Rule("cache-lengths", "restore seen_tokens, get_usable_length and the capacity methods", _LENGTHS, _lengths)
LISTS = Rule("cache-lists", "restore key_cache and value_cache", (*_LISTS, "DynamicCache", "StaticCache"), _lists)
CONVERTERS = Rule("cache-converters", "restore from_legacy_cache and to_legacy_cache", ("_legacy_cache",), _converters)
CROP = Rule("cache-crop", "crop a cache to a length", (".crop",), _crop)
SUBCLASS = Rule("cache-subclass", "give a subclass of Cache the base that it was written on", ("Cache)",), _subclass)
SINK_CACHE = Rule("sink-cache", "replace SinkCache with kvcompat's", ("SinkCache",), _sink_cache)

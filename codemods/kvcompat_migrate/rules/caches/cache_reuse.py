"""A tuple never changed, so one prefix served many continuations. A model now extends the `Cache` it is given."""

import ast
from collections.abc import Iterator

from kvcompat_migrate.analysis import caches, containers, relevance
from kvcompat_migrate.analysis.caches import Flow, Form, Variable
from kvcompat_migrate.analysis.liveness import later_reads
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.rules.caches import tuple_passing, tuple_reads
from kvcompat_migrate.syntax import match

_HARMLESS_CALLS = ("len", "type", "isinstance", "hasattr")


def run(plan: Plan) -> None:
    module = plan.module
    if relevance.has_own_model(module):
        return
    flow = caches.flow(module)
    has_tuples = any(not flow.form(node) & Form.BUILT for node in tuple_reads.tuple_uses(flow))
    is_old, may_be_old = has_tuples and not _is_recent(flow), has_tuples or not _is_recent(flow)
    for use, variable in dict(_continued_twice(flow)).items():
        if relevance.imported_tuple_model(module):
            return
        if is_old and not (variable and _is_only_inspected(flow, variable, use)):
            plan.wrap(use, plan.name("as_cache"))
        elif may_be_old and flow.form(use) & Form.MODEL:
            reason = "this cache is used again after a model has extended it, which a tuple never was"
            plan.leave(use, reason, "pass kvcompat.helpers.as_cache(...) for a copy, or opt out if that is meant")


def _continued_twice(flow: Flow) -> Iterator[tuple[ast.expr, Variable | None]]:
    """Each use of a cache that needs it to stay as it is, and its variable unless it comes from a container."""
    for variable, uses in flow.uses.items():
        form = flow.form(uses[0])
        if not form & (Form.MODEL | Form.GIVEN) or form & Form.BUILT or _has_cache_members(flow, uses):
            continue
        for use in uses:
            if not match.is_read(use) or (tuple_passing.is_pairs(flow, use) and use in flow.handed_over()):
                continue
            if _is_reused(flow, variable, use) or _is_snapshot(flow, variable, use):
                yield use, variable
    yield from ((value, None) for value in flow.handed_over() if _stays_in_container(flow, value))


def _stays_in_container(flow: Flow, value: ast.expr) -> bool:
    """Whether a cache is handed to a model from a list or dictionary that goes on holding it, and not its successor."""
    module = flow.module
    taken = module.resolve(value)
    container = containers.taken_from(taken)
    if not container or not flow.holds_caches(container) or match.calls(taken, "pop"):
        return False
    return not any(
        match.same(holder, container) and holder.lineno >= value.lineno and module.scope(holder) is module.scope(value)
        for holder, _ in containers.stored(module)
    )


def _is_only_inspected(flow: Flow, variable: Variable, use: ast.expr) -> bool:
    """A look at the cache after a call, by code that never takes the new one, may well expect to see it grown."""
    module = flow.module
    reads, _ = later_reads(module, module.statement(use), variable[1])
    outputs = (node for node in module.scope(use).nodes(ast.Attribute) if node.attr == "past_key_values")
    takes_new = any(node.lineno >= use.lineno for node in outputs)
    return bool(reads) and not takes_new and not _repeats(flow, use) and not any(_extends(flow, read) for read in reads)


def _repeats(flow: Flow, use: ast.expr) -> bool:
    return any(isinstance(item, ast.ListComp | ast.GeneratorExp | ast.DictComp) for item in flow.module.ancestors(use))


def _has_cache_members(flow: Flow, uses: list[ast.expr]) -> bool:
    return any(isinstance(flow.module.parent(use), ast.Attribute) for use in uses)


def _is_recent(flow: Flow) -> bool:
    return any(origin.startswith("transformers") and "Cache" in origin for origin in flow.module.imports.values())


def _extends(flow: Flow, node: ast.expr, seen: frozenset[Variable] = frozenset()) -> bool:
    """Whether this use hands the cache to a model, directly or by way of a function or another variable."""
    module = flow.module
    while isinstance(parent := module.parent(node), ast.IfExp | ast.BoolOp) and node in match.branches(parent):
        node = parent
    call, alias = module.receiver(node), module.target_of(node)
    found = flow.parameter(call, node) if call else None
    if alias and (variable := flow.variable(alias)):
        found = flow, variable
    if found and found[1] not in seen:
        other, variable = found
        return any(
            match.is_read(use) and _extends(other, use, seen | {variable}) for use in other.uses.get(variable, ())
        )
    return call is not None and node in flow.handed_over() and not match.called(call).endswith(("Output", "Past"))


def _is_reused(flow: Flow, variable: Variable, use: ast.expr) -> bool:
    module = flow.module
    if not _extends(flow, use, frozenset({variable})):
        return False
    statement = module.statement(use)
    if isinstance(statement, ast.Expr) and use in flow.handed_over() and statement.value is module.receiver(use):
        return False  # with its result thrown away, the call is only there to extend the cache
    reads, survives = later_reads(module, statement, variable[1])
    reads = [read for read in reads if _looks_inside(flow, read)]
    is_kept = survives and variable[0] is not module.scope(use).node and not _is_set_here(flow, use)
    return bool(reads or _repeats(flow, use) or is_kept) and not _feeds_itself(flow, use, reads)


def _looks_inside(flow: Flow, read: ast.expr) -> bool:
    parent = flow.module.parent(read)
    return not isinstance(parent, ast.Compare) and not match.calls(parent, *_HARMLESS_CALLS)


def _is_set_here(flow: Flow, use: ast.expr) -> bool:
    return any(flow.module.scope(write) is flow.module.scope(use) for write in flow.writes(use))


def _feeds_itself(flow: Flow, use: ast.expr, reads: list[ast.expr]) -> bool:
    """A loop that feeds each output back in and never takes the new cache can only mean an update in place."""
    module, call = flow.module, flow.module.receiver(use)
    loop = next((item for item in module.ancestors(use) if isinstance(item, ast.For | ast.While)), None)
    if not call or not loop or use not in reads or use not in flow.handed_over():
        return False
    pairs = [found for node in ast.walk(loop) if (found := match.assignment(node))]
    derived = {name for target, value in pairs if module.contains(value, call) for name in match.names_in(target)}
    for _ in pairs:
        derived |= {
            name for target, value in pairs if match.names_in(value) & derived for name in match.names_in(target)
        }
    return any(match.names_in(value) & derived for value in match.arguments(call))


def _is_snapshot(flow: Flow, variable: Variable, use: ast.expr) -> bool:
    """Whether the cache is put aside here, and then extended."""
    module = flow.module
    holder = module.parent(use) if isinstance(module.parent(use), ast.Tuple | ast.List | ast.Dict) else use
    is_kept = match.calls(module.receiver(holder), "append") or module.target_of(use) or module.target_of(holder)
    if not is_kept or use in flow.handed_over():
        return False
    reads, _ = later_reads(module, module.statement(use), variable[1])
    return any(_extends(flow, read, frozenset({variable})) for read in reads if read is not use)


RULE = Rule("cache-reuse", "copy a cache that is continued more than once", ("past_key_values",), run)

"""Models no longer accept a list of (key, value) pairs as their cache."""

import ast

from kvcompat_migrate.analysis import caches, relevance
from kvcompat_migrate.analysis.caches import Flow, Form
from kvcompat_migrate.analysis.pairs import SEQUENCE_CALLS
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.rules.caches import tuple_reads
from kvcompat_migrate.syntax import match

_SEQUENCES = (ast.List, ast.Tuple, ast.ListComp)


def run(plan: Plan) -> None:
    module = plan.module
    if relevance.has_tuple_model(module):
        return
    flow = caches.flow(module)
    values = [value for value in flow.handed_over() if is_pairs(flow, value)]
    for statement in module.nodes(ast.Return):
        results = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
        values += [value for value in results if value and flow.returns_pairs(statement, value)]
    for call in module.nodes(ast.Call):
        for value in match.arguments(call):
            found = flow.parameter(call, value) if flow.form(value) & Form.PAIRS else None
            if found and found[0] is not flow and found[0].of(found[1]) & Form.CACHE:
                values.append(value)
    if relevance.has_own_model(module):  # it converts by itself, except for what it hands to beam search
        values = [value for value in values if getattr(module.scope(value).node, "name", "") == "_reorder_cache"]
    for value in dict.fromkeys(values):
        if own := relevance.imported_tuple_model(module):
            plan.leave(value, f"this may be the tuple cache of the model in {own.name}", "port that model first")
        elif not _is_converted(flow, value):
            plan.wrap(value, plan.name("as_cache"))


def is_pairs(flow: Flow, value: ast.expr, depth: int = 0) -> bool:
    """Whether a value that is known to be a cache may be a plain sequence."""
    for branch in match.branches(value):
        if flow.form(branch) & Form.PAIRS or isinstance(branch, _SEQUENCES):
            return True
        if match.calls(branch, *SEQUENCE_CALLS, "split", "unbind", "load"):
            return True
        if flow.form(branch) == Form.DERIVED and any(map(flow.is_read_as_layers, flow.mentions(branch))):
            return True
        if depth < 4 and any(is_pairs(other, source, depth + 1) for other, source in _sources(flow, branch)):
            return True
    return False


def _sources(flow: Flow, node: ast.expr) -> list[tuple[Flow, ast.expr]]:
    if isinstance(node, ast.Call):
        found = flow.function(node)
        if not found:
            return []
        other, returns = caches.flow(found.module), found.module.scopes[found.node].nodes(ast.Return)
        return [(other, item.value) for item in returns if item.value and not _is_wrapped(other, item, item.value)]
    return [(flow, value) for write in flow.writes(node) if (value := flow.module.value_of(write))]


def _is_wrapped(flow: Flow, statement: ast.Return, value: ast.expr) -> bool:
    return flow.returns_pairs(statement, value) and relevance.is_about_transformers(flow.module)


def _is_converted(flow: Flow, value: ast.expr) -> bool:
    """Whether the last thing to happen to a variable, whatever the path, is that it is made a Cache."""
    module = flow.module
    writes = [use for use in flow.writes(value) if module.scope(use) is module.scope(value)]
    last = max((write for write in writes if write.lineno < value.lineno), key=match.position, default=None)
    dominates = last is not None and module.contains(module.parent(module.statement(last)), value)
    is_built = last is not None and flow.form(module.value_of(last)) == Form.BUILT
    return is_built and (dominates or bool(tuple_reads.type_tests(flow, value)))


RULE = Rule("tuple-passing", "turn lists of pairs into a Cache before they reach a model", caches.TRIGGERS, run)

"""A model's cache was a tuple of (key, value) pairs. It is now a `Cache`, which cannot be indexed or unpacked so."""

import ast

from kvcompat_migrate.analysis import caches, relevance
from kvcompat_migrate.analysis.append import TOKEN_AXES
from kvcompat_migrate.analysis.caches import Flow, Form
from kvcompat_migrate.analysis.project import Definition
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import atom

_ITERATING_CALLS = ("list", "tuple", "zip", "enumerate", "reversed", "iter", "map", "filter", "sum", "chain", "stack")


def run(plan: Plan) -> None:
    module = plan.module
    if relevance.has_tuple_model(module):
        return
    flow = caches.flow(module)
    for node in tuple_uses(flow):
        if obstacle := _obstacle(plan, flow, node):
            plan.leave(node, *obstacle)
        else:
            _rewrite(plan, flow, node)
    for call in module.nodes(ast.Call):
        for value in match.arguments(call):
            if flow.form(value) & Form.CACHE and _is_indexed_elsewhere(flow, call, value):
                plan.wrap(value, plan.name("as_pairs"))
        if _asks_only_for_tuple(flow, call):
            plan.leave(call, "the cache is no longer a tuple, so this test now fails", "handle a Cache here")


def tuple_uses(flow: Flow) -> list[ast.expr]:
    """The places where a cache is used as a sequence of layers."""

    def find() -> list[ast.expr]:
        kinds = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)
        nodes = (node for kind in kinds for node in flow.module.nodes(kind) if _is_used_as_sequence(flow, node))
        return [node for node in nodes if _is_cache(flow, node) and not _is_guarded(flow, node)]

    return flow.module.memo(tuple_uses, find)


def _is_indexed_elsewhere(flow: Flow, call: ast.Call, value: ast.expr) -> bool:
    """Whether a function in another file takes this cache apart, with nothing there to show that it is one."""
    other, variable = flow.parameter(call, value) or (flow, None)
    if other is flow or not variable or (other.of(variable) and relevance.is_about_transformers(other.module)):
        return False
    return any(_is_used_as_sequence(other, use) for use in other.uses.get(variable, ()))


def _is_cache(flow: Flow, node: ast.expr) -> bool:
    form = flow.form(node)
    return bool(form & Form.CACHE) or (bool(form & Form.DERIVED) and flow.is_read_as_layers(node))


def _is_used_as_sequence(flow: Flow, node: ast.expr) -> bool:
    parent = flow.module.parent(node)
    if isinstance(parent, ast.Subscript):
        return parent.value is node and not match.string(parent.slice)
    if isinstance(parent, ast.For | ast.comprehension):
        return parent.iter is node and not _is_modern_layer(parent.target)
    if isinstance(parent, ast.Call):
        loop = flow.module.parent(parent)
        is_modern = isinstance(loop, ast.For | ast.comprehension) and any(
            map(_is_modern_layer, getattr(loop.target, "elts", ()))
        )
        return node in parent.args and match.calls(parent, *_ITERATING_CALLS) and not is_modern
    return isinstance(parent, ast.Starred) or (isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add))


def _is_modern_layer(target: ast.expr) -> bool:
    """Since 5.0 iteration gives three items a layer."""
    return isinstance(target, ast.Tuple) and (
        len(target.elts) == 3 or any(isinstance(i, ast.Starred) for i in target.elts)
    )


def type_tests(flow: Flow, node: ast.expr) -> list[ast.Call]:
    """The `isinstance` and `hasattr` calls that the function makes on this variable."""
    calls = (call for call in flow.module.scope(node).nodes(ast.Call) if match.asks(call, "isinstance", "hasattr"))
    return [call for call in calls if match.same(call.args[0], node)]


def _is_guarded(flow: Flow, node: ast.expr) -> bool:
    """Code that asks what kind of cache it has keeps its tuple branch for tuples."""
    module = flow.module
    for call in type_tests(flow, node):
        for test in module.tests_above(call)[:1]:
            returns = isinstance(test, ast.If) and isinstance(test.body[-1], ast.Return) and test.lineno < node.lineno
            if module.contains(test.test, call) and (module.contains(test, node) or returns):
                return True
    return False


def _asks_only_for_tuple(flow: Flow, call: ast.Call) -> bool:
    if not match.asks(call, "isinstance") or not flow.form(call.args[0]) & Form.MODEL:
        return False
    test = flow.module.parent(call)
    asks = match.names_in(call.args[1]) <= {"tuple", "list", "Tuple", "List"}
    if isinstance(test, ast.If):
        return asks and not test.orelse and not any("ache" in name for name in map(match.called, ast.walk(test)))
    return asks and isinstance(test, ast.Assert)


def _obstacle(plan: Plan, flow: Flow, node: ast.expr) -> tuple[str, str] | None:
    module = plan.module
    if own := relevance.imported_tuple_model(module):
        return f"this may be the tuple cache of the model in {own.name}", "port that model first"
    if match.dotted(node) == "self":
        return "a Cache can no longer be indexed", "use self.layers[i].keys and .values"
    layer = module.parent(node)
    if _is_given_to_a_model(plan, node) and not _length(plan, layer):
        return "this model keeps a tuple cache of its own", "call update() on the Cache, which starts empty, not None"
    part = module.parent(layer) if isinstance(layer, ast.Subscript) else None
    target = layer.target if isinstance(layer, ast.For | ast.comprehension) else None
    if isinstance(layer, ast.Subscript) and not isinstance(layer.slice, ast.Slice):
        target = module.target_of(layer)
    is_further = isinstance(part, ast.Subscript) and part.value is layer and match.integer(part.slice) in (2, 3)
    if is_further or match.is_tuple(target, 4):
        return (
            "this cache has more than a key and a value a layer",
            "use its self_attention_cache and cross_attention_cache",
        )
    if (
        isinstance(part, ast.Subscript)
        and part.value is layer
        and not match.is_read(part)
        and not flow.form(node) & Form.PAIRS
    ):
        return "a layer of a Cache cannot be assigned to in parts", "use kvcompat.helpers.write_layer"
    return None


def _is_given_to_a_model(plan: Plan, node: ast.expr) -> bool:
    """Whether this is the cache that `generate` hands to a model's forward."""
    scope, owner = plan.module.scope(node), plan.module.owner(node)
    is_forward = (
        scope.function is not None and scope.function.name == "forward" and match.dotted(node) in scope.parameters
    )
    return is_forward and owner is not None and bool(Definition(plan.module, owner).stock_bases())


def _rewrite(plan: Plan, flow: Flow, node: ast.expr) -> None:
    module = plan.module
    layer = module.parent(node)
    if isinstance(layer, ast.Subscript) and not match.is_read(layer):
        statement = module.statement(layer)
        found = match.assignment(statement)
        if flow.form(node) & Form.PAIRS:
            return  # a tuple could not be assigned to, so by now it is the code's own list
        if found and found[0] is layer and not isinstance(layer.slice, ast.Slice):
            value = ("(", found[1], ")") if isinstance(found[1], ast.Tuple) and plan.is_bare(found[1]) else (found[1],)
            plan.replace(statement, plan.name("write_layer"), "(", node, ", ", layer.slice, ", ", *value, ")")
        else:
            plan.leave(node, "the layers of a Cache cannot be changed like this", "use kvcompat.helpers.write_layer")
    elif (
        (length := _length(plan, layer))
        and flow.form(node) & Form.CACHE
        and not flow.form(node) & Form.PAIRS
        and not _is_unknown(flow, node)
    ):
        assert isinstance(layer, ast.Subscript)
        index = () if match.integer(layer.slice) == 0 else (layer.slice,)
        plan.replace(length, *atom(node), ".get_seq_length(", *index, ")")
    else:
        plan.wrap(node, plan.name("as_pairs"))


def _is_unknown(flow: Flow, node: ast.expr) -> bool:
    """Whether the value may come from a function that still returns pairs."""
    values = map(flow.module.value_of, flow.writes(node)) if flow.variable(node) else [node]
    return any(isinstance(value, ast.Call) and (flow.form(value) or Form.DERIVED) & Form.DERIVED for value in values)


def _length(plan: Plan, layer: ast.AST) -> ast.AST | None:
    """The whole of `layer[0].shape[2]`."""
    part = plan.module.parent(layer)
    if (
        not isinstance(layer, ast.Subscript)
        or isinstance(layer.slice, ast.Slice)
        or not isinstance(part, ast.Subscript)
    ):
        return None
    for node in list(plan.module.ancestors(part))[:3]:
        size = match.axis_size(node)
        if size and size[0] is part and size[1] in TOKEN_AXES and match.integer(part.slice) in (0, 1):
            return node
    return None


RULE = Rule("tuple-reads", "rewrite past[0][0].shape[2], loops over layers, and slicing", caches.TRIGGERS, run)

"""Work out which layer a newly built attention module, or decoder layer, is for."""

import ast

from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.syntax import match

STOCK_CLASSES = {
    *(
        model + part
        for model in ("Llama", "Mistral", "Mixtral", "Qwen2", "Gemma", "OPT")
        for part in ("Attention", "DecoderLayer")
    ),
    *("GPTNeoXAttention", "GPTNeoXLayer"),
}
_SLOTS = ("self_attn", "attention")
_MOVES = ("to", "cuda", "cpu", "half", "float", "bfloat16", "eval", "train")


def layer_index(module: Module, call: ast.Call, has_parameter: bool) -> str | None:
    """Code for the index of the module that the new one replaces. `has_parameter`: `layer_idx` is in scope."""
    built = _moved(module, call)
    variable = module.target_of(built)
    holders = (
        [_moved(module, read) for read in module.scope(call).reads(variable.id)]
        if isinstance(variable, ast.Name)
        else [built]
    )
    found = {index for holder in holders if (index := _replaced(module, holder, call, has_parameter))}
    index = found.pop() if len(found) == 1 else None
    return index if index and _is_known_by(module, index, call) else None


def _moved(module: Module, node: ast.expr) -> ast.expr:
    """The whole of `node.to(device)`."""
    while match.last_name(member := module.parent(node)) in _MOVES and (outer := module.call_of(member)):
        node = outer
    return node


def _replaced(module: Module, value: ast.expr, call: ast.Call, has_parameter: bool) -> str | None:
    code, target, setter = module.source.code, module.target_of(value), module.receiver(value)
    if isinstance(target, ast.Attribute) and target.attr in _SLOTS:
        if match.dotted(target.value) == "self":
            return "layer_idx" if has_parameter else None
        return _counter(module, target.value) or f"{code(target)}.layer_idx"
    if isinstance(target, ast.Subscript) and match.last_name(target.value) == "layers":
        return _counter(module, target) or f"{code(target)}.self_attn.layer_idx"
    if isinstance(target, ast.Subscript) and match.last_name(target.value) == "_modules":
        return _checked(module, call) or f"{code(target)}.layer_idx"
    if match.calls(setter, "setattr") and len(setter.args) == 3:
        return _checked(module, call) or f"getattr({code(setter.args[0])}, {code(setter.args[1])}).layer_idx"
    is_placed = match.calls(setter, "add_module", "set_submodule", "register_module")
    return _checked(module, call) if is_placed or isinstance(module.parent(value), ast.Return) else None


def _is_known_by(module: Module, index: str, call: ast.Call) -> bool:
    """Whether every variable in the code for an index has its value by the time of the call."""
    scope = module.scope(call)
    names = {
        node.id for node in ast.walk(ast.parse(f"({index})")) if isinstance(node, ast.Name)
    } - scope.parameters.keys()
    return all(min((write.lineno for write in scope.writes(name)), default=0) <= call.lineno for name in names)


def _counter(module: Module, layer: ast.expr) -> str | None:
    """`i`, for `layers[i]` inside `for i in range(...)`."""
    if not isinstance(layer, ast.Subscript) or match.last_name(layer.value) != "layers":
        return None
    loops = (item for item in module.ancestors(layer) if isinstance(item, ast.For))
    counts = any(
        match.same(loop.target, layer.slice) and match.calls(loop.iter, "range") and len(loop.iter.args) == 1
        for loop in loops
    )
    return match.dotted(layer.slice) if counts else None


def _checked(module: Module, call: ast.Call) -> str | None:
    """The index of `old`, inside `if isinstance(old, LlamaAttention)`."""
    for test in module.tests_above(call):
        check = test.test
        in_body = isinstance(test, ast.If) and any(module.contains(item, call) for item in test.body)
        if in_body and match.asks(check, "isinstance") and (old := match.dotted(check.args[0])):
            stock = module.stock_name(check.args[1])
            if stock in STOCK_CLASSES:
                part = "" if stock.endswith("Attention") else ".attention" if "NeoX" in stock else ".self_attn"
                return f"{old}{part}.layer_idx"
    return None

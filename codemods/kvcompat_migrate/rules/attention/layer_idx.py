"""All layers share one `Cache`, so each attention module has to know which layer it is."""

import ast

from kvcompat_migrate.analysis import attention, families, relevance, slots
from kvcompat_migrate.analysis.project import Definition, Module
from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match

_NAME = "layer_idx"


def run(plan: Plan) -> None:
    module = plan.module
    if relevance.has_own_model(module) and not families.models_imported(module):
        return
    owners = [owner for owner in module.nodes(ast.ClassDef) if _lacks_parameter(plan, Definition(module, owner))]
    for owner in owners:
        _add_parameter(plan, owner)
    for call in module.nodes(ast.Call):
        if _needs_argument(plan, call):
            _add_argument(plan, call)
    for owner in filter(plan.changes, owners):
        _report_indirect_uses(plan, owner)
    plan.new_parameters += [*owners, *(item.owner for item in attention.legacy_forwards(module) if item.owner)]


def _is_legacy(found: Definition) -> bool:
    return any(forward.owner is found.node for forward in attention.legacy_forwards(found.module))


def _initialiser(found: Definition) -> match.Function | None:
    return match.methods(found.node).get("__init__") if isinstance(found.node, ast.ClassDef) else None


def _stores_index(found: Definition) -> bool:
    owners = [(module, owner) for module, owner in found.lineage() if isinstance(owner, ast.ClassDef)]
    nodes = (node for module, owner in owners for node in module.within(owner, ast.Attribute) if node.attr == _NAME)
    return any(match.dotted(node.value) == "self" and not match.is_read(node) for node in nodes)


def _super_call(module: Module, initialiser: match.Function) -> ast.Call | None:
    return next((call for call in module.scopes[initialiser].nodes(ast.Call) if match.calls(call, "__init__")), None)


def _skips_base(call: ast.Call) -> bool:
    return match.dotted(call.func).endswith("Module.__init__")


def _lacks_parameter(plan: Plan, found: Definition) -> bool:
    """Whether the class's own `__init__` has to take the index, or pass it to its base, and does not yet."""
    initialiser = _initialiser(found)
    if not initialiser or not isinstance(found.node, ast.ClassDef):
        return False
    call = _super_call(found.module, initialiser)
    if _base_needs_index(plan, found) and not (call and _skips_base(call)):
        return (
            call is not None and not match.has_unpacking(call) and not _passes_index(call, _base_position(found, call))
        )
    subclasses = (
        Definition(found.module, item.owner) for item in attention.legacy_forwards(found.module) if item.owner
    )
    serves = _is_legacy(found) or any(found in item.lineage() and not _initialiser(item) for item in subclasses)
    return serves and not _stores_index(found)


def _base_needs_index(plan: Plan, found: Definition) -> bool:
    if any(found.module.stock_name(base) in slots.STOCK_CLASSES for base in getattr(found.node, "bases", ())):
        return True
    return any(_takes_index(plan, base) for base in found.lineage()[1:2])


def _base_position(found: Definition, call: ast.Call) -> int:
    base = next(iter(found.lineage()[1:]), None)
    explicit_self = bool(call.args) and match.dotted(call.args[0]) == "self"
    return (_position(base) if base else 1) + explicit_self


def _position(found: Definition) -> int:
    """Where a positional index would go among the arguments."""
    method = found.method("__init__")
    if not method or not isinstance(method.node, match.Function):
        return 1
    names = [item.arg for item in (*method.node.args.posonlyargs, *method.node.args.args)][1:]
    return names.index(_NAME) if _NAME in names else 1 if method.node.args.vararg else len(names) + 1


def _passes_index(call: ast.Call, position: int) -> bool:
    return match.argument(call, position, _NAME) is not None


def _is_its_own_base(found: Definition) -> bool:
    """`class Attention(Attention)` redefines a name, which lookups by name cannot tell from a cycle."""
    bases = (module.definition(base) for module, node in found.lineage() for base in getattr(node, "bases", ()))
    return found in bases


def _takes_index(plan: Plan, found: Definition) -> bool:
    """Whether building this class needs an index, once the run is done."""
    if not isinstance(found.node, ast.ClassDef) or _is_its_own_base(found):
        return False
    initialiser = _initialiser(found)
    if _lacks_parameter(plan, found):
        other = plan.of(found.module)
        return not other.is_left(found.node) and (other is plan or other.changes(found.node))
    if not initialiser or (initialiser.args.kwarg and _NAME not in found.module.scopes[initialiser].parameters):
        return _base_needs_index(plan, found)
    if _NAME not in found.module.scopes[initialiser].parameters:
        return False
    if _NAME not in match.defaults(initialiser):
        forward = found.method("forward")
        return bool(found.stock_bases()) or (
            forward is not None
            and any(node.attr == _NAME for node in forward.module.scopes[forward.node].nodes(ast.Attribute))
        )
    return _is_legacy(found) and plan.of(found.module).changes(found.node)


def _add_parameter(plan: Plan, owner: ast.ClassDef) -> None:
    found = Definition(plan.module, owner)
    initialiser = _initialiser(found)
    assert initialiser
    plan.join(owner)
    scope, call = plan.module.scopes[initialiser], _super_call(plan.module, initialiser)
    if _NAME not in scope.parameters:
        plan.claim(initialiser, _NAME)
        spec = initialiser.args
        keyword_only = bool(spec.defaults) and not spec.vararg and not spec.kwonlyargs
        annotated = any(item.annotation for item in scope.parameters.values())
        parameter = f"{_NAME}: int" if annotated else _NAME
        plan.change_parameters(initialiser, append=("*", parameter) if keyword_only else (parameter,))
    if not _base_needs_index(plan, found) or (call and _skips_base(call)):
        if call:
            plan.insert_after(plan.module.statement(call), f"self.{_NAME} = {_NAME}")
        else:
            plan.insert_first(initialiser, f"self.{_NAME} = {_NAME}")
    elif (
        call
        and "OPTAttention" in found.stock_bases()
        and not match.keyword(call, "config")
        and "config" not in match.names_in(call)
    ):
        plan.leave(call, "OPTAttention is now built from a config", "pass config and layer_idx")
    elif call:
        plan.change_arguments(call, append=(f"{_NAME}={_NAME}",))


def _needs_argument(plan: Plan, call: ast.Call) -> bool:
    if not isinstance(call.func, ast.Name | ast.Attribute) or (match.has_unpacking(call) and _NAME in plan.module.text):
        return False
    if plan.module.stock_name(call.func) in slots.STOCK_CLASSES:
        return not _passes_index(call, 1) or match.keyword(call, "embed_dim") is not None
    name = match.called(call)
    is_class_name = plan.module.imports.get(name, name).rpartition(".")[2].lstrip("_")[:1].isupper()
    if not is_class_name and name not in plan.module.definitions:
        return False  # spares loading the file of every imported function
    found = plan.module.definition(call.func)
    return found is not None and _takes_index(plan, found) and not _passes_index(call, _position(found))


def _add_argument(plan: Plan, call: ast.Call) -> None:
    module, owner = plan.module, plan.module.owner(call)
    has_parameter = _NAME in module.scope(call).parameters or bool(
        owner and _lacks_parameter(plan, Definition(module, owner))
    )
    is_old_opt = match.keyword(call, "embed_dim") and module.stock_name(call.func)
    index = None if is_old_opt else slots.layer_index(module, call, has_parameter)
    if index is None:
        plan.leave(call, f"cannot tell which layer this {match.called(call)} is for", f"pass {_NAME}")
    else:
        plan.change_arguments(call, append=(f"{_NAME}={index}",))


def _report_indirect_uses(plan: Plan, owner: ast.ClassDef) -> None:
    """A class that is kept in a table or a variable is built somewhere that cannot be seen."""
    module = plan.module
    for read in module.top.reads(owner.name):
        parent = module.parent(read)
        found = match.assignment(parent)
        is_stored = isinstance(parent, ast.Dict | ast.IfExp) or (found and not module.stock_name(found[0]))
        if is_stored or match.calls(module.receiver(read), "partial"):
            plan.leave(read, f"{owner.name} now takes {_NAME}, and is built indirectly", "pass it wherever that is")


RULE = Rule(
    "layer-idx",
    "give attention modules a layer_idx, and pass it where they are built",
    (*attention.TRIGGERS, "Attention", "Attn", "self_attn", ".attention", "DecoderLayer"),
    run,
    joint=True,
    follows_imports=True,
)

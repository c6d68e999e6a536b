"""Follow a model's cache through variables, attributes and calls.

The analysis ignores the order of statements: a variable has every form that any assignment gives it.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Collection
from enum import Flag, auto
from typing import Any

from kvcompat_migrate.analysis import attention, containers, pairs
from kvcompat_migrate.analysis.project import Definition, Module
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope

TRIGGERS = ("past_key_value", "past[", " in past", "use_cache", "DynamicCache", "StaticCache", "cache_utils")
_CACHE_METHODS = {"get_seq_length", "get_usable_length", "to_legacy_cache", "batch_repeat_interleave", "reorder_cache"}
_TENSOR_MEMBERS = {
    *("shape", "size", "device", "dtype", "ndim", "dim"),
    *("to", "squeeze", "view", "transpose", "contiguous"),
}
_OUR_CACHES = re.compile(r"kvcompat\.\w+Cache")
_MAX_ROUNDS = 6


class Form(Flag):
    NONE = 0
    MODEL = auto()  # from a model's output: a tuple on old releases, now a Cache
    BUILT = auto()  # constructed by this code, so a Cache on every release
    GIVEN = auto()  # a parameter, or known only by its use
    PAIRS = auto()  # a list or tuple of (key, value)
    DERIVED = auto()  # from an unknown function, and so a cache only if it is used as one
    CACHE = MODEL | BUILT | GIVEN


Variable = tuple[ast.AST, str]


def flow(module: Module) -> "Flow":
    return module.memo(Flow, lambda: Flow(module), then=Flow.solve)


def is_cache_class(module: Module, node: ast.expr) -> bool:
    found = module.definition(node)
    if found and isinstance(found.node, ast.ClassDef):
        return found.derives_from("Cache")
    return module.stock_name(node).endswith("Cache") or bool(_OUR_CACHES.fullmatch(module.origin(node)))


def cache_subclass(module: Module, node: ast.AST) -> ast.ClassDef | None:
    """The subclass of a transformers cache that this node is in."""
    owner = module.owner(node)
    return owner if owner and Definition(module, owner).derives_from("Cache") else None


class Flow:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._forms: dict[Variable, Form] = defaultdict(lambda: Form.NONE)
        self._excluded: set[Variable] = set()
        self._variables: dict[Any, Variable] = {
            name: (module.home(name).node, name.id) for name in module.nodes(ast.Name)
        }
        #: Every mention of each variable.
        self.uses: dict[Variable, list[ast.expr]] = defaultdict(list)
        for node in reversed(module.nodes(ast.Attribute)):  # inner ones first
            if base := self._variables.get(node.value):
                owner = module.owner(node) if base[1] == "self" else None
                self._variables[node] = owner or base[0], f"{base[1]}.{node.attr}"
        for use, variable in self._variables.items():
            self.uses[variable].append(use)

    def variable(self, node: ast.AST) -> Variable | None:
        """`self.past` is one variable throughout its class, and `state.past` wherever `state` is."""
        return self._variables.get(node)

    def mentions(self, node: ast.AST) -> list[ast.expr]:
        """Every mention of the variable that this node is. There are none for any other expression."""
        return self.uses[variable] if (variable := self.variable(node)) else []

    def writes(self, node: ast.AST) -> list[ast.expr]:
        return [use for use in self.mentions(node) if not match.is_read(use)]

    def solve(self) -> None:
        self._seed()
        module = self.module
        writes = [(variable, use) for use, variable in self._variables.items() if not match.is_read(use)]
        for _ in range(_MAX_ROUNDS):
            before = dict(self._forms)
            for variable, target in writes:
                self._mark(variable, self._assigned(target))
            for statement in module.nodes(ast.Return):
                self._mark((module.scope(statement).node, "return"), self.form(statement.value))
            for call in module.nodes(ast.Call):
                self._pass(call)
            for container, item in module.memo(containers.stored, lambda: list(containers.stored(module))):
                self._mark(self._items(container), self.form(item) & Form.MODEL)
            if before == self._forms:
                break

    def _items(self, container: ast.AST | None) -> Variable | None:
        """All that a list or dictionary holds counts as one variable."""
        variable = self._variables.get(container)
        return variable and (variable[0], f"{variable[1]}[]")

    def holds_caches(self, container: ast.expr) -> bool:
        return bool(self.of(self._items(container)))

    def _mark(self, variable: Variable | None, form: Form) -> None:
        if form and variable and variable not in self._excluded:
            self._forms[variable] |= form

    def _seed(self) -> None:
        module = self.module
        for forward in attention.all_forwards(module):
            if forward.convention is attention.AttentionConvention.TUPLE:
                self._excluded.add((forward.function, forward.past))
            else:
                self._mark((forward.function, forward.past), Form.BUILT)
        for scope in module.scopes.values():
            for name, parameter in scope.parameters.items():
                self._seed_parameter(scope, name, parameter)
        for node in module.nodes(ast.Attribute):
            if node.attr in _CACHE_METHODS and not isinstance(module.resolve(node.value), ast.Call):
                own_method = match.dotted(node.value) == "self" and not cache_subclass(module, node)
                self._mark(self.variable(node.value), Form.NONE if own_method else Form.BUILT)
        for value in self.handed_over():
            for branch in match.branches(value):
                variable = self.variable(branch)
                if variable and not self.writes(branch):
                    self._mark(variable, Form.GIVEN)
                elif variable:
                    self._mark(variable, Form.DERIVED if all(map(module.value_of, self.writes(branch))) else Form.GIVEN)

    def _seed_parameter(self, scope: Scope, name: str, parameter: ast.arg) -> None:
        annotated = parameter.annotation and any(
            isinstance(node, ast.Name | ast.Attribute) and is_cache_class(self.module, node)
            for node in ast.walk(parameter.annotation)
        )
        if annotated or (name == "self" and cache_subclass(self.module, scope.node)):
            self._mark((scope.node, name), Form.BUILT)
        elif any(self._holds_tensors(read) for read in scope.reads(name)):
            self._excluded.add((scope.node, name))  # one layer's pair, whatever it is called
        elif getattr(scope.node, "name", "") == "from_legacy_cache":
            self._excluded.add((scope.node, name))
        elif name == "past_key_values" or (name == "past" and self._is_read_as_layers(scope, name)):
            self._mark((scope.node, name), Form.GIVEN)

    def _holds_tensors(self, read: ast.Name) -> bool:
        item = self.module.parent(read)
        if (found := match.assignment(item)) and match.is_pair(found[0]):
            return True
        member = self.module.parent(item)
        is_item = isinstance(item, ast.Subscript) and item.value is read
        return is_item and isinstance(member, ast.Attribute) and member.attr in _TENSOR_MEMBERS

    def _is_read_as_layers(self, scope: Scope, name: str) -> bool:
        return any(self.is_read_as_layers(read) for read in scope.reads(name))

    def is_read_as_layers(self, node: ast.expr) -> bool:
        """`x[i][0]` or `for k, v in x`: a use that makes little sense for anything but a tuple cache."""
        parent = self.module.parent(node)
        if isinstance(parent, ast.For | ast.comprehension):
            return parent.iter is node and match.is_pair(parent.target)
        outer = self.module.parent(parent)
        is_layer = isinstance(parent, ast.Subscript) and parent.value is node
        return is_layer and isinstance(outer, ast.Subscript) and match.integer(outer.slice) in (0, 1)

    def handed_over(self) -> Collection[ast.expr]:
        """The values given to a model as its cache: by keyword, through a dictionary, or in an output."""
        return self.module.memo(Flow.handed_over, lambda: dict.fromkeys(self._handed_over()))

    def _handed_over(self) -> list[ast.expr]:
        module = self.module
        calls = [(call, item) for call in module.nodes(ast.Call) if (item := match.keyword(call, "past_key_values"))]
        values: list[ast.expr | None] = [item.value for call, item in calls if not self.function(call)]
        for table in module.nodes(ast.Dict):
            values += [v for k, v in zip(table.keys, table.values, strict=True) if match.string(k) == "past_key_values"]
        for target in (*module.nodes(ast.Subscript), *module.nodes(ast.Attribute)):
            if not match.is_read(target) and _is_cache_field(target):
                values.append(module.value_of(target))
        return [value for value in values if value]

    def function(self, call: ast.Call) -> Definition | None:
        """The project's own function that a call runs. A module's `forward` stands for a model, not for a function."""
        return self.module.memo(call, lambda: self._function(call))

    def _function(self, call: ast.Call) -> Definition | None:
        found = self.module.definition(call.func)
        if not found and isinstance(call.func, ast.Name | ast.Attribute):
            is_method = isinstance(call.func, ast.Attribute)
            holder = self.module.resolve(call.func.value if isinstance(call.func, ast.Attribute) else call.func)
            owner = self.module.definition(holder.func) if isinstance(holder, ast.Call) else None
            found = owner.method(match.called(call) if is_method else "__call__") if owner else None
        return found if found and isinstance(found.node, match.Function) and found.node.name != "forward" else None

    def parameter(self, call: ast.Call, value: ast.AST) -> tuple["Flow", Variable] | None:
        """The variable that receives an argument, and the flow of its file."""
        found = self.function(call)
        if not found or not isinstance(found.node, match.Function):
            return None
        name = match.parameter_for(found.node, call, value)
        return (flow(found.module), (found.node, name)) if name else None

    def _pass(self, call: ast.Call) -> None:
        """Forms cross a call in both directions."""
        for value in match.arguments(call):
            form, variable = self.form(value), self.variable(value)
            is_parameter = variable and variable[1] in getattr(self.module.scopes.get(variable[0]), "parameters", ())
            if not form and not (is_parameter and isinstance(call.func, ast.Name)):
                continue
            callee = self.function(call)
            if callee and _may_have_caches(callee.module) and (found := self.parameter(call, value)):
                other, parameter = found
                if other is self:
                    self._mark(
                        parameter, form & (Form.PAIRS | Form.BUILT) | (Form.GIVEN if form & Form.CACHE else Form.NONE)
                    )
                if is_parameter and other.of(parameter) & Form.CACHE:
                    self._mark(variable, Form.GIVEN)

    def of(self, variable: Variable | None) -> Form:
        return self._forms.get(variable, Form.NONE) if variable else Form.NONE

    def _assigned(self, target: ast.expr) -> Form:
        value = self.module.value_of(target)
        if value is None:
            return self.of(self._items(containers.walked(self.module, target))) or self._unpacked(target)
        is_empty = isinstance(value, ast.List | ast.Tuple) and not value.elts
        return Form.PAIRS if is_empty and self._is_filled_with_pairs(target) else self.form(value)

    def _unpacked(self, target: ast.expr) -> Form:
        """`logits, past = step(...)`, for a model or a function of the project."""
        names = self.module.parent(target)
        call = self.module.value_of(names) if isinstance(names, ast.Tuple) else None
        found = self.function(call) if isinstance(call, ast.Call) else None
        if not found or not isinstance(names, ast.Tuple):
            outputs = call.value if isinstance(call, ast.Subscript) and isinstance(call.slice, ast.Slice) else call
            is_second = isinstance(names, ast.Tuple) and names.elts[1:2] == [target]
            return Form.MODEL if is_second and outputs and self._is_model_output(outputs) else Form.NONE
        form = Form.NONE
        for result in found.module.scopes[found.node].results:
            if match.is_tuple(result, len(names.elts)):
                form |= flow(found.module).form(result.elts[names.elts.index(target)])
        return _after_return(form)

    def _is_filled_with_pairs(self, target: ast.expr) -> bool:
        for use in self.mentions(target):
            added = pairs.appended_to(self.module, use)
            loops = (item.iter for item in self.module.ancestors(use) if isinstance(item, ast.For))
            if added and self._is_layer(added) and (any(map(self._walks_layers, loops)) or self._walks_layers(added)):
                return True
        return False

    def _is_layer(self, node: ast.expr) -> bool:
        """A new (key, value), or one taken as it is from a cache."""
        writes = self.module.scope(node).writes(match.dotted(node))
        loops = (loop for loop in map(self.module.parent, writes) if isinstance(loop, ast.For | ast.comprehension))
        is_taken = any(self.form(loop.iter) & (Form.CACHE | Form.PAIRS) for loop in loops)
        return is_taken or pairs.is_layer(self.module, node)

    def _walks_layers(self, node: ast.expr) -> bool:
        inside = (item for item in ast.walk(node) if isinstance(item, ast.Name | ast.Attribute))
        return any(self.form(item) & (Form.CACHE | Form.PAIRS) for item in inside)

    def form(self, node: ast.AST | None) -> Form:
        if isinstance(node, ast.Name | ast.Attribute):
            return self.of(self.variable(node)) or _field_form(node)
        if (container := containers.taken_from(node)) and self.holds_caches(container):
            return Form.MODEL
        if isinstance(node, ast.IfExp | ast.BoolOp):
            form = Form.NONE
            for branch in match.branches(node):
                form |= self.form(branch)
            return form
        if isinstance(node, ast.Subscript):
            if isinstance(node.slice, ast.Slice) and self.form(node.value) & (Form.CACHE | Form.PAIRS):
                return Form.PAIRS
            is_second_output = match.integer(node.slice) == 1 and self._is_model_output(node.value)
            return Form.MODEL if _is_cache_field(node) or is_second_output else Form.NONE
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            walks = self._walks_layers(node.generators[0].iter) or self._walks_layers(node.elt)
            return Form.PAIRS if len(node.generators) == 1 and walks and self._is_layer(node.elt) else Form.NONE
        return self._result(node) if isinstance(node, ast.Call) else Form.NONE

    def _is_model_output(self, node: ast.expr) -> bool:
        """Whether this is what a model returned when asked for its cache, which then comes second."""
        call = self.module.resolve(node)
        if not isinstance(call, ast.Call) or match.calls(call, "generate") or self.function(call):
            return False
        is_other = match.keyword(call, "labels", "past_key_value", "layer_past", "hidden_states", "position_embeddings")
        is_model = re.search("model|lm|transformer|decoder$|^self$", match.called(call))
        return bool(match.keyword(call, "use_cache", "past_key_values") and is_model and not is_other)

    def _result(self, call: ast.Call) -> Form:
        name, first = match.called(call), match.argument(call, 0)
        if name in ("from_legacy_cache", "as_cache") or (name[:1].isupper() and is_cache_class(self.module, call.func)):
            return Form.BUILT
        if name in ("to_legacy_cache", "as_pairs"):
            return Form.PAIRS
        if name in ("_extract_past_from_model_output", "_crop_past_key_values"):
            return Form.MODEL
        if name in ("get", "pop") and match.string(first) == "past_key_values":
            return Form.GIVEN
        if name == "map" and first and len(call.args) == 2 and pairs.makes_layer(self.module, first):
            return Form.PAIRS if self._walks_layers(call.args[1]) else Form.NONE
        if name in pairs.SEQUENCE_CALLS:
            return Form.PAIRS if self.form(first) & (Form.CACHE | Form.PAIRS) else Form.NONE
        if name in ("deepcopy", "copy"):
            return self.form(first)
        if (found := self.function(call)) and _may_have_caches(found.module):
            return _after_return(flow(found.module).of((found.node, "return")))
        takes_cache = any(self.form(value) & (Form.CACHE | Form.PAIRS) for value in call.args)
        return Form.DERIVED if takes_cache and name not in ("len", "zip", "enumerate", "reversed") else Form.NONE

    def returns_pairs(self, statement: ast.Return, value: ast.expr) -> bool:
        """Whether a function hands on, as pairs, a cache that it was given or got from a model."""
        form = self.form(value)
        scope = self.module.scope(statement)
        converts = any(match.calls(call, "to_legacy_cache", "as_pairs") for call in scope.nodes(ast.Call))
        return bool(form & Form.PAIRS) and not converts


def _may_have_caches(module: Module) -> bool:
    return module.memo(_may_have_caches, lambda: any(word in module.text for word in TRIGGERS))


def _after_return(form: Form) -> Form:
    """Migrated functions return a Cache where they returned pairs, unless they convert on purpose."""
    return form & ~Form.PAIRS | Form.DERIVED | Form.GIVEN if form & Form.PAIRS else form


def _field_form(node: ast.Name | ast.Attribute) -> Form:
    """`outputs.past_key_values` comes from a model; `self.past_key_values` is whatever was put there."""
    if not isinstance(node, ast.Attribute) or not _is_cache_field(node):
        return Form.NONE
    holder = match.last_name(node.value)
    return Form.GIVEN if holder == "self" or holder.endswith("model") else Form.MODEL


def _is_cache_field(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return match.string(node.slice) == "past_key_values"
    return isinstance(node, ast.Attribute) and node.attr == "past_key_values"

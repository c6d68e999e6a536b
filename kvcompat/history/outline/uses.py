"""The attributes and globals that a class's forward uses in an ordinary call for inference."""

import ast
import builtins
from collections.abc import Iterable
from enum import Enum

from kvcompat.history.outline.classes import Source, own_attribute

BACKENDS = "eager", "sdpa", "flash_attention_2"

_NEVER_SET = {"training", "gradient_checkpointing", "output_attentions", "pretraining_tp", "is_cross_attention"}
_BACKEND_FLAGS = {
    "_use_sdpa": "sdpa",
    **dict.fromkeys(("_use_flash_attention_2", "_flash_attn_2_enabled"), "flash_attention_2"),
}
_IS_NONE = {
    "position_embeddings": False,
    **dict.fromkeys(("encoder_hidden_states", "key_value_states", "head_mask", "layer_head_mask"), True),
}
# What these are told about shapes, later releases read off the tensors.
_RESHAPES = {"view", "reshape", "split", "_split_heads", "_merge_heads"}
_NOT_PATCHED = {"self", "torch", "nn", "F", "math", "logger", "warnings", ".config", ".training", ".layer_idx"}


class Use(Enum):
    NEVER = "-"
    MAYBE = "m"  # under a condition that the source does not settle
    ALWAYS = "y"


def _last_name(node: ast.AST) -> str | None:
    return vars(node).get("attr") or vars(node).get("id")


class _Walk:
    def __init__(self, source: Source, cls: str, backend: str) -> None:
        self.source, self.cls, self.backend = source, cls, backend
        #: Named beside the backend's function, and not called.
        self.fallback = None if backend == "eager" else "eager_attention_forward"
        self.found: dict[str, Use] = {}
        self.entered: set[tuple[ast.FunctionDef, bool]] = set()

    def truth(self, test: ast.expr) -> bool | None:
        """None if it depends on the call."""
        if isinstance(test, ast.BoolOp):
            values, decisive = list(map(self.truth, test.values)), isinstance(test.op, ast.Or)
            return decisive if decisive in values else None if None in values else not decisive
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self.truth(test.operand)) is None else not inner
        if isinstance(test, ast.Compare) and isinstance(test.comparators[0], ast.Constant):
            name, value = _last_name(test.left), test.comparators[0].value
            holds = _IS_NONE.get(name or "") if value is None else self.truth(test.left)
            holds = value == self.backend if name == "_attn_implementation" else holds
            return None if holds is None else holds != isinstance(test.ops[0], ast.IsNot | ast.NotEq)
        name = _last_name(test) or ""
        return self.backend == _BACKEND_FLAGS[name] if name in _BACKEND_FLAGS else False if name in _NEVER_SET else None

    def enter(self, function: ast.FunctionDef | None, is_sure: bool) -> None:
        if function and (function, is_sure) not in self.entered:
            self.entered.add((function, is_sure))
            stored = (it.id for it in ast.walk(function) if isinstance(it, ast.Name) and type(it.ctx) is ast.Store)
            variables = {*stored, *(it.arg for it in ast.walk(function.args) if isinstance(it, ast.arg))}
            self.block(function.body, is_sure, variables)

    def block(self, body: Iterable[ast.stmt], is_sure: bool, variables: set[str]) -> bool | None:
        """Whether it returns. None if it may."""
        returns: bool | None = False
        for statement in body:
            if isinstance(statement, ast.If):
                ends = self.branches(statement, is_sure and returns is False, variables)
            else:
                self.visit(statement, is_sure and returns is False, variables)
                ends = isinstance(statement, ast.Return)
            if ends:
                return True
            returns = returns if ends is False else None
        return returns

    def branches(self, statement: ast.If, is_sure: bool, variables: set[str]) -> bool | None:
        truth = False if isinstance(statement.body[0], ast.Raise) else self.truth(statement.test)
        if truth is not None:
            return self.block(statement.body if truth else statement.orelse, is_sure, variables)
        self.visit(statement.test, is_sure, variables)
        first, second = (self.block(body, False, variables) for body in (statement.body, statement.orelse))
        return first if first == second else None

    def visit(self, node: ast.AST, is_sure: bool, variables: set[str]) -> None:
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, ast.For | ast.With):
            self.block(node.body, is_sure, variables)
            children = [node.iter] if isinstance(node, ast.For) else []
        elif isinstance(node, ast.IfExp):
            truth = self.truth(node.test)
            children = children if truth is None else [node.body if truth else node.orelse]
            is_sure &= truth is not None
        elif isinstance(node, ast.AnnAssign | ast.Raise | ast.Assert):
            children = filter(None, [vars(node).get("value")])
        elif isinstance(node, ast.Attribute) and node.attr == "p":  # a dropout module's rate is read, and it is not run
            children = []
        elif isinstance(node, ast.Call) and _last_name(node.func) in _RESHAPES:
            children = [node.func, *(it for it in node.args if isinstance(it, ast.Call))]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "super().forward":
            self.enter(next(iter(self.source.methods(self.cls, "forward")[1:]), None), is_sure)
        elif (name := own_attribute(node)) and type(vars(node)["ctx"]) is ast.Load:
            self.note(f".{name}", is_sure)
            self.enter(self.source.method(self.cls, name), is_sure)
        elif isinstance(node, ast.Name) and node.id not in variables and node.id != self.fallback:
            self.note(node.id, is_sure)
            self.enter(self.source.functions.get(node.id), is_sure)
        for child in children:
            self.visit(child, is_sure, variables)

    def note(self, name: str, is_sure: bool) -> None:
        if name not in _NOT_PATCHED and not hasattr(builtins, name) and (is_sure or name not in self.found):
            self.found[name] = Use.ALWAYS if is_sure else Use.MAYBE


def uses(source: Source, cls: str, backend: str) -> dict[str, Use]:
    """`.x` is an attribute of the module, and `x` a global of its file."""
    walk = _Walk(source, cls, backend)
    walk.enter(source.method(cls), True)
    return walk.found

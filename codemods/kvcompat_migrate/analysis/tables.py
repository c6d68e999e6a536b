"""Rotary calls: whether they ask for a table or for positions, and what shape of table the code expects."""

import ast
import re
from dataclasses import dataclass

from kvcompat_migrate.analysis import attention
from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope

STOCK_CLASS = re.compile(
    r"(?:Llama|Mistral|Mixtral|Qwen2|Gemma|GPTNeoX|)(LinearScaling|DynamicNTKScaling|)RotaryEmbedding"
)
#: The rank of cos and sin once they are no longer tables: [batch, positions, dim].
BY_POSITION = 3
BY_HAND = "build the tables with kvcompat.helpers.RotaryTable, giving ndim"
_SAME_SHAPE = ("to", "float", "half", "bfloat16", "type_as", "cuda", "cpu", "contiguous", "clone", "detach")
_MAX_CALL_DEPTH = 4


@dataclass(frozen=True)
class RotaryCall:
    call: ast.Call
    like: ast.expr
    #: Set if the call asks for the table of the first so many positions.
    length: ast.expr | None
    #: Set if it asks for these positions. With neither, the call is not understood.
    positions: ast.expr | None
    results: tuple[str, ...]


def rotary_calls(module: Module, scope: Scope) -> list[RotaryCall]:
    found = (call for call in scope.nodes(ast.Call) if _is_rotary(module, call.func) and match.arguments(call))
    return [_take_apart(module, call) for call in found]


def is_stock_class(module: Module, node: ast.expr) -> bool:
    """Also true of a name that is never imported: old code often has such branches."""
    name = module.stock_name(node)
    if isinstance(node, ast.Name) and not name and node.id not in {*module.imports, *module.definitions}:
        name = "" if module.home(node).binds(node.id) or node.id == "RotaryEmbedding" else node.id
    return STOCK_CLASS.fullmatch(name) is not None


def builds_stock_rotary(module: Module, call: ast.AST) -> bool:
    return isinstance(call, ast.Call) and is_stock_class(module, call.func)


def _is_rotary(module: Module, node: ast.expr) -> bool:
    def built() -> set[str]:
        pairs = filter(None, map(match.assignment, module.nodes(ast.Assign)))
        return {match.last_name(t) for t, v in pairs if builds_stock_rotary(module, v)}

    name = match.last_name(node)
    return bool(name) and (name == "rotary_emb" or name in module.memo(_is_rotary, built))


def _take_apart(module: Module, call: ast.Call) -> RotaryCall:
    like = match.argument(call, 0, "x") or match.arguments(call)[0]
    length, positions = match.argument(call, 9, "seq_len"), match.argument(call, 9, "position_ids")
    if second := match.argument(call, 1):
        words = " ".join(match.names_in(second) | match.names_in(module.resolve(second)))
        if length or (
            re.search("position_ids|arange", words) and not re.search("len|item|max|shape|size", ast.unparse(second))
        ):
            positions = second
        elif re.search("len|shape|size|item|max", words) or match.integer(second) is not None:
            length = second
        elif "pos" in words:
            positions = second
    found = match.assignment(module.parent(call))
    results = tuple(match.dotted(item) for item in found[0].elts) if found and match.is_pair(found[0]) else ()
    return RotaryCall(call, like, None if positions else length, positions, results if all(results) else ())


def is_stock_apply(module: Module, call: ast.Call | None) -> bool:
    return call is not None and module.stock_name(call.func) == "apply_rotary_pos_emb"


def new_ranks(module: Module) -> dict[ast.Call, int]:
    """For each rotary call that a rule has rewritten, the rank of what it now returns."""
    return module.memo(new_ranks, dict)


def rank_for(module: Module, calls: list[RotaryCall]) -> int | None:
    """The one rank of table that serves all of these calls, if that can be told."""
    forwards = [attention.forward_around(module, item.call) for item in calls]
    if forwards and all(
        forward and forward.convention is not attention.AttentionConvention.TUPLE for forward in forwards
    ):
        return 2
    ranks = {rank for item in calls if item.length for rank in expected_rank(module, item)}
    known = [rank for rank in ranks if rank]
    return 2 if not ranks else known[0] if len(known) == 1 else None


def expected_rank(module: Module, rotary: RotaryCall) -> set[int | None]:
    """The ranks that the uses of a table imply: 4 up to 4.34, then 2. None stands for a use that is not understood."""
    scope = module.scope(rotary.call)
    if not rotary.results:
        return {None}
    return {rank for name in rotary.results for rank in _ranks(module, scope, name, rotary.call.lineno, 0)}


def _ranks(module: Module, scope: Scope, name: str, since: int, depth: int) -> set[int | None]:
    ranks: set[int | None] = set()
    rebinds = [module.statement(write) for write in scope.writes(name) if write.lineno > since]
    for read in sorted(scope.reads(name), key=match.position):
        if read.lineno >= since:
            ranks |= _implied(module, read, depth)
            if ranks and module.statement(read) in rebinds:
                break
    return ranks


def _implied(module: Module, node: ast.expr, depth: int) -> set[int | None]:
    parent = module.parent(node)
    if isinstance(parent, ast.Attribute):
        return _implied_by_attribute(module, parent, depth)
    if isinstance(parent, ast.Subscript):
        index = parent.slice.elts if isinstance(parent.slice, ast.Tuple) else [parent.slice]
        if isinstance(index[0], ast.Constant) and index[0].value is Ellipsis:
            return set()
        axes = [item for item in index if not isinstance(item, ast.Constant) or item.value not in (None, Ellipsis)]
        return {4 if len(axes) > 2 or [match.integer(item) for item in axes] in ([0], [0, 0]) else 2}
    if call := module.receiver(node):
        if is_stock_apply(module, call):
            return set()
        found = module.definition(call.func)
        if found and isinstance(found.node, match.Function) and depth < _MAX_CALL_DEPTH:
            name = match.parameter_for(found.node, call, node)
            return _ranks(found.module, found.module.scopes[found.node], name, 0, depth + 1) if name else {None}
        return {None}
    return set() if isinstance(parent, ast.Dict | ast.BinOp) else {None}


def _implied_by_attribute(module: Module, node: ast.Attribute, depth: int) -> set[int | None]:
    call = module.call_of(node)
    if call and node.attr in _SAME_SHAPE:
        return _implied(module, call, depth)
    if node.attr in ("shape", "size"):
        size = match.axis_size(module.parent(node))
        return {None} if not size or size[1] is None else {4} if size[1] > 1 else set()
    if node.attr == "squeeze" or (call and node.attr in ("repeat", "expand") and len(call.args) == 4):
        return {4}
    return {2} if node.attr in ("unsqueeze", "index_select") else set() if node.attr in ("device", "dtype") else {None}

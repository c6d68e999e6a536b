"""Read the uses in a syntax tree."""

import ast
import builtins
import warnings
from collections.abc import Iterable

from kvcompat.dating.evidence.uses import PROBES, SETS_FLAGS, Reach, Uses

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_EXITS = ast.Return, ast.Raise, ast.Continue, ast.Break


def read_source(source: str | bytes) -> Uses:
    """Empty for a file that this Python cannot parse, since none of it can be running."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _TreeReader(ast.parse(source)).uses
    except (SyntaxError, ValueError, RecursionError):
        return Uses()


def _names(nodes: Iterable[ast.AST]) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes}


def _last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


class _TreeReader:
    def __init__(self, tree: ast.Module) -> None:
        self.uses = Uses()
        nodes = list(ast.walk(tree))
        #: The dotted path of each imported name.
        self.imported: dict[str, str] = {}
        for node in nodes:
            if isinstance(node, ast.Import):
                tops = ((it, it.name.partition(".")[0]) for it in node.names)
                self.imported |= {it.asname or top: it.name if it.asname else top for it, top in tops}
            elif isinstance(node, ast.ImportFrom):
                self.imported |= {
                    it.asname or it.name: f"{'.' * node.level}{node.module}.{it.name}" for it in node.names
                }
        self.sets_flags = not SETS_FLAGS.isdisjoint(_names(nodes)) or any(map(self._asks_version, nodes))
        #: The attributes that the present function has read, so that writing one does not define it.
        self.read: set[str] = set()
        self.block(tree.body, Reach.IMPORTED)

    def block(self, statements: Iterable[ast.stmt], reach: Reach) -> None:
        for statement in statements:
            if isinstance(statement, ast.If):
                inner = self._within(statement.test, reach)
                self.block(statement.body, inner)
                self.block(statement.orelse, inner)
                if any(isinstance(part[-1], _EXITS) for part in (statement.body, statement.orelse) if part):
                    reach = inner if inner is Reach.GUARDED else reach  # what follows is its other branch
            elif hasattr(statement, "handlers") and statement.handlers:
                self._children(statement, Reach.GUARDED)
                returns = any(isinstance(node, ast.Return) for node in ast.walk(statement))
                reach = Reach.GUARDED if returns else reach
            else:
                self.visit(statement, reach)

    def visit(self, node: ast.AST, reach: Reach) -> None:
        if isinstance(node, _FUNCTIONS):
            self._function(node, reach)
        elif isinstance(node, ast.ClassDef):
            self._class(node, reach)
        elif isinstance(node, ast.IfExp):
            inner = self._within(node.test, reach)
            self.visit(node.body, inner)
            self.visit(node.orelse, inner)
        elif isinstance(node, ast.BoolOp):
            for value in node.values:
                reach = self._within(value, reach)
        elif isinstance(node, ast.With) and "suppress" in _names(it for item in node.items for it in ast.walk(item)):
            self._children(node, Reach.GUARDED)
        elif isinstance(node, ast.Assign | ast.AnnAssign):  # in the order in which it runs, and without the annotation
            for part in filter(None, (node.value, *getattr(node, "targets", ()), getattr(node, "target", None))):
                self.visit(part, reach)
        else:
            if isinstance(node, ast.AugAssign):
                self._attribute_read(node.target, reach)
            for clause in getattr(node, "generators", ()):
                reach = min((self._within(test, reach) for test in clause.ifs), default=reach)
            self._note(node, reach)
            self._children(node, reach)

    def _children(self, node: ast.AST, reach: Reach) -> None:
        for _, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                self.visit(value, reach)
            elif isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                self.block(value, reach)
            elif isinstance(value, list):
                for item in value:
                    if isinstance(item, ast.AST):
                        self.visit(item, reach)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, reach: Reach) -> None:
        for parameter in (*node.args.args, *node.args.kwonlyargs):
            self.uses.define(f"{parameter.arg}=")
        outer, self.read, reach = self.read, set(), min(reach, Reach.CALLED)
        self.block([ast.Expr(node.body)] if isinstance(node, ast.Lambda) else node.body, reach)
        self.read = outer

    def _class(self, node: ast.ClassDef, reach: Reach) -> None:
        for member in node.body:
            targets = getattr(member, "targets", None) or [getattr(member, "target", member)]
            for name in (getattr(it, "id", None) or getattr(it, "name", "") for it in targets):
                self.uses.define(f".{name}")
                if isinstance(value := getattr(member, "value", None), ast.List) and value.elts:
                    self.uses.add_marker(f"{name}=[]", reach)
        self._children(node, reach)

    def _note(self, node: ast.AST, reach: Reach) -> None:
        uses = self.uses
        if isinstance(node, ast.Attribute):
            if isinstance(node.ctx, ast.Load):
                self._attribute_read(node, reach)
            elif node.attr not in self.read:
                uses.define(f".{node.attr}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            uses.add_string(node.value)
        elif isinstance(node, ast.Call):
            uses.add_call(_last_name(node.func), [it.arg for it in node.keywords if it.arg], reach)
        elif isinstance(node, ast.Subscript) and isinstance(node.value, ast.Attribute):
            uses.add_marker(f".{node.value.attr}[{getattr(node.slice, 'value', '')}]", reach)
        elif isinstance(node, ast.Compare) and any(map(self._asks_version, ast.walk(node))):
            uses.add_version_test(getattr(it, "value", None) for it in ast.walk(node))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                uses.add_import(alias.name, reach)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                uses.add_import(f"{node.module}.{alias.name}", reach)

    def _attribute_read(self, node: ast.AST, reach: Reach) -> None:
        if not isinstance(node, ast.Attribute):
            return
        self.read.add(node.attr)
        self.uses.add_marker(f".{node.attr}", reach)
        self.uses.add_import(self._path(node), reach)
        if isinstance(owner := node.value, ast.Attribute):
            self.uses.add_marker(f".{owner.attr}.{node.attr}", reach)
        elif isinstance(owner, ast.Subscript) and isinstance(owner.value, ast.Attribute):
            self.uses.add_marker(f".{owner.value.attr}[].{node.attr}", reach)

    def _path(self, node: ast.AST) -> str:
        """Of an imported name, or of an attribute of one."""
        if isinstance(node, ast.Attribute):
            return (owner := self._path(node.value)) and f"{owner}.{node.attr}"
        return self.imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    def _asks_version(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):  # `importlib.metadata.version("transformers")`
            return [getattr(it, "value", None) for it in node.args] == ["transformers"]
        return self._path(node) == "transformers.__version__"

    def _within(self, test: ast.expr, reach: Reach) -> Reach:
        """Reads a condition, and gives the reach of what depends on it."""
        self.visit(test, reach)
        nodes = list(ast.walk(test))
        if "__name__" in _names(nodes) and any(getattr(node, "value", None) == "__main__" for node in nodes):
            return min(reach, Reach.CALLED)
        is_guard = not PROBES.isdisjoint(_names(nodes)) or any(map(self._asks_version, nodes)) or self._is_flag(test)
        return Reach.GUARDED if is_guard else min(reach, Reach.CONDITIONAL)

    def _is_flag(self, test: ast.expr) -> bool:
        """Whether it may stand for a probe that was made elsewhere, in this file or in one that it imports."""
        if isinstance(test, ast.BoolOp):
            return any(map(self._is_flag, test.values))
        if isinstance(test, ast.UnaryOp):
            return self._is_flag(test.operand)
        if isinstance(test, ast.Compare):
            is_data = isinstance(test.ops[0], ast.Is | ast.IsNot) and not self._path(test.left)
            return not is_data and self._is_flag(test.left)
        if isinstance(test, ast.Call):
            is_users_function = isinstance(test.func, ast.Name) and not hasattr(builtins, test.func.id)
            return (is_users_function or bool(self._path(test.func))) and self._is_flag(test.func)
        path = self._path(test)
        is_imported = bool(path) and not path.startswith(("torch.", "numpy."))
        return is_imported or (self.sets_flags and isinstance(test, ast.Name | ast.Attribute))

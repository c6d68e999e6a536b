"""After the rules: remove the variables and imports that they made dead, and add the imports that they need."""

import ast
from collections import defaultdict

from kvcompat_migrate.rules.todo import existing_todo
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import Editor
from kvcompat_migrate.syntax.source import first_line
from kvcompat_migrate.syntax.splice import splice
from kvcompat_migrate.syntax.tree import Scope, Tree, bound_name

_PURE_CALLS = ("size", "get_seq_length", "read_layer")


def clean(before: Tree, text: str, imports: dict[str, tuple[str, str]], dropped: set[str]) -> str:
    editor = Editor(Tree(text))
    dead: list[ast.stmt] = []
    # Rules neither add nor remove functions, so the scopes pair up.
    for old, new in zip(before.scopes.values(), editor.tree.scopes.values(), strict=True):
        if new.function and before.source.code(old.node) != editor.source.code(new.node):
            dead += _dead_statements(before, old, editor.tree, new)
    live = _names_read(editor.tree, dead)
    unused = (_names_read(before, []) | dropped) - live
    dead += _edit_imports(editor, unused, {name: imports[name] for name in sorted(imports.keys() & live)})
    editor.delete(*dead)
    return splice(editor.source, editor.edits)


def _dead_statements(before: Tree, old: Scope, tree: Tree, new: Scope) -> list[ast.stmt]:
    dead: list[ast.stmt] = []
    # What was dead before is the author's business.
    candidates = [name for name in new.written if not old.writes(name) or _is_live(before, old, name, [])]
    while True:
        found = [statement for name in candidates for statement in _dead_writes(tree, new, name, dead)]
        found += [item for item in new.nodes(ast.If) if _is_emptied(tree, item, dead)]
        if not (fresh := [statement for statement in found if statement not in dead]):
            return [item for item in dead if tree.parent(item) not in dead]
        dead += fresh


def _is_live(tree: Tree, scope: Scope, name: str, dead: list[ast.stmt]) -> bool:
    return any(tree.statement(read) not in dead for read in scope.reads(name))


def _dead_writes(tree: Tree, scope: Scope, name: str, dead: list[ast.stmt]) -> list[ast.stmt]:
    writes = scope.writes(name)
    if not writes or not scope.binds(name) or _is_live(tree, scope, name, dead) or scope.reads("locals"):
        return []
    is_plumbing = all(_only_assigns(tree.parent(target), target) for target in writes)
    return [tree.statement(target) for target in writes] if is_plumbing else []


def _only_assigns(statement: ast.AST, target: ast.Name) -> bool:
    if isinstance(statement, ast.AugAssign):
        return match.calls(statement.value, "get_seq_length")  # anything else may change an object in place
    found = match.assignment(statement) if isinstance(statement, ast.stmt) else None
    return found is not None and found[0] is target and _is_pure(found[1])


def _is_emptied(tree: Tree, test: ast.If, dead: list[ast.stmt]) -> bool:
    is_elif = tree.source.code(test).startswith("elif")
    return not is_elif and _is_pure(test.test) and all(item in dead for item in (*test.body, *test.orelse))


def _is_pure(value: ast.expr) -> bool:
    effects = (ast.Call, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)
    return all(not isinstance(node, effects) or match.called(node) in _PURE_CALLS for node in ast.walk(value))


def _names_read(tree: Tree, dead: list[ast.stmt]) -> set[str]:
    gone = {node for statement in dead for node in ast.walk(statement)}
    names = {name.id for name in tree.nodes(ast.Name) if name not in gone}
    # A string may be an entry of `__all__` or an annotation.
    quoted = (match.string(constant) for constant in tree.nodes(ast.Constant))
    return names | {word for text in quoted if len(text) < 100 for word in text.replace("[", " ").strip("]").split()}


def _edit_imports(editor: Editor, unused: set[str], needed: dict[str, tuple[str, str]]) -> list[ast.stmt]:
    """Returns the import statements of which nothing is left."""
    tree, emptied = editor.tree, []
    wanted = defaultdict(list)
    for local, (module, name) in needed.items():
        wanted[module].append(name if local == name else f"{name} as {local}")
    first_use = min((name.lineno for name in tree.nodes(ast.Name) if name.id in needed), default=0)
    leading = [item for item in tree.root.body if (item.end_lineno or 0) < first_use]
    for statement in tree.nodes(ast.ImportFrom):
        drop = [alias for alias in statement.names if bound_name(alias) in unused]
        extends = statement in leading and not statement.level and statement.names[0].name != "*"
        append = wanted.pop(statement.module or "", []) if extends else []
        if len(drop) == len(statement.names) and not append:
            emptied.append(statement)
        elif drop or append:
            editor.change_import(statement, drop, append)
    # Third-party imports sort before ours.
    lines = [
        f"from {module} " * bool(module) + f"import {', '.join(names)}"
        for module, names in sorted(wanted.items(), reverse=True)
    ]
    anchors = [item for item in leading if isinstance(item, ast.Import | ast.ImportFrom)]
    if lines and anchors and anchors[-1] in emptied:
        emptied.remove(anchors[-1])
        editor.replace(anchors[-1], editor.source.newline(anchors[-1].lineno).join(lines))
    elif lines and anchors:
        editor.insert_after(anchors[-1], *lines)
    elif lines and leading and ast.get_docstring(tree.root) is not None:
        editor.insert_after(leading[0], "", *lines)
    elif lines:
        first = next(item for item in tree.root.body if not isinstance(item, ast.Pass))  # `pass` may be a cell magic
        gap = [""] * (2 if isinstance(first, match.Function | ast.ClassDef) else 1)
        editor.insert_above(first, existing_todo(tree, first) or first_line(first), *lines, *gap)
    return list(emptied)

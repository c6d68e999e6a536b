"""Carry out a plan in one visit, which enters only the nodes that lead to an edit."""

import re
from collections import defaultdict
from typing import Any

import libcst as cst
from libcst.codemod import CodemodContext
from libcst.codemod.visitors import AddImportsVisitor, ImportItem

from kvcompat_migrate import vendor
from kvcompat_migrate.analysis.module import Module
from kvcompat_migrate.notebook import CELL_MARK, holds_magic
from kvcompat_migrate.plan import HELPERS, Plan
from kvcompat_migrate.tree import dotted


class _Transformer(cst.CSTTransformer):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        changed = (*plan.edits, *plan.before, *plan.after)
        self.ways = {it for node in changed for it in plan.module.ancestors(node)}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self.ways

    def on_visit_attribute(self, node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave_attribute(self, original_node: cst.CSTNode, attribute: str) -> None:
        pass

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for edit in self.plan.edits.get(original_node, ()):
            updated_node = edit(updated_node)
        before, after = self.plan.before.get(original_node, []), self.plan.after.get(original_node, [])
        if not (before or after or (isinstance(updated_node, cst.SimpleStatementLine) and not updated_node.body)):
            return updated_node
        kept = [updated_node] if getattr(updated_node, "body", True) else []
        lines = [*before, *kept, *after] or [cst.parse_statement("pass")] * _must_stay(self.plan.module, original_node)
        if lines and (before or not kept):  # what stood above the statement stays on top
            lines = [it.with_changes(leading_lines=[]) if it is updated_node else it for it in lines]
            lines[0] = lines[0].with_changes(leading_lines=[*updated_node.leading_lines, *lines[0].leading_lines])
        return cst.FlattenSentinel(lines) if lines else cst.RemoveFromParent()


def _must_stay(module: Module, line: Any) -> bool:
    return any(it.comment for it in line.leading_lines)


def apply(plan: Plan) -> cst.Module:
    _place_imports(plan)
    return plan.module.root.visit(_Transformer(plan))


def helpers_home(plan: Plan) -> str:
    return vendor.import_path(plan.module.path, plan.module.code) if plan.options.vendors else HELPERS


def _is_import(statement: Any) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Import | cst.ImportFrom)


def _place_imports(plan: Plan) -> None:
    """A new import loads transformers, so it must not run before the file's own, or before the environment is set."""
    module = plan.module
    wanted: dict[tuple[Any, bool], set[Any]] = defaultdict(set)
    top = list(module.root.body)
    places = {statement: place for place, statement in enumerate(top)}

    def place_of(node: Any) -> int:
        return next(places[it] for it in (node, *module.ancestors(node)) if it in places)

    imports = (*module.all(cst.Import), *module.all(cst.ImportFrom))
    loads = [it for it in imports if re.match(r"(?:from|import) (?:transformers|kvcompat)\b", _code(it))]
    first_load = min((place_of(it) for it in loads if module.scopes[it] is None), default=None)
    settings = [it for it in module.attributes("environ", "putenv") if _sets_environment(module, it)]
    is_late = first_load is None and bool(loads or settings)
    starts = [place for place, it in enumerate(top) if any(CELL_MARK in _code(line) for line in it.leading_lines)]
    starts = [0, *starts] if CELL_MARK in module.code else []

    import_places = [place for place, it in enumerate(top) if _is_import(it)]
    home_of = {HELPERS: helpers_home(plan)}

    for node, needs in plan.needs.items():
        needs = {(home_of.get(home, home), name) for home, name in needs}
        needs = {it for it in needs if module.imports.get(it[1] or it[0]) != ".".join(filter(None, it)) or starts}
        place = place_of(node)
        if is_late and module.scopes[node] is not None and not isinstance(node, cst.FunctionDef):
            wanted[module.statement(node), False] |= needs
            continue
        start = max((it for it in starts if it <= place), default=0)  # a notebook's cells may be run apart
        anchors = [it for it in import_places if start <= it <= place and (starts or it >= (first_load or 0))]
        if is_late or not anchors:
            has_run = (first_load or 0) < start or not is_late
            anchor = start + holds_magic(_code(top[start])) if starts and has_run else place
            wanted[top[min(anchor, place)], False] |= needs
        else:
            anchor = anchors[0]
            while anchor < place - 1 and _is_import(top[anchor + 1]):
                anchor += 1
            wanted[top[anchor], anchor < place or bool(plan.after.get(top[anchor]))] |= needs

    seen: dict[Any, set[Any]] = defaultdict(set)
    for (statement, is_after), needs in sorted(wanted.items(), key=lambda item: place_of(item[0][0])):
        if statement in places:  # an earlier line of the same cell may have the name
            cell = max((it for it in starts if it <= places[statement]), default=0)
            needs, seen[cell] = needs - seen[cell], seen[cell] | needs
        (plan.after if is_after else plan.before)[statement][:0] = _import_lines(needs)


def _sets_environment(module: Module, node: cst.Attribute) -> bool:
    parent = module.parents[node]
    return node.attr.value == "putenv" or module.is_stored(parent) or dotted(parent).endswith(("setdefault", "update"))


def _import_lines(needs: set[tuple[str, str]]) -> list[Any]:
    items = [ImportItem(home.lstrip("."), name or None, relative=home.count(".", 0, 1)) for home, name in sorted(needs)]
    relative = [it for it in items if it.relative]
    lines = (
        AddImportsVisitor(CodemodContext(), [it for it in items if not it.relative])
        .transform_module(cst.Module([]))
        .body
    )
    if relative:  # which libcst could resolve only inside a known package
        names = ", ".join(it.obj_name or "" for it in relative)
        return [*lines, cst.parse_statement(f"from .{relative[0].module_name} import {names}")]
    return list(lines)


def _code(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)

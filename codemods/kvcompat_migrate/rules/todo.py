"""A place stays open for as long as it carries the comment that an earlier run gave it."""

import ast

from kvcompat_migrate.plan import Plan, Rule
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.source import first_line
from kvcompat_migrate.syntax.tree import Tree

TAG = "# TODO(kvcompat):"


def existing_todo(tree: Tree, site: ast.stmt) -> int | None:
    """The line of the comment above a function or statement."""
    start = first_line(site)
    lines = range(start - 1, tree.source.above_comments(start) - 1, -1)
    return next((number for number in lines if tree.source.line(number).lstrip().startswith(TAG)), None)


def run(plan: Plan) -> None:
    module = plan.module
    functions = [node for node in module.scopes if isinstance(node, match.Function)]
    for site in dict.fromkeys([*module.root.body, *module.nodes(ast.ClassDef), *functions]):
        if (line := existing_todo(module, site)) and not plan.is_left(site):
            note = module.source.line(line).strip().removeprefix(TAG).strip().rstrip(".")
            plan.leave(site, f"still marked: {note}", "then delete the comment")


RULE = Rule("todo", "report the places that still carry a TODO(kvcompat) comment", (TAG,), run)

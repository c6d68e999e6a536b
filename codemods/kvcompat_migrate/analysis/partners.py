"""Code that shares an attention forward's calling convention, and would break if only the forward changed."""

import ast
from collections.abc import Iterator

from kvcompat_migrate.analysis import relevance
from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.tree import Scope

_OUR_HELPERS = ("additive_mask", "new_positions")


def direct_caller(module: Module, attention: ast.ClassDef | match.Function) -> Module | None:
    """A file of the project that calls this attention itself, rather than leaving that to transformers."""
    return next((user for user in _users(module, attention.name) if _calls(user, module, attention)), None)


def _users(module: Module, name: str) -> Iterator[Module]:
    project = module.project
    yield module
    for path in module.memo(_users, lambda: project.graph.dependants([module.path])):
        if path != module.path and name in project.text(path) and (user := project.load(path)):
            yield user


def _calls(user: Module, home: Module, attention: ast.ClassDef | match.Function) -> bool:
    if isinstance(attention, ast.ClassDef):
        return relevance.has_own_layers(user)
    if user is home:
        return any(map(home.call_of, home.scope(attention).reads(attention.name)))
    found = filter(None, (user.definition(call.func) for call in user.nodes(ast.Call)))
    return any((item.module.path, item.node.name) == (home.path, attention.name) for item in found)


def delegate(module: Module, scope: Scope, hidden: str, past: str) -> ast.expr | None:
    """A forward, or a function outside the project, that is handed both the hidden states and the cache."""
    for call in filter(None, map(module.receiver, scope.reads(past))):
        found = module.definition(call.func)
        is_helper = match.called(call) in _OUR_HELPERS or (found is not None and found.node.name != "forward")
        if hidden in map(match.dotted, match.arguments(call)) and not is_helper:
            return call.func
    return None

"""Find the uses of a member that `Cache` has lost."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from kvcompat_migrate.analysis import caches
from kvcompat_migrate.analysis.caches import Form
from kvcompat_migrate.analysis.project import Definition, Module
from kvcompat_migrate.syntax import match

_CACHE_WORD = re.compile(r"cache|past|p?kv", re.IGNORECASE)
_EVICTION = (
    r"key_cache\[.*\] *=[^=]|\]\.keys *=[^=]|layer\.keys *=[^=]|write_layer\(|seen_tokens *[-+]?=[^=]|SinkCache\("
)
_ONLY_ON_CACHES = {"get_usable_length", "to_legacy_cache", "seen_tokens", "_seen_tokens", "get_max_cache_shape"}


def evicts(module: Module) -> bool:
    """Whether the project may drop tokens, so that a cache's length is not the number that it has seen."""
    return module.project.mentions(module, _EVICTION)


def uses_of(module: Module, *names: str) -> Iterator[ast.Attribute]:
    for node in module.nodes(ast.Attribute):
        if node.attr in names and is_cache(module, node.value, node.attr) and not _is_probed(module, node):
            yield node


def is_cache(module: Module, node: ast.expr, member: str) -> bool:
    if match.calls(node, "super") or match.dotted(node) == "self":
        return caches.cache_subclass(module, node) is not None
    if _is_foreign(module, node, member):
        return False
    form = caches.flow(module).form(node)
    if form & Form.CACHE or (form & Form.DERIVED and member != "crop"):
        return True
    is_named = bool(_CACHE_WORD.search(match.last_name(node)))
    return (is_named and member != "get_max_length") or (member in _ONLY_ON_CACHES and "seen" not in member)


def _is_foreign(module: Module, node: ast.expr, member: str) -> bool:
    """Whether the member may belong to a class that merely looks like a cache of transformers."""
    value = module.resolve(node)
    if isinstance(value, ast.Call) and not caches.flow(module).form(value):
        return match.called(value)[:1].isupper()
    if caches.flow(module).form(node) & Form.MODEL:
        return False
    places = [module, *filter(None, map(module.project.load, _defining(module, member)))]
    return any(member in _foreign_members(place) for place in places)


def _defining(module: Module, member: str) -> list[Path]:
    project = module.project
    imported = module.memo(_defining, lambda: project.graph.imports_in(module.text, module.path))
    return [path for path in imported if member in project.text(path)]


def _foreign_members(module: Module) -> set[str]:
    def find() -> set[str]:
        owners = [owner for owner in module.nodes(ast.ClassDef) if _CACHE_WORD.search(owner.name)]
        plain = [owner for owner in owners if not Definition(module, owner).derives_from("Cache")]
        return {name for owner in plain for name in (*match.methods(owner), *match.names_in(owner))}

    return module.memo(_foreign_members, find)


def _is_probed(module: Module, node: ast.Attribute) -> bool:
    """Whether the use is one branch of code that already serves several releases."""
    for test in module.tests_above(node):
        probes = [call for call in ast.walk(test.test) if match.asks(call, "hasattr")]
        has_alternative = isinstance(test, ast.IfExp) or test.orelse or isinstance(test.body[-1], ast.Return)
        if has_alternative and any(match.same(probe.args[0], node.value) for probe in probes):
            return True
    return False


def probes_of(module: Module, *names: str) -> Iterator[ast.Call]:
    """`getattr` and `hasattr` calls that would now silently take the default, with no other branch to fall to."""
    for call in module.nodes(ast.Call):
        name = match.string(match.argument(call, 1))
        if name in names and match.calls(call, "getattr", "hasattr") and is_cache(module, call.args[0], name):
            known = module.scope(call).members
            known |= module.scope(call).strings
            if not known & {"layers", "get_seq_length"}:
                yield call

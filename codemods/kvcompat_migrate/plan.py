"""What the rules want done to one file. A function gets all of its edits or none."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvcompat.history.releases import Release
from kvcompat_migrate.analysis.project import Module
from kvcompat_migrate.syntax import match
from kvcompat_migrate.syntax.editor import Editor
from kvcompat_migrate.syntax.source import Span, first_line, parse
from kvcompat_migrate.syntax.splice import Edit
from kvcompat_migrate.syntax.tree import bound_name

HELPERS = "kvcompat.helpers"
_OPT_OUT = re.compile(rb"#.*\bkvcompat: *ignore\b")


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    #: A file that holds none of these words is of no interest to the rule.
    triggers: tuple[str, ...]
    run: Callable[["Plan"], None]
    #: The edits that joint rules make to one function only work together.
    joint: bool = False
    #: The rule also concerns files that merely import an attention class.
    follows_imports: bool = False


@dataclass(frozen=True)
class Options:
    target: Release
    rules: tuple[Rule, ...]
    disabled: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Refusal:
    rule: Rule
    node: ast.stmt | ast.expr
    reason: str
    advice: str
    comment: bool = True


@dataclass(frozen=True)
class Change:
    rule: Rule
    node: ast.AST
    edit: Edit
    optional: bool


@dataclass
class Unit:
    """A function, an attention class or a top-level statement: whatever has to change as one."""

    changes: list[Change] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


class Plan(Editor):
    def __init__(self, module: Module, options: Options) -> None:
        super().__init__(module)
        self.module, self.options, self.target = module, options, options.target
        self.imports: dict[str, tuple[str, str]] = {}
        self.dropped_imports: dict[ast.AST, set[str]] = defaultdict(set)
        self.new_parameters: list[ast.ClassDef] = []
        self._units: dict[ast.AST, Unit] = defaultdict(Unit)
        self._joined: dict[ast.AST, list[ast.AST]] = {}
        lines = enumerate(self.source.lines, 1) if "kvcompat:" in module.text else ()
        self._opt_outs = {number for number, line in lines if _OPT_OUT.search(line) and line.lstrip()[:1] != b"#"}
        self._rule, self._optional = options.rules[0], False

    def run(self) -> None:
        for rule in self.options.rules:
            if rule.follows_imports or any(word in self.module.text for word in rule.triggers):
                self._rule = rule
                rule.run(self)

    def of(self, module: Module) -> "Plan":
        """The plan for another file, which may still be in the making if the two import each other."""
        return module.memo(Plan, lambda: Plan(module, self.options), then=Plan.run)

    def add(self, node: ast.AST, edit: Edit) -> None:
        self._units[self.site(node)].changes.append(Change(self._rule, node, edit, self._optional))
        if isinstance(node, ast.expr) and not self._is_addressable(node):
            self.leave(self.tree.statement(node), "this f-string cannot be edited", "move the value out of it")

    def _is_addressable(self, node: ast.expr) -> bool:
        """Before Python 3.12, the positions of expressions inside f-strings can be wrong."""
        if not any(isinstance(item, ast.JoinedStr) for item in self.tree.ancestors(node)):
            return True
        try:
            return match.same(parse(self.source.code(node)), node)
        except (SyntaxError, ValueError, IndexError):
            return False

    def leave(self, node: ast.stmt | ast.expr, reason: str, advice: str) -> None:
        """Leave the whole function to a person."""
        self._units[self.site(node)].refusals.append(Refusal(self._rule, node, reason, advice))

    def claim(self, function: match.Function, name: str) -> None:
        """Leave the function to a person if it already uses a name that the new code needs."""
        if self.tree.scopes[function].mentions(name):
            self.leave(function, f"the rewrite needs the name `{name}`, which is in use", "rename that variable")

    @contextmanager
    def needed_from(self, release: Release) -> Iterator[None]:
        """Before this release the old form still works, so it is rewritten only in code that changes anyway."""
        self._optional = self.target < release
        yield
        self._optional = False

    def join(self, owner: ast.ClassDef) -> None:
        """Make the methods of a class change together or not at all."""
        members: list[ast.AST] = [owner, *match.methods(owner).values()]
        self._joined.update(dict.fromkeys(members, members))

    def name(self, name: str, module: str = HELPERS) -> str:
        """The name under which new code can use an import, which is added if it ends up being used."""
        return self.module.memo((Plan.name, name), lambda: self._import(name, module))

    def package(self, name: str) -> str:
        """The same for `import name`."""
        is_there = any(
            isinstance(item, ast.Import) and any(alias.name == name and not alias.asname for alias in item.names)
            for item in self.tree.root.body
        )
        if not is_there:
            self.imports[name] = "", name
        return name

    def _import(self, name: str, module: str) -> str:
        tree, root = self.tree, module.partition(".")[0]
        origin = tree.imports.get(name, "")
        if origin.startswith(f"{root}.") and origin.endswith(f".{name}") and self._imported_at_top(name):
            return name
        taken = (origin and not origin.startswith(f"{root}.")) or name in tree.definitions
        if taken or any(scope.binds(name) for scope in tree.scopes.values()):
            self.imports[f"{root}_{name}"] = module, name
            return f"{root}_{name}"
        self.imports[name] = module, name
        return name

    def _imported_at_top(self, name: str) -> bool:
        statements = (item for item in self.tree.root.body if isinstance(item, ast.ImportFrom))
        return any(bound_name(alias) == name for item in statements for alias in item.names)

    def drop_import(self, statement: ast.ImportFrom, name: str) -> None:
        """Imports are edited last, all at once; the empty edit makes this one count as a change."""
        start = self.source.span(statement).start
        self.add(statement, Edit(Span(start, start)))
        self.dropped_imports[statement].add(name)

    def site(self, node: ast.AST) -> ast.stmt:
        """The function or top-level statement that a node belongs to."""
        for item in (node, *self.tree.ancestors(node)):
            if isinstance(item, match.Function | ast.ClassDef) or self.tree.parent(item) is self.tree.root:
                return self.tree.statement(item)
        raise AssertionError("every node is under a top-level statement")

    def changes(self, node: ast.AST) -> bool:
        """Whether, as things stand, the joint rules rewrite the unit around this node."""
        return any(change.rule.joint for change in self._settle(self.site(node)).changes)

    def is_left(self, node: ast.AST) -> bool:
        site = self.site(node)
        return any(self._units[item].refusals for item in self._joined.get(site, [site]) if item in self._units)

    def settle(self) -> Unit:
        """The edits to make and the places to report."""
        outcome = Unit()
        for leader in dict.fromkeys(self._joined.get(site, [site])[0] for site in self._units):
            unit = self._settle(leader)
            outcome.changes += unit.changes
            outcome.refusals += unit.refusals
        return outcome

    def _settle(self, site: ast.AST) -> Unit:
        units = [self._units[item] for item in self._joined.get(site, [site]) if item in self._units]
        changes = [change for unit in units for change in unit.changes]
        refusals = [refusal for unit in units for refusal in unit.refusals]
        wanted = [change for change in changes if self._is_wanted(change)]
        if reported := [refusal for refusal in refusals if self._is_wanted(refusal)]:
            return Unit([], reported)
        everything: list[Change | Refusal] = [*changes, *refusals]
        withheld = [item for item in everything if item.rule.joint and not self._is_wanted(item)]
        notes = []
        if withheld:
            chosen = next((change for change in wanted if change.rule.joint and not change.optional), None)
            missing = sorted({item.rule.name for item in withheld} & self.options.disabled)
            if chosen and missing:
                reason = f"this rewrite only works together with {', '.join(missing)}"
                notes.append(Refusal(chosen.rule, self.site(chosen.node), reason, "enable those rules too", False))
            wanted = [change for change in wanted if not change.rule.joint]
        return Unit(wanted if any(not change.optional for change in wanted) else [], notes)

    def _is_wanted(self, item: Change | Refusal) -> bool:
        return item.rule.name not in self.options.disabled and not self.is_opted_out(item.node)

    def is_opted_out(self, node: ast.AST) -> bool:
        """An opt-out comment covers its statement; on a `def` or `class` line, the whole body."""
        if not self._opt_outs:
            return False
        definitions = (item for item in self.tree.ancestors(node) if isinstance(item, match.Function | ast.ClassDef))
        for statement in (self.tree.statement(node), *definitions):
            body = getattr(statement, "body", None)
            last = max(first_line(body[0]) - 1, statement.lineno) if body else statement.end_lineno
            if not self._opt_outs.isdisjoint(range(statement.lineno, (last or 0) + 1)):
                return True
        return False

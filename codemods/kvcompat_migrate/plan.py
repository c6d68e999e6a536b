"""What the rules have decided for one file. The edits of one node compose, in the order of the rules."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from kvcompat.history.releases import Release, spell
from kvcompat_migrate.analysis.module import Module
from kvcompat_migrate.tree import called, last_name

TAG = "TODO(kvcompat):"
HELPERS = "kvcompat.helpers"

Edit = Callable[[Any], Any]


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    #: A file that has none of any rule's words is not parsed.
    triggers: tuple[str, ...]
    run: Callable[["Plan"], None]


@dataclass(frozen=True)
class Options:
    target: Release
    rules: tuple[Rule, ...]
    skipped: frozenset[str] = frozenset()
    written_for: Release | None = None
    vendors: bool = False


@dataclass(frozen=True)
class Leftover:
    rule: str
    reason: str
    advice: str
    node: Any

    @property
    def text(self) -> str:
        return f"{TAG} {self.reason}; {self.advice}."


def quoted(text: str) -> str:
    return json.dumps(text)


class _Requote(cst.CSTTransformer):
    """Before Python 3.12, code inside an f-string cannot use that string's quotes."""

    def __init__(self, outer: str) -> None:
        self.outer = outer

    def leave_SimpleString(self, original_node: cst.SimpleString, updated_node: cst.SimpleString) -> cst.SimpleString:
        is_clash = self.outer == '"' and re.fullmatch(r'"[\w.]+"', updated_node.value)
        return cst.SimpleString(f"'{updated_node.raw_value}'") if is_clash else updated_node


@dataclass
class Plan:
    module: Module
    options: Options
    rule: str = ""
    edits: dict[Any, list[Edit]] = field(default_factory=lambda: defaultdict(list))
    #: Lines to put before and after a statement.
    before: dict[Any, list[Any]] = field(default_factory=lambda: defaultdict(list))
    after: dict[Any, list[Any]] = field(default_factory=lambda: defaultdict(list))
    #: For each node, the (module, name) that its new code needs.
    needs: dict[Any, set[tuple[str, str]]] = field(default_factory=lambda: defaultdict(set))
    replaced: set[Any] = field(default_factory=set)
    leftovers: list[Leftover] = field(default_factory=list)
    applied: set[str] = field(default_factory=set)
    #: The keywords for each block's decorator, with the rule that asks for each.
    conventions: dict[Any, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    _wrapped: set[tuple[Any, str]] = field(default_factory=set)

    @property
    def stamp(self) -> str:
        return quoted(spell(self.module.release))

    def crosses(self, change: Release) -> bool:
        """Whether the code is from before a change that the target has."""
        return self.module.is_before(change) and change <= self.options.target

    def edit(self, node: Any, change: Edit, *helpers: str, home: str = HELPERS) -> None:
        if not self.module.is_ignored(node):
            self.edits[node].append(change)
            if text := self.module.around(node, cst.FormattedString):
                self.edits[node].append(lambda new: new.visit(_Requote(text.end)))
            self.needs[node] |= {(home, name) for name in helpers}
            self.applied.add(self.rule)

    def replace(self, node: Any, code: str, *helpers: str, home: str = HELPERS) -> None:
        if not self.module.is_ignored(node):
            self.replaced.add(node)
        self.edit(
            node, lambda old: cst.parse_expression(code).with_changes(lpar=old.lpar, rpar=old.rpar), *helpers, home=home
        )

    def wrap(self, node: Any, helper: str, is_stamped: bool = True) -> None:
        """`helper(node, "4.33")`, once."""
        if called(node) != helper and (node, helper) not in self._wrapped:
            self._wrapped.add((node, helper))
            self.edit(node, lambda new: call(helper, new, *[self.stamp] * is_stamped), helper)

    def add_argument(self, node: cst.Call, code: str) -> None:
        self.edit(node, lambda new: with_argument(new, code))

    def is_decorated(self, function: cst.FunctionDef, helper: str) -> bool:
        return any(helper in (called(it.decorator), last_name(it.decorator)) for it in function.decorators)

    def decorate(self, function: cst.FunctionDef, helper: str, *arguments: str) -> None:
        """Outermost, since transformers' own decorators expect the old arguments."""

        def change(new: cst.FunctionDef) -> cst.FunctionDef:
            place = sum(last_name(it.decorator) in ("staticmethod", "classmethod") for it in new.decorators)
            added = cst.Decorator(cst.parse_expression(f"{helper}({', '.join(arguments)})" if arguments else helper))
            return new.with_changes(decorators=[*new.decorators[:place], added, *new.decorators[place:]])

        if not self.is_decorated(function, helper):
            self.edit(function, change, helper)

    def add_base(self, cls: cst.ClassDef, name: str, is_first: bool = True, home: str = HELPERS) -> None:
        def change(new: cst.ClassDef) -> cst.ClassDef:
            bases = [cst.Arg(cst.Name(name)), *new.bases] if is_first else [*new.bases, cst.Arg(cst.Name(name))]
            return new.with_changes(bases=bases)

        if all(last_name(base.value) != name for it in self.module.roles.lineage(cls) for base in it.bases):
            self.edit(cls, change, name, home=home)

    def leave(self, node: Any, reason: str, advice: str) -> None:
        """Report a place, and make the program stop there: at a statement, in a function, or on building a class."""
        module, leftover = self.module, Leftover(self.rule, reason, advice, node)
        if module.is_ignored(node) or self._is_marked(node):
            return
        self.leftovers.append(leftover)
        stop = f"raise NotImplementedError({quoted(leftover.text)})"
        if isinstance(node, cst.ClassDef | cst.FunctionDef) and isinstance(node.body, cst.IndentedBlock):
            code = f"def __new__(cls, *args, **kwargs):\n    {stop}" if isinstance(node, cst.ClassDef) else stop
            body = node.body.body
            if node.get_docstring() is None:
                self.before[body[0]].append(marked(code, leftover))
            else:
                self.after[body[0]].append(marked(code, leftover))
        else:
            self.before[module.statement(node)].append(marked(stop, leftover))

    def _is_marked(self, node: Any) -> bool:
        if TAG not in self.module.code:
            return False
        if isinstance(node, cst.ClassDef | cst.FunctionDef):
            return any(map(todos_above, node.body.body[:2]))
        statement = self.module.statement(node)
        siblings = self.module.parents[statement].body
        return any(map(todos_above, siblings[: siblings.index(statement)][-1:]))


def todos_above(statement: Any) -> list[str]:
    lines = getattr(statement, "leading_lines", ())
    return [it.comment.value for it in lines if it.comment and TAG in it.comment.value]


def marked(code: str, leftover: Leftover) -> Any:
    return cst.parse_statement(code).with_changes(
        leading_lines=[cst.EmptyLine(comment=cst.Comment(f"# {leftover.text}"))]
    )


def call(name: str, *arguments: Any) -> cst.Call:
    """Arguments are nodes, or code."""
    values = (cst.parse_expression(it) if isinstance(it, str) else it for it in arguments)
    return cst.Call(cst.Name(name), [cst.Arg(value) for value in values])


def with_argument(node: cst.Call, code: str) -> cst.Call:
    """In a list of one argument a line, it gets a line of its own."""
    added, args = cst.ensure_type(cst.parse_expression(f"f({code})"), cst.Call).args[0], list(node.args)
    if (
        args
        and isinstance(last := args[-1].comma, cst.Comma)
        and isinstance(node.whitespace_before_args, cst.ParenthesizedWhitespace)
    ):
        closing: Any = last.whitespace_after
        if isinstance(closing, cst.ParenthesizedWhitespace):
            gap = closing.with_changes(
                last_line=node.whitespace_before_args.last_line, indent=node.whitespace_before_args.indent
            )
            args[-1] = args[-1].with_changes(comma=last.with_changes(whitespace_after=gap))
            added = added.with_changes(
                comma=cst.Comma(
                    whitespace_after=closing.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])
                )
            )
    elif args and isinstance(args[-1].whitespace_after_arg, cst.ParenthesizedWhitespace):
        added = added.with_changes(whitespace_after_arg=args[-1].whitespace_after_arg)
        args[-1] = args[-1].with_changes(whitespace_after_arg=cst.SimpleWhitespace(""))
    return node.with_changes(args=[*args, added])

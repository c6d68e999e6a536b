"""Migrate the code of one file."""

import ast
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from kvcompat_migrate.analysis.project import Module, Project
from kvcompat_migrate.analysis.relevance import imports_attention, is_about_transformers, is_transformers_itself
from kvcompat_migrate.cleanup import clean
from kvcompat_migrate.plan import Options, Plan, Refusal
from kvcompat_migrate.rules import todo
from kvcompat_migrate.rules.todo import TAG, existing_todo
from kvcompat_migrate.syntax.editor import Editor
from kvcompat_migrate.syntax.source import Source, first_line, parse
from kvcompat_migrate.syntax.splice import splice


@dataclass(frozen=True)
class Finding:
    """A place left for a person."""

    rule: str
    reason: str
    advice: str
    line: int
    new_line: int


@dataclass
class Rewrite:
    code: str
    rules: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: The classes that take a new argument, which concerns every file that builds them.
    changed_classes: list[str] = field(default_factory=list)
    #: The file has the words of a KV cache, but nothing ties it to transformers.
    unrelated: bool = False


def migrate(code: str, path: Path, project: Project, options: Options) -> Rewrite:
    root = parse(code)
    if is_transformers_itself(path):
        return Rewrite(code)
    is_triggered = any(word in code for rule in options.rules for word in rule.triggers)
    if not (is_triggered or ("config" in code and imports_attention(project, path))):
        return Rewrite(code)
    module = Module(code, path, project, root)
    if not is_about_transformers(module):
        return Rewrite(code, unrelated="past_key_value" in code)
    plan = Plan(module, options).of(module)
    settled = plan.settle()
    by_site = defaultdict(list)
    for refusal in sorted(settled.refusals, key=lambda refusal: refusal.node.lineno):
        by_site[plan.site(refusal.node)].append(refusal)

    for refusals in by_site.values():  # a cause that is still there says more than its comment
        refusals[:] = [refusal for refusal in refusals if refusal.rule != todo.RULE] or refusals

    comments = Editor(module)
    marked = {first_line(site): site for site, refusals in reversed(by_site.items()) if refusals[0].comment}
    for line, site in marked.items():
        if not existing_todo(module, site):
            comments.insert_above(site, line, f"{TAG} {by_site[site][0].reason}; {by_site[site][0].advice}.")
    new = splice(module.source, [*comments.edits, *(change.edit for change in settled.changes)])
    if settled.changes:
        dropped = {name for change in settled.changes for name in plan.dropped_imports.get(change.node, ())}
        new = clean(module, new, plan.imports, dropped)
    if new != code:
        parse(new)  # never hand back code that does not parse
    rules = sorted({change.rule.name for change in settled.changes})
    classes = [owner.name for owner in plan.new_parameters if plan.changes(owner)]
    return Rewrite(new, rules, _findings(module, by_site, Source(new)), classes)


def _findings(module: Module, by_site: dict[ast.stmt, list[Refusal]], new: Source) -> list[Finding]:
    """A function that is left keeps its text, so its lines move by as much as its TODO comment does."""
    anchors = {
        site: existing_todo(module, site) or first_line(site) - 1
        for site, refusals in by_site.items()
        if refusals[0].comment
    }
    old_todos = {number for number, line in enumerate(module.source.lines, 1) if TAG.encode() in line}
    new_todos = [number for number, line in enumerate(new.lines, 1) if TAG.encode() in line]
    moved = dict(zip(sorted(old_todos | set(anchors.values())), new_todos, strict=False))
    findings = {}
    for site, refusals in by_site.items():
        shift = moved.get(anchors[site], anchors[site]) - anchors[site] if site in anchors else 0
        for refusal in reversed(refusals):
            line = refusal.node.lineno
            findings[site, refusal.reason] = Finding(
                refusal.rule.name, refusal.reason, refusal.advice, line, line + shift
            )
    return sorted(findings.values(), key=lambda finding: finding.line)

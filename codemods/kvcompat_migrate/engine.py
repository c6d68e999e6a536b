"""Migrate the code of one file."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from libcst.metadata import MetadataWrapper, PositionProvider

from kvcompat import history
from kvcompat_migrate.analysis.dates import Dated, Dates
from kvcompat_migrate.analysis.module import Module
from kvcompat_migrate.analysis.project import Project, is_transformers_itself
from kvcompat_migrate.apply import apply
from kvcompat_migrate.plan import TAG, Options, Plan
from kvcompat_migrate.rules import generation_defaults
from kvcompat_migrate.rules.names import spell_out_stars
from kvcompat_migrate.syntax import check_syntax, parse

#: Nearly every file has one of these. They lead to a rewrite only in a file that has an old date, or another word.
_COMMON_WORDS = ("transformers", "from_pretrained", "apply_chat_template", *generation_defaults.WORDS)
_CAUTIONS = {
    r"(?:Model|ForC)\w*\.from_pretrained\((?![^)]*dtype)[^)]*\*\*": (
        "unless these keywords name a dtype, this loaded float32 before 5.0, and now loads the checkpoint's"
    ),
    r"\b[kv]_seq_dim\b": "the token axis must now be 2 for every stock model, Falcon, MPT and BLOOM included",
}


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
    #: The file has the words of a KV cache, but nothing ties it to transformers.
    unrelated: bool = False


def cautions(code: str) -> list[tuple[int, str]]:
    """The first line of each kind whose result depends on what the program is given at run time."""
    found = ((re.search(pattern, code), text) for pattern, text in _CAUTIONS.items())
    return [(code.count("\n", 0, match.start()) + 1, text) for match, text in found if match]


def _is_current(dated: Dated) -> bool:
    """Code that knows the present keyword uses the old one on purpose."""
    return not dated.date.is_old and max(dated.knows, dated.package_knows) >= history.PLAIN_KEYWORD


def migrate(code: str, path: Path, project: Project, options: Options, dates: Dates | None = None) -> Rewrite:
    if is_transformers_itself(path, code):
        return Rewrite(code)
    is_newer = check_syntax(code)
    if not any(word in code for rule in options.rules for word in rule.triggers):
        return Rewrite(code)
    if not project.is_about_transformers(path, code):
        return Rewrite(code, unrelated="past_key_value" in code)
    dated = (dates or Dates(options.target, options.written_for)).of(path, code)
    rules = [rule for rule in options.rules if rule.name not in options.skipped]
    rules = [rule for rule in rules if rule.name == "todo"] if _is_current(dated) else rules
    passed_over = () if dated.date.is_old or dated.may_use_removed else _COMMON_WORDS
    if not any(word in code and word not in passed_over for rule in rules for word in rule.triggers):
        return Rewrite(code)

    module = Module(parse(code), code, path, project, dated)
    expanded = spell_out_stars(module) if any(rule.name == "removed-names" for rule in rules) else None
    plan = Plan(Module(expanded, expanded.code, path, project, dated) if expanded else module, options)
    plan.applied |= {"removed-names"} if expanded else set()
    is_in_doubt = "cache-reuse" not in options.skipped and any(
        not plan.module.is_ignored(it) for it in plan.module.doubts
    )
    for rule in rules:
        if is_in_doubt and rule.name not in ("cache-reuse", "todo"):  # the others would write down a guess
            continue
        plan.rule = rule.name
        rule.run(plan)
    new = apply(plan).code if plan.edits or plan.before or plan.after else plan.module.code
    if new != code:
        check_syntax(new, is_newer)  # never hand back code that does not parse
    return Rewrite(new, sorted(plan.applied), _findings(plan, new))


def _findings(plan: Plan, new: str) -> list[Finding]:
    if not plan.leftovers:
        return []
    positions = MetadataWrapper(plan.module.root, unsafe_skip_copy=True).resolve(PositionProvider)
    comments = [(number, line.strip()) for number, line in enumerate(new.split("\n"), 1) if f"# {TAG}" in line]
    findings = []
    for it in sorted(plan.leftovers, key=lambda it: positions[it.node].start.line):
        line = positions[it.node].start.line
        marks = (mark for mark in comments if it.reason.removeprefix("still marked: ") in mark[1])
        if mark := next(marks, None):
            comments.remove(mark)
        findings.append(Finding(it.rule, it.reason, it.advice, line, mark[0] if mark else line))
    return findings

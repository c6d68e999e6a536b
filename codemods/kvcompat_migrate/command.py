"""The same rules as a libcst codemod: `python -m libcst.tool codemod -x kvcompat_migrate.command.Migrate PATH`."""

import argparse
import os
from pathlib import Path

import libcst as cst
from libcst.codemod import CodemodCommand, CodemodContext

from kvcompat.dating.statements import release_named
from kvcompat.history.releases import parse
from kvcompat_migrate import settings
from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.engine import migrate
from kvcompat_migrate.plan import Options
from kvcompat_migrate.rules import RULES


class Migrate(CodemodCommand):
    DESCRIPTION = "Rewrite KV-cache code written for old transformers releases."

    @staticmethod
    def add_args(arg_parser: argparse.ArgumentParser) -> None:
        arg_parser.add_argument("--target", help="the release to write for (default: the installed one)")
        arg_parser.add_argument("--written-for", help="the release that the code was written for")

    def __init__(self, context: CodemodContext, target: str | None = None, written_for: str | None = None) -> None:
        super().__init__(context)
        release = parse(target) if target else settings.default_target()
        self.options = Options(release, RULES, written_for=release_named(written_for) if written_for else None)

    def transform_module_impl(self, tree: cst.Module) -> cst.Module:
        path = Path(os.path.abspath(self.context.filename or "<stdin>"))
        outcome = migrate(tree.code, path, Project([path] if self.context.filename else []), self.options)
        for finding in outcome.findings:
            self.warn(f"line {finding.new_line}: {finding.reason}; {finding.advice} [{finding.rule}]")
        return cst.parse_module(outcome.code, tree.config_for_parsing)

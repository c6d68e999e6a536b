"""The `kvcompat-migrate` command."""

import argparse
import difflib
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from kvcompat import history
from kvcompat.dating.statements import release_named
from kvcompat.errors import CompatError
from kvcompat.history.releases import parse, spell
from kvcompat_migrate import delivery, discovery, files, report, runner, settings, vendor
from kvcompat_migrate.analysis.project import Project
from kvcompat_migrate.plan import Options
from kvcompat_migrate.rules import RULES
from kvcompat_migrate.runner import Job, Result
from kvcompat_migrate.settings import Settings, UsageError

_EXIT_CODES = """exit status:
  0  nothing is left to do
  1  changes are pending (--check, --diff), or places are left for a person
  2  a file could not be processed, or the call was wrong

Put `# kvcompat: ignore` on a line to leave it alone, or on a `def` or `class` line to leave the whole body."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvcompat-migrate",
        description="Rewrite KV-cache code written for old transformers releases, in place.",
        epilog=_EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="a Python file, notebook or folder, or - for standard input")
    add("--target", metavar="VERSION", help="the release to write for, 4.56 or later (default: the installed one)")
    add("--written-for", metavar="VERSION", help="the release that the code was written for (default: its date)")
    add("--vendor", action="store_true", help="copy the helpers that are used into a file beside the code")
    add("--check", action="store_true", help="write nothing; say what would change")
    add("--diff", action="store_true", help="write nothing; show what would change")
    add("--only", action="append", metavar="RULE[,RULE]", help="run just these rules")
    add("--skip", action="append", metavar="RULE[,RULE]", help="leave these rules out")
    add("--list-rules", action="store_true", help="list the rules and exit")
    add("--format", choices=("text", "json", "github"), default="text", help="the form of the report")
    add("--jobs", "-j", type=int, metavar="N", help="the number of processes (default: by the size of the run)")
    add("--version", action="store_true", help="print the version and exit")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.version:
        print(f"kvcompat-migrate {metadata.version('kvcompat')}")
        return 0
    if args.list_rules:
        print("\n".join(f"{rule.name:22}{rule.summary}" for rule in RULES))
        return 0
    try:
        return _run(args)
    except UsageError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("interrupted; each file is either untouched or wholly rewritten", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 2


def _run(args: argparse.Namespace) -> int:
    from_stdin = "-" in args.paths
    if not args.paths:
        raise UsageError("name a file or folder, or - for standard input")
    if from_stdin and len(args.paths) > 1:
        raise UsageError("- cannot be combined with other paths")
    if from_stdin and args.vendor:
        raise UsageError("--vendor needs a folder to write to, which standard input has not")
    if args.jobs is not None and args.jobs < 1:
        raise UsageError("--jobs must be at least 1")
    named = [Path(os.path.abspath(path)) for path in args.paths]
    config = settings.load(Path(os.path.commonpath(named)))
    options, writes = _options(args, config), not (args.check or args.diff)
    runner.relax_collector()

    if from_stdin:
        results = [_filter(Job(Project(), options, writes, args.diff))]
        checked = 1
    else:
        paths, results = _collect(named, config)
        job = Job(Project(paths), options, writes, args.diff)
        results += report.with_progress(runner.run(job, args.jobs), len(paths))
        checked = len(results)
        results += list(delivery.pins(job, results, [path for path in named if path.is_dir()]))
        results += list(delivery.vendored(job, results)) if options.vendors else []
        if writes:
            results = [_write(result) for result in results]

    _report(results, args, options, checked, code_on_stdout=from_stdin and writes)
    if any(result.error for result in results):
        return 2
    return int(any(result.places or (result.data is not None and not writes) for result in results))


def _options(args: argparse.Namespace, config: Settings) -> Options:
    spelled = args.target if args.target is not None else config.target
    try:
        target = settings.default_target() if spelled is None else parse(spelled)
    except CompatError:
        raise UsageError(f"the target {spelled!r} is not a version such as 5.27") from None
    if target < history.OLDEST_TARGET:
        raise UsageError(f"the target must be {spell(history.OLDEST_TARGET)} or later, not {spelled}")
    only = _rule_names(args.only or config.only)
    skip = _rule_names(args.skip or ([] if args.only else config.skip))
    skipped = frozenset(skip | ({rule.name for rule in RULES} - only if only else set()))
    written_for = args.written_for or config.written_for
    try:
        release = release_named(written_for, target, "--written-for") if written_for else None
    except CompatError as error:
        raise UsageError(str(error)) from None
    return Options(target, RULES, skipped, release, args.vendor)


def _rule_names(lists: list[str]) -> set[str]:
    known, names = [rule.name for rule in RULES], {name.strip() for item in lists for name in item.split(",")}
    for name in sorted(names - set(known)):
        hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(name, known, 1))
        raise UsageError(f"no rule is named {name!r}{hint}; see --list-rules")
    return names


def _collect(named: list[Path], config: Settings) -> tuple[list[Path], list[Result]]:
    """The files to migrate, each once however many links lead to it, and the folders that could not be read."""
    failures: list[Result] = []

    def fail(error: OSError) -> None:
        failures.append(Result(Path(error.filename), error=runner.describe(error)))

    excluded = discovery.ignore_rules(config.folder, config.exclude)
    found: dict[str, Path] = {}
    for start in named:
        for path in discovery.walk(start, fail) if os.path.isdir(start) else [start]:
            if not discovery.is_ignored(path, excluded) and path.stem != vendor.NAME:
                found.setdefault(os.path.realpath(path), path)
    return list(found.values()), failures


def _filter(job: Job) -> Result:
    """Standard input to standard output. Whatever happens, the code comes out again."""
    data = sys.stdin.buffer.read()
    result = job(Path.cwd() / "<stdin>", data)
    if job.writes:
        sys.stdout.buffer.write(data if result.data is None else result.data)
        sys.stdout.flush()
    return result


def _write(result: Result) -> Result:
    try:
        if result.data is not None:
            files.write(result.path, result.data, result.modified)
    except OSError as error:
        return Result(result.path, error=f"not written: {runner.describe(error)}")
    return result


def _report(
    results: list[Result], args: argparse.Namespace, options: Options, checked: int, code_on_stdout: bool
) -> None:
    writes = not (args.check or args.diff)
    # A diff or the code itself has standard output to itself, so that it can be piped.
    stream = sys.stderr if code_on_stdout or (args.diff and args.format == "text") else sys.stdout
    if args.format == "json":
        lines = [report.as_json(results, writes, options.target, checked)]
    elif args.format == "github":
        lines = list(report.as_github(results, writes))
    else:
        report.print_diff("".join(result.diff for result in results), sys.stdout)
        lines = list(report.as_text(results, writes))
    for line in lines:
        print(line, file=stream)
    sys.stdout.flush()
    notices = report.notices(results) if args.format == "text" else ()
    print(*notices, report.summary(results, writes, options.target, checked), sep="\n", file=sys.stderr)

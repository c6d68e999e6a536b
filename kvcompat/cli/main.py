"""The command line."""

import argparse
import traceback
from collections.abc import Sequence
from importlib import metadata

from kvcompat.cli.processes import say
from kvcompat.cli.program import Program
from kvcompat.cli.run import run, run_on
from kvcompat.cli.verdict import Outcome, Verdict
from kvcompat.cli.verify import VerifyOptions, verify
from kvcompat.errors import CompatError

_PROGRAM = "[options] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
_EXIT_STATUS = """exit status:
  0  the same
  1  different
  2  nothing could be compared"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvcompat",
        description="Run KV-cache code written for an old transformers release, and check its results.",
        epilog="To rewrite the code for good, see kvcompat-migrate --help.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        child = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"kvcompat {name} {_PROGRAM}",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        child.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="or a launcher, such as torchrun")
        child.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="MODULE: run it, as python -m does")
        child.add_argument("--emulate-flash-attn", action="store_true", help="give it a flash_attn in plain torch")
        child.add_argument(
            "--with",
            dest="extras",
            action="append",
            default=[],
            metavar="PACKAGE",
            help="such as peft==0.5.0, to go with the old release",
        )
        return child

    add = command("run", "run a program unchanged, with every model bridged").add_argument
    add(
        "--written-for",
        action="append",
        default=[],
        metavar="[NAME=]VERSION",
        help="the release of the program, or of the package NAME (default: its pin, or what its code shows)",
    )
    add("--on", metavar="VERSION", help="run it on this old release itself, with no bridge (built once, and kept)")
    add("--explain", action="store_true", help="at exit, print what was translated and where")

    add = command(
        "verify", "compare a program's model calls on its own release and on this one", _EXIT_STATUS
    ).add_argument
    add("--against", metavar="VERSION", help="the old release (default: that of --python, or the project's pin)")
    add("--python", metavar="PATH", help="a Python that has the old release (default: build one, and keep it)")
    add("--migrated", metavar="PATH", help="the migrated script or folder, to run bare as the second run")
    add("--tolerance", type=_fraction, metavar="X", help="how far logits may differ, as a share of the largest one")
    add("--float32", action="store_true", help="run both sides in float32, where the program asks for half precision")
    add("--json", action="store_true", help="print the verdict as JSON")
    return parser


def _fraction(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1, such as 1e-4")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.version:
        print(f"kvcompat {metadata.version('kvcompat')}")
        return 0
    if args.command is None:
        parser.error("name a command: run or verify")
    if clash := _clash(args):
        parser.error(clash)
    try:
        return _run(args) if args.command == "run" else _verify(args)
    except KeyboardInterrupt:
        say("interrupted")
        return 130


def _clash(args: argparse.Namespace) -> str | None:
    if args.command == "verify":
        return "--with cannot add to the environment of --python" if args.extras and args.python else None
    if args.on is not None:
        return (
            "--on uses no bridge: leave out --written-for and --explain" if args.written_for or args.explain else None
        )
    return "--with adds a package to the old release: name that with --on" if args.extras else None


def _run(args: argparse.Namespace) -> int:
    try:
        program = Program.named(args.module, args.words)
        if args.on is not None:
            return run_on(program, args.on, args.extras, args.emulate_flash_attn)
        return run(program, args.written_for, args.explain, args.emulate_flash_attn)
    except (CompatError, OSError) as error:
        say(str(error))
        return 2


def _verify(args: argparse.Namespace) -> int:
    try:
        options = VerifyOptions(
            args.against, args.python, args.extras, args.migrated, args.tolerance, args.float32, args.emulate_flash_attn
        )
        verdict = verify(Program.named(args.module, args.words), options)
    except (CompatError, OSError) as error:
        verdict = Verdict(Outcome.NOT_COMPARED, reason=str(error))
    except Exception as error:  # Python's own exit status would mean "different"
        traceback.print_exc()
        verdict = Verdict(Outcome.NOT_COMPARED, reason=f"A fault in kvcompat ({error!r}). Please report it.")
    print(verdict.as_json() if args.json else verdict.as_text())
    return verdict.outcome.value

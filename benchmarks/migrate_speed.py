"""CPU time of kvcompat-migrate against pyupgrade on the same files, and against itself on ten times as many.

    python benchmarks/migrate_speed.py [FOLDER ...]

Give it checkouts of research code; they are copied, never changed. With no folder it uses the test fixtures, in which
every file needs rewriting. Needs pyupgrade.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "tests" / "migrate" / "run" / "fixtures"


def copy_sources(folders: list[Path], destination: Path, copies: int) -> list[Path]:
    made = []
    for copy in range(copies):
        for index, folder in enumerate(folders):
            for source in folder.rglob("*.py"):
                target = destination / f"copy{copy}" / f"project{index}" / source.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                made.append(shutil.copyfile(source, target))
    return made


def cpu_seconds(tool: str, folders: list[Path], copies: int) -> float:
    """One run, from start-up to the last write."""
    with tempfile.TemporaryDirectory() as scratch:
        files = copy_sources(folders, Path(scratch), copies)
        arguments = ["--py38-plus", *files] if tool == "pyupgrade" else ["--jobs", "1", "--target", "5.27", scratch]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        run = subprocess.run([sys.executable, "-m", tool, *arguments], capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if run.returncode > 1 or "No module named" in run.stderr:
        sys.exit(f"{tool} failed:\n{run.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, default=[FIXTURES], metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=3, help="take the best of this many runs (default: 3)")
    args = parser.parse_args()
    sources = [path for folder in args.folders for path in folder.rglob("*.py")]
    print(f"{len(sources)} files, {sum(path.read_bytes().count(10) for path in sources):,} lines")

    tools = ("pyupgrade", "kvcompat_migrate")
    runs = [[cpu_seconds(tool, args.folders, 1) for tool in tools] for _ in range(args.repeats)]
    peer, ours = map(min, zip(*runs, strict=True))
    tenfold = cpu_seconds("kvcompat_migrate", args.folders, 10)
    print(f"pyupgrade                    {peer:6.2f} s")
    print(f"kvcompat-migrate             {ours:6.2f} s   {ours / peer:.2f} times pyupgrade")
    print(f"kvcompat-migrate, 10 copies  {tenfold:6.2f} s   {tenfold / ours:.2f} times one copy")


if __name__ == "__main__":
    main()

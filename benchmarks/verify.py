"""What `kvcompat verify` adds to the two plain runs of a program, once its environment is built.

python benchmarks/verify.py [SCRIPT ARGS]
"""

import os
import resource
import subprocess
import sys
from pathlib import Path

from kvcompat.cli.environments import settings_for
from kvcompat.cli.inside.settings import Setting, with_settings

AGAINST, ROUNDS = "4.33.0", 3


def cpu_seconds(command: list[str], environment: dict[str, str]) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, env=environment, check=True, stdin=subprocess.DEVNULL, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    program = sys.argv[1:] or [str(Path(__file__).parents[1] / "examples" / "generate.py")]
    kvcompat, here = [sys.executable, "-m", "kvcompat"], dict(os.environ)
    runs = {
        "old release": ([sys.executable, *program], with_settings(here, {**settings_for(AGAINST), Setting.INERT: "1"})),
        "kvcompat run": ([*kvcompat, "run", "--written-for", AGAINST, *program], here),
        "kvcompat verify": ([*kvcompat, "verify", "--against", AGAINST, *program], here),
    }
    rounds = [{name: cpu_seconds(*run) for name, run in runs.items()} for _ in range(ROUNDS)]
    best = {name: min(times[name] for times in rounds) for name in runs}
    for name, seconds in best.items():
        print(f"{name:16}{seconds:7.2f} s")
    print(
        f"verify takes {best['kvcompat verify'] / (best['old release'] + best['kvcompat run']):.3f} times the two runs"
    )


if __name__ == "__main__":
    main()

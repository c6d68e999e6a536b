"""What dating adds to importing a package: `python -m benchmarks.dating FOLDER...`, each the folder of a package.

Every module in it is dated, in a fresh register and with no file read beforehand. An import dates only some.
"""

import sys
import time
from pathlib import Path

from kvcompat.dating.evidence import sources
from kvcompat.dating.register import Register
from kvcompat.history import names


def seconds(package: Path, files: list[Path]) -> float:
    sources._read.clear()
    register, start = Register(), time.process_time()
    for file in files:
        parts = file.relative_to(package.parent).with_suffix("").parts
        register.date_of({"__name__": ".".join(parts), "__package__": ".".join(parts[:-1]), "__file__": str(file)})
    return time.process_time() - start


if __name__ == "__main__":
    names.sections()  # `install` has read it
    for package in (Path(folder).resolve() for folder in sys.argv[1:]):
        files = sorted(package.rglob("*.py"))
        lines = sum(file.read_bytes().count(b"\n") for file in files)
        first, every = seconds(package, [package / "__init__.py"]), seconds(package, files)
        print(f"{package.name}: {lines:,} lines; {first:.3f} s for one module, {every:.3f} s for all {len(files)}")

"""The files that a migration changes beside the code: requirement files, and the vendored helpers."""

from collections.abc import Iterator
from pathlib import Path

from kvcompat_migrate import requirements, vendor
from kvcompat_migrate.runner import Job, Place, Result, describe, unified_diff


def _texts(job: Job, results: list[Result]) -> dict[Path, str]:
    """The project as it will be."""
    return job.project.texts | {it.path: it.code for it in results if it.data is not None}


def _changed(job: Job, path: Path, old: str, new: str, encoding: str, rule: str) -> Iterator[Result]:
    if new != old:
        modified = path.stat().st_mtime_ns if path.exists() else None
        diff = unified_diff(path, old, new) if job.diffs else ""
        yield Result(path, new.encode(encoding, "surrogateescape"), [rule], diff=diff, modified=modified)


def vendored(job: Job, results: list[Result]) -> Iterator[Result]:
    for folder in sorted({it.path.parent for it in results if it.data is not None}):
        path = folder / f"{vendor.NAME}.py"
        try:
            beside = {it: it.read_text("utf-8", "replace") for it in folder.glob("*.py")} | _texts(job, results)
            old = beside.get(path, "")
            if old and not old.startswith(vendor.HEADER.rstrip()):
                raise ValueError("this file is not one that --vendor wrote; rename it")
            if names := vendor.names_used(text for it, text in beside.items() if it.parent == folder):
                yield from _changed(job, path, old, vendor.bundle(names), "utf-8", "vendor")
        except (OSError, ValueError) as error:
            yield Result(path, error=describe(error))


def pins(job: Job, results: list[Result], folders: list[Path]) -> Iterator[Result]:
    """Only where a whole folder was migrated with every rule, since the pin is what dates the rest."""
    if job.options.skipped or any(
        it.error or any(place.rule == "cache-reuse" for place in it.places) for it in results
    ):
        return
    changed = [it for it in results if it.data is not None]
    importers = [it.path for it in changed if "import kvcompat" in it.code or "from kvcompat." in it.code]
    above = {folder for it in changed for folder in it.path.parents if any(map(folder.is_relative_to, folders))}
    for folder in sorted(above):
        for path in requirements.files_in(folder):
            try:
                done = next((it for it in changed if it.path == path), None)
                old, encoding = requirements.decode(done.data if done and done.data else path.read_bytes())
                new = requirements.raised(
                    old, path, job.options.target, any(it.is_relative_to(folder) for it in importers)
                )
                if requirements.is_locked(old):
                    place = Place(
                        "requirements", "this pin of transformers has hashes", "compile the file again", None, 1
                    )
                    yield Result(path, places=[place])
                elif done:
                    done.data = new.encode(encoding, "surrogateescape")
                else:
                    yield from _changed(job, path, old, new, encoding, "requirements")
            except (OSError, ValueError) as error:
                yield Result(path, error=describe(error))

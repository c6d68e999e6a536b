"""Every release of transformers that a rule's choice depends on, by what changed in it."""

from importlib import metadata

from packaging.version import Version

Release = tuple[int, int]

OLDEST_TARGET: Release = (4, 56)
NEWEST_KNOWN: Release = (5, 27)

NO_LEGACY_CONVERTERS: Release = (5, 0)
ROPE_PARAMETERS: Release = (5, 0)
NO_POSITION_IDS_IN_APPLY: Release = (5, 0)
UNINITIALISED_BUFFERS: Release = (5, 0)
INPUTS_EMBEDS_IN_MASKS: Release = (5, 2)
NO_CACHE_POSITION: Release = (5, 4)
NO_CACHE_POSITION_IN_MASKS: Release = (5, 9)
MAX_LENGTH_IS_BACK: Release = (5, 13)
RELATIVE_CROP: Release = (5, 14)
NO_MAX_CACHE_SHAPE: Release = (5, 20)
CACHE_KEYWORD: Release = (5, 24)


def cache_keywords(target: Release) -> tuple[str, str]:
    """The keyword under which the target passes the cache, and the one that the other supported releases use."""
    return ("cache", "past_key_values") if target >= CACHE_KEYWORD else ("past_key_values", "cache")


def other_keyword_line(variable: str, kwargs: str, target: Release, default: str = "") -> str:
    """Without this line, `**kwargs` would swallow the cache on the other side of the rename, with no error."""
    when = "before" if target >= CACHE_KEYWORD else "from"
    take = f'{variable} = {kwargs}.pop("{cache_keywords(target)[1]}", {default or variable})'
    return f"{take}  # its name {when} transformers {show(CACHE_KEYWORD)}"


def parse(text: str) -> Release:
    version = Version(text)
    return version.major, version.minor


def show(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


def default_target() -> Release:
    try:
        installed = parse(metadata.version("transformers"))
    except metadata.PackageNotFoundError:
        return NEWEST_KNOWN
    return installed if installed >= OLDEST_TARGET else NEWEST_KNOWN

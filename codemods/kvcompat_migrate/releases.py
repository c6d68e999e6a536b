"""Every release of transformers that a rule's choice depends on, by what changed in it."""

from importlib import metadata

from kvcompat.release import NEWEST, Release, parse, spell

OLDEST_TARGET: Release = (4, 56)

NO_LEGACY_CONVERTERS: Release = (5, 0)
LOADS_SAVED_DTYPE: Release = (5, 0)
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


def cache_keyword(target: Release) -> str:
    return "cache" if target >= CACHE_KEYWORD else "past_key_values"


def other_keyword_line(keyword: str, kwargs: str) -> str:
    """Without this line, `**kwargs` would swallow the cache on the other side of the rename, with no error."""
    other, when = ("past_key_values", "before") if keyword == "cache" else ("cache", "from")
    return f'{keyword} = {kwargs}.pop("{other}", {keyword})  # its name {when} transformers {spell(CACHE_KEYWORD)}'


def default_target() -> Release:
    try:
        installed = parse(metadata.version("transformers"))
    except metadata.PackageNotFoundError:
        return NEWEST
    return installed if installed >= OLDEST_TARGET else NEWEST

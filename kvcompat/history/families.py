"""What each decoder family was like in each release, as `families.txt` records it.

    [FAMILY]                 starts a section. FAMILY is its folder in `transformers.models`
    RELEASE CHANGE...        how RELEASE differs from the one before: `KEY=VALUE`, `KEY` for an empty value, or `-KEY`

`outline/facts.py` explains the keys.
"""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from kvcompat.history.releases import NEVER, OLDEST, Lifetime, Release, before, parse

PATH = Path(__file__).with_name("families.txt")

Facts = dict[str, str]


class Milestones(NamedTuple):
    """The first release in which a family behaves as each field says."""

    takes_cache: Release  # attention gets a Cache, not its own pair
    cache_position: Release  # and the slots of the new tokens
    rotates_rows: Release  # its rotary module takes positions, not a length
    angles: Release  # it gets position_embeddings
    no_present: Release  # it no longer returns the cache
    returns_cache: Release  # the model returns a Cache when it was given none
    bare_layer: Release  # the layer returns a tensor
    no_return_dict: Release  # the model's forward no longer names it


def takes(facts: Facts, role: str, name: str) -> bool:
    return name in facts.get(f"{role}()", "").split(",")


_REACHED: dict[str, Callable[[Facts], bool]] = {
    "takes_cache": lambda facts: "takes_cache" in facts,
    "cache_position": lambda facts: takes(facts, "attention", "cache_position"),
    "rotates_rows": lambda facts: takes(facts, "rotary", "position_ids"),
    "angles": lambda facts: takes(facts, "attention", "position_embeddings"),
    "no_present": lambda facts: "present" not in facts,
    "returns_cache": lambda facts: "returns_cache" in facts,
    "bare_layer": lambda facts: "bare_layer" in facts,
    "no_return_dict": lambda facts: not takes(facts, "decoder", "return_dict"),
}


@cache
def sections() -> dict[str, list[str]]:
    texts = (text.splitlines() for text in PATH.read_text(encoding="utf-8").split("\n[")[1:])
    return {title.rstrip("]"): rows for title, *rows in texts}


@cache
def recorded(family: str) -> dict[Release, Facts]:
    """By each release that changed something, oldest first."""
    found: dict[Release, Facts] = {}
    facts: Facts = {}
    for release, *changes in map(str.split, sections().get(family, ())):
        facts = found[parse(release)] = dict(facts)
        for key, _, value in (change.partition("=") for change in changes):
            if key[0] == "-":
                del facts[key[1:]]
            else:
                facts[key] = value
    return found


class Past:
    """One family through the releases.

    Code that is older than a family was written for Llama, whose conventions later families copied. So for those
    releases a family has Llama's, as far as it was born with the ones that Llama came to.
    """

    def __init__(self, family: str, known: dict[Release, Facts] | None = None) -> None:
        """`known` is for a release that the table may lack."""
        self.versions = dict(sorted((recorded(family) | (known or {})).items()))
        self.first = next(iter(self.versions))
        self._model = Past("llama") if self.first > OLDEST else None
        self.milestones = Milestones(**{name: self._milestone(name) for name in Milestones._fields})

    def at(self, release: Release) -> Facts:
        """The facts of the nearest release that had the family."""
        return self.versions[max((it for it in self.versions if it <= release), default=self.first)]

    def conventions_at(self, release: Release) -> Facts:
        return (self._model if self._model and release < self.first else self).at(release)

    @cached_property
    def conventions(self) -> dict[Release, Facts]:
        """`conventions_at` each release that changed them."""
        earlier = {it: facts for it, facts in self._model.versions.items() if it < self.first} if self._model else {}
        return earlier | self.versions

    def lifetime(self, holds: Callable[[Facts], bool]) -> Lifetime | None:
        """From the first release of whose conventions this is true, to the last."""
        periods = zip(self.conventions.items(), (*list(self.conventions)[1:], NEVER), strict=True)
        found = [(first, before(end)) for (first, facts), end in periods if holds(facts)]
        return Lifetime(found[0][0], found[-1][1]) if found else None

    def since(self, holds: Callable[[Facts], bool]) -> Release:
        return next((release for release, facts in self.versions.items() if holds(facts)), NEVER)

    def _milestone(self, name: str) -> Release:
        reached = self.since(_REACHED[name])
        if name == "cache_position" and reached == NEVER:  # it took any keyword by then, or it came too late
            reached = self.since(_REACHED["takes_cache"])
        return min(reached, getattr(self._model.milestones, name)) if self._model and reached == self.first else reached


@cache
def past_of(family: str) -> Past | None:
    return Past(family) if family in sections() else None


# The families that are not in the table, such as encoder-decoders.
_RETURNS_CACHE = {
    (4, 54): ("git longt5 mt5 pix2struct pop2piano switch_transformers t5 udop umt5 whisper"),
    (4, 56): (
        "autoformer bark bart bert bert_generation big_bird bigbird_pegasus blenderbot blenderbot_small bridgetower "
        "camembert cpmant ctrl electra ernie fsmt informer led m2m_100 marian mbart megatron_bert musicgen mvp "
        "nllb_moe pegasus pegasus_x plbart rembert roberta roberta_prelayernorm roc_bert roformer seamless_m4t "
        "seamless_m4t_v2 speech_to_text speecht5 time_series_transformer xlm_roberta xlm_roberta_xl xmod"
    ),
}
_RUNS_SDPA = {"bart": (4, 36), "whisper": (4, 36), "bert": (4, 41)}


@cache
def first_returning_cache(family: str) -> Release:
    """The first release in which a model returns a Cache when it was given none. `OLDEST` if it never did otherwise."""
    listed = next((first for first, names in _RETURNS_CACHE.items() if family in names.split()), None)
    return listed or _changed_in(family, "returns_cache")


def first_running_sdpa(family: str) -> Release:
    """The first release in which the default backend is not eager. `OLDEST` if the change is not known."""
    first = _RUNS_SDPA.get(family) or _changed_in(family, "sdpa")
    return OLDEST if first == NEVER else first


def _changed_in(family: str, flag: str) -> Release:
    past = past_of(family)
    first = past.since(lambda facts: flag in facts) if past else OLDEST
    return first if past and first > past.first else OLDEST

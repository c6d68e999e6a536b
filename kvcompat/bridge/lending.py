"""The caller's cache, for old code that updates a Cache in place."""

from typing import Any

from kvcompat import history
from kvcompat.bridge import state
from kvcompat.bridge.call import Call
from kvcompat.bridge.families.base import Family
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.ownership import Loan, meaning_for
from kvcompat.bridge.survey import Survey
from kvcompat.caches.pairs import Meaning, PairCache
from kvcompat.host.cache import DynamicCache, acts_as_cache, is_plain, is_sliding, plain_layer, read_pairs
from kvcompat.legacy.cache import lists
from kvcompat.release import OLDEST


def meaning_of(family: Family, decoder: Any, found: Survey) -> Meaning | None:
    """What the model's old code says about the caches that it returns."""
    change = family.milestones.returns_cache
    if found.release is None or state.written_for(decoder):
        return meaning_for(family, decoder, found.is_legacy)
    return Meaning.VALUE if found.release < change else Meaning.IN_PLACE if found.earliest >= change else None


def _slides(cache: Any) -> bool:
    layers = getattr(cache, "layers", None)
    return isinstance(layers, list) and any(map(is_sliding, layers))


def _keep_all_tokens(cache: Any) -> None:
    """Code from before sliding layers reads whole ones, and leaves the window to the mask."""
    lists.check_whole(cache)
    pairs = zip(cache.layers, read_pairs(cache), strict=True)
    cache.layers[:] = [plain_layer(*(pair or ())) if is_sliding(layer) else layer for layer, pair in pairs]


class Lending:
    def __init__(self, call: Call, found: Survey, given: Any) -> None:
        meaning = meaning_of(call.family, call.decoder, found)
        knows_sliding = (found.release or OLDEST) >= history.PREFILLED_LAYERS and meaning is not Meaning.VALUE
        if given is None and knows_sliding and call.use_cache:
            made = DynamicCache(config=call.decoder.config)
            given = made if _slides(made) else None
        self.given = given
        #: None for a cache of another class, or with sliding layers, which is simply handed over.
        self.loan: Loan | None = None
        self.seen = 0
        self._fork: PairCache | None = None
        is_foreign = acts_as_cache(given) and not isinstance(given, PairCache)
        if is_foreign and _slides(given) and not knows_sliding:
            _keep_all_tokens(given)
        if not is_foreign or (is_plain(given) and not _slides(given)):
            self.loan = Loan(given, meaning, call.family, call.fits)
            self.seen = self.loan.start.seen
            check_depth(len(self.loan.start), len(found.attentions))

    def working(self) -> Any:
        """The object for old code to update: the caller's own, unless that has to stay as it is."""
        loan, given = self.loan, self.given
        if loan is None or (loan.meaning is Meaning.IN_PLACE and (loan.start is given or is_plain(given))):
            return given
        self._fork = loan.start.fork()
        return self._fork

    def settle(self, result: PairCache | None) -> Any:
        if self.loan is None or result is None:
            return self.given
        if self._fork is not None:
            self._fork.take_over(result)
        return self.loan.settle(result if self._fork is None else self._fork)

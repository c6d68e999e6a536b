"""The caller's cache, for old code that updates a Cache in place."""

from typing import Any

from kvcompat import history
from kvcompat.bridge.call import Call
from kvcompat.bridge.layout import check_depth
from kvcompat.bridge.ownership import Loan, meaning_of
from kvcompat.bridge.survey import Survey
from kvcompat.caches.forms import is_object
from kvcompat.caches.pairs import Meaning, PairCache
from kvcompat.dating.dates import CURRENT
from kvcompat.history.releases import OLDEST
from kvcompat.host.cache import (
    DynamicCache,
    check_whole,
    is_plain,
    slides,
    stop_sliding,
)


class Lending:
    def __init__(self, call: Call, found: Survey, given: Any) -> None:
        meaning = meaning_of(call.family, found)
        knows_sliding = (found.release or OLDEST) >= history.PREFILLED_LAYERS and meaning is not Meaning.VALUE
        if given is None and knows_sliding and call.use_cache:
            made = DynamicCache(config=call.decoder.config)
            given = made if slides(made) else None
        self.given = given
        #: None for a cache of another class, or with sliding layers, which is simply handed over.
        self.loan: Loan | None = None
        self.seen = 0
        self._fork: PairCache | None = None
        is_foreign = is_object(given)
        if is_foreign and slides(given) and not knows_sliding:
            check_whole(given)  # code from before sliding layers reads whole ones
            stop_sliding(given)
        if not is_foreign or (is_plain(given) and not slides(given)):
            self.loan = Loan(given, meaning, call.family.milestones.returns_cache, call.fits, found.caller is CURRENT)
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

"""What a model is made of right now. Code may be attached at any time, so every call looks again."""

from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from torch import nn

from kvcompat.bridge import state
from kvcompat.bridge.calls import signatures
from kvcompat.bridge.detect import parts, ranges
from kvcompat.bridge.detect.convention import OLD_KINDS, STOCK, Dialect, Kind, dialect_of, kind_in
from kvcompat.bridge.detect.ranges import Level
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import UNDATED, Date
from kvcompat.dating.origin import users_function, users_method, users_methods
from kvcompat.dating.register import date_of_function
from kvcompat.errors import CompatError
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host.modules import backend_of
from kvcompat.host.version import RELEASE, VERSION
from kvcompat.legacy import backends

_NO_ATTENTION = nn.Identity()


@dataclass(frozen=True)
class Survey:
    attentions: list[Any]
    dialects: list[Dialect]
    #: The date of the code that calls the model.
    caller: Date
    #: Whether the model speaks the tuple dialect. Then its stock layers do too, as they did on the old release.
    is_legacy: bool = False
    #: The release whose calls the model's old code gets. None if it has none.
    release: Release | None = None
    #: The first release that this code can have been written for.
    earliest: Release = OLDEST
    #: The layers that are called as that release called them, for their own forward or for their hooks.
    layers: dict[Any, Dialect] = field(default_factory=dict)
    #: The user's forward on the stack of layers.
    decoder: Dialect | None = None

    @property
    def is_stock(self) -> bool:
        return _are_stock(self.dialects)

    @property
    def is_translated(self) -> bool:
        return self.release is not None

    def as_of(self, release: Release) -> "Survey":
        """The same model, with its stock attention switched to that release's forward."""
        stock = STOCK._replace(release=release)
        dialects = [
            stock if it is STOCK else it._replace(release=release) if it.kind is Kind.STOCK else it
            for it in self.dialects
        ]
        return replace(self, dialects=dialects, release=release)


def _are_stock(dialects: list[Dialect]) -> bool:
    return dialects.count(STOCK) == len(dialects) or all(dialect.kind is Kind.STOCK for dialect in dialects)


def survey(
    family: Family, decoder: Any, caller: Date, patched: Release | None = None, is_requested: bool = False
) -> Survey:
    """Raises CompatError for a model that would run without some of the user's code.

    The last two arguments ask what `patch` would find.
    """
    patched, is_bridged = patched or state.written_for(decoder), is_requested or state.is_bridged(decoder, caller)
    layers = family.layers(decoder)
    name = family.attention_attribute
    attentions = [layer._modules.get(name) or attention_of(family, layer) for layer in layers]  # the first is quicker

    put_back: Date | None = None

    def read(module: Any, forward: FunctionType, level: Level) -> Dialect:
        return dialect_of(family, module, forward, put_back or date_of_function(forward, patched), is_bridged, level)

    own = read(decoder, forward, Level.DECODER) if (forward := users_function(decoder.forward)) else None
    if own and own.kind is Kind.TUPLE and own.reads_pair and not own.delegates:
        # Some projects put the tuple era's model back on a later release. What it calls then gets tuples too.
        put_back = Date(own.release, own.release, own.release < RELEASE)
    forwards = users_forwards(family, attentions, decoder.config)
    dialects = [
        read(it, forward, Level.ATTENTION) if forward else STOCK
        for it, forward in zip(attentions, forwards, strict=True)
    ]
    pairs = zip(layers, users_methods(layers, "forward"), strict=True)
    outer = {layer: read(layer, forward, Level.LAYER) for layer, forward in pairs if forward}

    # The innermost old code has the most to say about its release.
    spoken = (*dialects, *([own] if own and not own.delegates else []), *outer.values())
    old = next((found for found in spoken if found is not STOCK and found.kind in OLD_KINDS), None)
    if not any(forwards):
        _refuse_unused_backends(family, attentions, decoder.config, is_bridged)
    old = _with_parts(
        family,
        decoder,
        attentions,
        dialects,
        old,
        put_back or (caller if caller.is_old else UNDATED),
        own is None or own.delegates,
    )
    hooked = {
        module: release
        for modules, level in ((layers, Level.LAYER), (attentions, Level.ATTENTION))
        for module in modules
        if module._forward_hooks or module._forward_pre_hooks
        if (release := ranges.of_hooks(family, module, level, patched, old is not None))
    }
    release = old.release if old else min(hooked.values(), default=RELEASE)
    if (old or is_requested) and getattr(decoder.config, "add_cross_attention", False):
        raise CompatError("A model with add_cross_attention=True cannot be bridged. Run it on its own release.")
    if old is None and (release >= RELEASE or getattr(decoder.config, "add_cross_attention", False)):
        return Survey(attentions, dialects, caller, decoder=own)

    _refuse_mixed_eras(dialects)
    is_legacy = not signatures.takes_cache(family, release)

    def in_era(found: Dialect) -> Dialect:
        keeps_own = found.kind is Kind.CACHE and not is_legacy and found.keyword
        return found if keeps_own else found._replace(release=release)

    called = {layer: in_era(found) for layer, found in outer.items() if found.kind is not Kind.HOST}
    for layer in layers if hooked else ():
        if layer not in outer and (hooked.get(layer, RELEASE) < RELEASE or _sees_keywords(layer)):
            called[layer] = in_era(STOCK)
    own = in_era(own) if own and own.kind in OLD_KINDS and not own.delegates else own
    return Survey(attentions, dialects, caller, is_legacy, release, old.earliest if old else OLDEST, called, own).as_of(
        release
    )


def attention_of(family: Family, layer: Any) -> Any:
    """A layer's attention, also where the layer is a wrapper around the real one."""
    found = (module._modules.get(family.attention_attribute) for module in layer.modules())
    return next(filter(None, found), None) or getattr(layer, family.attention_attribute, None) or _NO_ATTENTION


def _sees_keywords(layer: Any) -> bool:
    return any(users_function(layer._forward_pre_hooks[key]) for key in layer._forward_pre_hooks_with_kwargs)


def _with_parts(
    family: Family,
    decoder: Any,
    attentions: list[Any],
    dialects: list[Dialect],
    old: Dialect | None,
    date: Date,
    is_stock_decoder: bool,
) -> Dialect | None:
    """Marks, in `dialects`, stock attention that has old pieces. Returns `old`, or else the first of these."""
    is_stock = old is None and is_stock_decoder and _are_stock(dialects)
    in_model = parts.in_model(family, decoder, date) if is_stock else None
    stock = Kind.STOCK
    for index, module in enumerate(attentions):
        if dialects[index].kind is stock and (part := parts.in_attention(family, module, date) or in_model):
            release = old.release if old else part.release
            dialects[index] = Dialect(kind_in(family, release), f"stock attention with {part.name}", release)
            old = old or dialects[index]
    return old


def users_forwards(family: Family, attentions: list[Any], config: Any = None) -> list[FunctionType | None]:
    """The user's forward for each attention module, however it is attached."""
    forwards, stock = users_methods(attentions, "forward"), family.attention_class
    active = backends.active_class(family.modeling, family.prefix, config)
    if active and "forward" in vars(active) and (patched := users_method(active, "forward")):
        pairs = zip(attentions, forwards, strict=True)
        forwards = [patched if type(it) is stock and "forward" not in vars(it) else own for it, own in pairs]
    if inherited := users_method(stock, "forward"):  # which a backend's subclass would hide
        pairs = zip(attentions, forwards, strict=True)
        return [own or (inherited if isinstance(module, stock) else None) for module, own in pairs]
    return forwards


def _refuse_mixed_eras(dialects: list[Dialect]) -> None:
    old = next((found for found in dialects if found.kind is Kind.TUPLE), None)
    new = old and next((found for found in dialects if found.kind in (Kind.HOST, Kind.CACHE)), None)
    if old and new:
        raise CompatError(
            f"This model mixes {old.source}, which takes (key, value) tuples, with {new.source}, which takes a Cache. "
            "No release ran both: bring one to the other's convention, for instance with kvcompat-migrate."
        )


def _refuse_unused_backends(family: Family, attentions: list[Any], config: Any, is_bridged: bool) -> None:
    """Code that patched only a class which this model is not made of would be skipped without a sign."""
    registry = getattr(family.modeling, backends.registry_name(family.prefix), {})
    subclasses = backends.subclasses(family.modeling, family.prefix)
    if not (is_bridged or any(backends.RESTORED in vars(cls) for cls in subclasses.values())):
        return
    for cls in {*subclasses.values(), *registry.values()}:
        if users_method(cls, "forward") and not any(cls in type(module).__mro__ for module in attentions):
            raise CompatError(
                f"Only {cls.__name__} was patched, and this model uses the {backend_of(config)} backend on "
                f"transformers {VERSION}, so the patch would not run. Load the model after patching, with the "
                "attn_implementation that the patch is for."
            )

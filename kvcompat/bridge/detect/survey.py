"""What a model is made of right now. Code may be attached at any time, so every call looks again."""

from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from torch import nn

from kvcompat.bridge import state
from kvcompat.bridge.calls import signatures
from kvcompat.bridge.detect import parts, patches, ranges, stack
from kvcompat.bridge.detect.convention import OLD_CATEGORIES, STOCK, Category, Convention, category_in, convention_of
from kvcompat.bridge.detect.parts import Part
from kvcompat.bridge.detect.patches import Patch
from kvcompat.bridge.detect.ranges import Level
from kvcompat.bridge.families import Family
from kvcompat.dating.dates import UNDATED, Date
from kvcompat.dating.origin import is_users_class, users_function, users_method, users_methods
from kvcompat.dating.register import date_of_function
from kvcompat.errors import CompatError
from kvcompat.history.releases import OLDEST, Release
from kvcompat.host.modules import backend_of, twin
from kvcompat.host.version import RELEASE
from kvcompat.legacy import backends

#: Stands for the attention of a layer that has none.
NO_ATTENTION = nn.Identity()


@dataclass(frozen=True)
class Survey:
    attentions: list[Any]
    conventions: list[Convention]
    #: The date of the code that calls the model.
    caller: Date
    #: Whether the model has the tuple convention. Then its stock layers do too, as they did on the old release.
    is_legacy: bool = False
    #: The release whose calls the model's old code gets. None if it has none.
    release: Release | None = None
    #: The first release that this code can have been written for.
    earliest: Release = OLDEST
    #: The layers that are called as that release called them, for their own forward or for their hooks.
    layers: dict[Any, Convention] = field(default_factory=dict)
    #: The user's forward on the decoder.
    decoder: Convention | None = None
    #: The layers that run, and the window of each.
    stack: list[Any] = field(default_factory=list)
    windows: list[int | None] = field(default_factory=list)
    #: The settings under which the host runs just those, if its config says otherwise.
    stack_settings: dict[str, Any] = field(default_factory=dict)
    #: Those that must be seen to take effect.
    patches: list[Patch] = field(default_factory=list)

    @property
    def is_stock(self) -> bool:
        return _are_stock(self.conventions)

    @property
    def is_translated(self) -> bool:
        return self.release is not None

    def as_of(self, release: Release) -> "Survey":
        """The same model, with its stock attention switched to that release's forward."""
        stock = STOCK._replace(release=release)
        conventions = [
            stock if it is STOCK else it._replace(release=release) if it.category is Category.STOCK else it
            for it in self.conventions
        ]
        return replace(self, conventions=conventions, release=release)


def _are_stock(conventions: list[Convention]) -> bool:
    return conventions.count(STOCK) == len(conventions) or all(
        convention.category is Category.STOCK for convention in conventions
    )


def survey(
    family: Family, decoder: Any, caller: Date, patched: Release | None = None, is_requested: bool = False
) -> Survey:
    """Raises CompatError for a model that would run without some of the user's code.

    The last two arguments ask what `patch` would find.
    """
    patched, is_bridged = patched or state.written_for(decoder), is_requested or state.is_bridged(decoder, caller)
    layers = family.layers(decoder)
    attentions = [attention_of(family, layer) for layer in layers]

    put_back: Date | None = None

    def read(module: Any, forward: FunctionType, level: Level) -> Convention:
        return convention_of(family, module, forward, put_back or date_of_function(forward, patched), is_bridged, level)

    own = read(decoder, forward, Level.DECODER) if (forward := users_function(decoder.forward)) else None
    if own and own.category is Category.TUPLE and own.reads_pair and not own.delegates:
        # Some projects put the tuple convention's model back on a later release. What it calls then gets tuples too.
        put_back = Date(own.release, own.release, own.release < RELEASE)
    forwards = users_forwards(family, attentions, decoder.config)
    conventions = [
        read(it, forward, Level.ATTENTION) if forward else STOCK
        for it, forward in zip(attentions, forwards, strict=True)
    ]
    pairs = zip(layers, users_methods(layers, "forward"), strict=True)
    outer = {layer: read(layer, forward, Level.LAYER) for layer, forward in pairs if forward}

    # The innermost old code has the most to say about its release.
    all_found = (*conventions, *([own] if own and not own.delegates else []), *outer.values())
    old = next((found for found in all_found if found is not STOCK and found.category in OLD_CATEGORIES), None)
    date, is_stock_decoder = put_back or (caller if caller.is_old else UNDATED), own is None or own.delegates
    stock = [
        it for it, convention in zip(attentions, conventions, strict=True) if convention.category is Category.STOCK
    ]
    old = _with_parts(family, attentions, conventions, old, date, is_stock_decoder)
    rotaries = [it._modules["rotary_emb"] for it in (decoder, *stock) if it._modules.get("rotary_emb")]
    owners = {
        "decoder": [decoder] * is_stock_decoder,
        "layer": [it for it in layers if it not in outer] * is_stock_decoder,
        "attention": [it for it in stock if it is not NO_ATTENTION] * (is_stock_decoder and not outer),
        "rotary": [it for it in rotaries if not users_function(it.forward)] * bool(stock and is_stock_decoder),
    }
    put = patches.find(family, owners, backend_of(decoder.config), date, patched, old and old.release)
    if lost := next((patch for patch in put if patch.is_lost), None):
        old = _marked(family, conventions, old, Part(f"its own {lost.name.lstrip('.')}", lost.release))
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
    count, settings = stack.arranged(family, decoder, attentions, min(release, date.last))
    layers, attentions, conventions = layers[:count], attentions[:count], conventions[:count]
    config = twin(decoder.config, **settings) if settings else decoder.config
    windows = [family.window(config, index) for index in range(count)]
    found = Survey(
        attentions,
        conventions,
        caller,
        decoder=own,
        stack=layers,
        windows=windows,
        stack_settings=settings,
        patches=put,
    )
    if old is None and (release >= RELEASE or getattr(decoder.config, "add_cross_attention", False)):
        return found

    _refuse_mixed_conventions(conventions)
    is_legacy = not signatures.takes_cache(family, release)

    def as_of_release(found: Convention) -> Convention:
        keeps_own = found.category is Category.CACHE and not is_legacy and found.keyword
        return found if keeps_own else found._replace(release=release)

    called = {layer: as_of_release(found) for layer, found in outer.items() if found.category is not Category.HOST}
    for layer in layers if hooked else ():
        if layer not in outer and (hooked.get(layer, RELEASE) < RELEASE or _sees_keywords(layer)):
            called[layer] = as_of_release(STOCK)
    own = as_of_release(own) if own and own.category in OLD_CATEGORIES and not own.delegates else own
    return replace(
        found,
        is_legacy=is_legacy,
        earliest=old.earliest if old else OLDEST,
        layers=called,
        decoder=own,
    ).as_of(release)


def attention_of(family: Family, layer: Any) -> Any:
    """A layer's attention, also where the layer is a wrapper around the real one."""
    found = family.held_attention(layer) or next(filter(None, map(family.held_attention, layer.modules())), None)
    found = found or getattr(layer, family.attention_path[0], None)
    is_other_mixer = not (isinstance(found, family.attention_class) or is_users_class(type(found)))
    return NO_ATTENTION if found is None or (is_other_mixer and family.shares_cache) else found


def _sees_keywords(layer: Any) -> bool:
    return any(users_function(layer._forward_pre_hooks[key]) for key in layer._forward_pre_hooks_with_kwargs)


def _with_parts(
    family: Family,
    attentions: list[Any],
    conventions: list[Convention],
    old: Convention | None,
    date: Date,
    is_stock_decoder: bool,
) -> Convention | None:
    """Marks, in `conventions`, stock attention that has old pieces. Returns `old`, or else the first of these."""
    is_stock = old is None and is_stock_decoder and _are_stock(conventions)
    in_model = parts.in_model(family, date) if is_stock else None
    for index, module in enumerate(attentions):
        is_plain = conventions[index].category is Category.STOCK and module is not NO_ATTENTION
        if is_plain and (part := parts.in_attention(family, module, date, index) or in_model):
            old = _marked(family, conventions, old, part, index)
    return old


def _marked(
    family: Family, conventions: list[Convention], old: Convention | None, part: Part, only: int | None = None
) -> Convention:
    release = old.release if old else part.release
    marked = Convention(category_in(family, release), f"stock attention with {part.name}", release)
    for index in range(len(conventions)) if only is None else [only]:
        if conventions[index] is STOCK or only is not None:
            conventions[index] = marked
    return old or marked


def users_forwards(family: Family, attentions: list[Any], config: Any = None) -> list[FunctionType | None]:
    """The user's forward for each attention module, however it is attached."""
    forwards, stock = users_methods(attentions, "forward"), family.attention_class
    active = backends.active_class(family, config)
    if active and "forward" in vars(active) and (patched := users_method(active, "forward")):
        pairs = zip(attentions, forwards, strict=True)
        forwards = [patched if type(it) is stock and "forward" not in vars(it) else own for it, own in pairs]
    if inherited := users_method(stock, "forward"):  # which a backend's subclass would hide
        pairs = zip(attentions, forwards, strict=True)
        return [own or (inherited if isinstance(module, stock) else None) for module, own in pairs]
    return forwards


def _refuse_mixed_conventions(conventions: list[Convention]) -> None:
    old = next((found for found in conventions if found.category is Category.TUPLE), None)
    new = old and next((found for found in conventions if found.category in (Category.HOST, Category.CACHE)), None)
    if old and new:
        raise CompatError(
            f"This model mixes {old.source}, which takes (key, value) tuples, with {new.source}, which takes a Cache. "
            "No release ran both: bring one to the other's convention, for instance with kvcompat-migrate."
        )

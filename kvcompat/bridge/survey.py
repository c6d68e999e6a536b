"""What a model is made of right now. Code may be attached at any time, so every call looks again."""

from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

from kvcompat.bridge import parts, state
from kvcompat.bridge.dialect import STOCK, Dialect, Kind, dialect_of, stock_release
from kvcompat.bridge.families import Family
from kvcompat.bridge.usage import Usage, parameters_of
from kvcompat.errors import CompatError
from kvcompat.host.cache import find_keyword
from kvcompat.host.version import VERSION
from kvcompat.legacy import backends
from kvcompat.legacy.origin import users_function, users_method, users_methods
from kvcompat.release import Release


@dataclass(frozen=True)
class Survey:
    attentions: list[Any]
    dialects: list[Dialect]
    #: Whether any attention speaks the tuple dialect. Then the stock layers do too, as they did on the old release.
    is_legacy: bool
    #: Whether the code around the attention is the user's too, and the installed release can still run it.
    runs_natively: bool = False

    @property
    def is_stock(self) -> bool:
        return all(dialect.kind is Kind.STOCK for dialect in self.dialects)

    def as_tuples(self, release: Release) -> "Survey":
        """The same model, with its stock layers switched to that release's forward."""
        return replace(
            self, dialects=[d if d.kind is Kind.TUPLE else d._replace(release=release) for d in self.dialects]
        )


def survey(family: Family, decoder: Any, written_for: Release | None = None, is_requested: bool = False) -> Survey:
    """Raises CompatError for a model that would run without some of the user's code.

    The last two arguments ask what `patch` would find.
    """
    written_for, is_bridged = written_for or state.written_for(decoder), is_requested or state.is_bridged(decoder)
    layers, name = family.layers(decoder), family.attention_attribute
    attentions = [layer._modules.get(name) or getattr(layer, name, None) for layer in layers]  # getattr is the slow way
    if any(module is None for module in attentions):
        if not is_bridged:
            return Survey([], [], is_legacy=False)
        raise CompatError(f"A layer of this model has no `{family.attention_attribute}`, so it cannot be bridged.")

    def stock_with(part: str) -> Dialect:
        return Dialect(Kind.TUPLE, f"stock attention with {part}", stock_release(family, written_for))

    def dialect(module: Any, forward: FunctionType | None) -> Dialect:
        found = dialect_of(family, module, forward, written_for, is_bridged) if forward else STOCK
        return stock_with(part) if found.kind is Kind.STOCK and (part := parts.in_attention(family, module)) else found

    dialects = list(map(dialect, attentions, users_forwards(family, attentions)))
    if all(found.kind is Kind.STOCK for found in dialects):
        _refuse_unused_backends(family, attentions, is_bridged)
        if part := parts.in_model(family, decoder):
            dialects = [stock_with(part)] * len(dialects)
    old, new = (next((found for found in dialects if found.kind is kind), None) for kind in (Kind.TUPLE, Kind.HOST))
    if old is None and not is_requested:
        return Survey(attentions, dialects, is_legacy=False)

    outer = _own_outer_forward(family, decoder, layers, old is not None)
    if outer and not family.host_speaks_tuples:
        raise CompatError(
            f"{outer.__qualname__} replaces the code around the attention. On transformers {VERSION} kvcompat "
            "translates the attention alone: keep the stock layer and model forward, or run this on its own release."
        )
    if getattr(decoder.config, "add_cross_attention", False):
        raise CompatError("A model with add_cross_attention=True cannot be bridged. Run it on its own release.")
    if old is None:
        return Survey(attentions, dialects, is_legacy=False)
    if new:
        raise CompatError(
            f"This model mixes {old.source}, which takes (key, value) tuples, with {new.source}, which takes a Cache. "
            "No release ran both: bring one to the other's convention, for instance with kvcompat-migrate."
        )
    return Survey(attentions, dialects, is_legacy=True, runs_natively=bool(outer)).as_tuples(old.release)


def users_forwards(family: Family, attentions: list[Any]) -> list[FunctionType | None]:
    """The user's forward for each attention module, however it is attached."""
    forwards = users_methods(attentions, "forward")
    if inherited := users_method(family.attention_class, "forward"):  # which a backend's subclass would hide
        pairs = zip(attentions, forwards, strict=True)
        return [own or (inherited if isinstance(module, family.attention_class) else None) for module, own in pairs]
    return forwards


def _own_outer_forward(family: Family, decoder: Any, layers: list[Any], is_legacy: bool) -> FunctionType | None:
    """A forward of the user's, on the decoder or on a layer, that handles the cache without the stock one."""
    forward = users_function(decoder.forward)
    if forward and not Usage(forward, decoder).delegates_to(family.decoder_class):
        return forward
    for forward in users_methods(layers, "forward"):
        keyword = forward and find_keyword(parameters_of(forward))
        if keyword and (is_legacy or keyword not in family.layer_keywords):
            return forward
    return None


def _refuse_unused_backends(family: Family, attentions: list[Any], is_bridged: bool) -> None:
    """Code that patched only a class which this model is not made of would be skipped without a sign."""
    registry = getattr(family.modeling, backends.registry_name(family.prefix), {})
    subclasses = backends.subclasses(family.modeling, family.prefix)
    is_restored = any(backends.RESTORED in vars(cls) for cls in subclasses.values())
    if not (is_restored or is_bridged):
        return
    for cls in {*subclasses.values(), *registry.values()}:
        if users_method(cls, "forward") and not any(isinstance(module, cls) for module in attentions):
            raise CompatError(
                f"Only {cls.__name__} was patched, and this model's layers are {type(attentions[0]).__name__} on "
                f"transformers {VERSION}, so the patch would not run. Patch the class that the model uses."
            )

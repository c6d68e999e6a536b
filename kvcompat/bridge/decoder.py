"""Translate one call of a model's stack of layers: its cache, mask, positions and results."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from kvcompat.bridge import links, padding, state
from kvcompat.bridge.attention import AttentionLink
from kvcompat.bridge.dialect import Kind, tuple_release, warn_of_other_base
from kvcompat.bridge.families import Family
from kvcompat.bridge.layout import Layout, check_depth
from kvcompat.bridge.ownership import Loan, is_pairs, meaning_for
from kvcompat.bridge.step import LayerCall, Step
from kvcompat.bridge.survey import Survey, survey
from kvcompat.caches.pairs import PairCache, Slot, length_of
from kvcompat.errors import CompatError
from kvcompat.host.cache import CACHE_KEYWORDS, Cache, cache_keyword, find_keyword, is_plain
from kvcompat.host.compiler import constant_when_compiled, is_compiling
from kvcompat.host.version import HAS_CHECKPOINT_FUNCTION
from kvcompat.process import process


def wrap(family: Family, original: Callable[..., Any]) -> Callable[..., Any]:
    """A forward for the family's decoder class, which leaves alone every call that needs no translation."""
    parameters, keyword = tuple(inspect.signature(original).parameters)[1:], cache_keyword(original)

    def translate(decoder: Any, arguments: dict[str, Any], found: Survey | None) -> Any:
        return _Call(family, decoder, original, parameters, keyword, arguments).run(found or survey(family, decoder))

    @constant_when_compiled
    def is_legacy(decoder: Any) -> bool:
        return survey(family, decoder).is_legacy

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not process.is_installed:
            return original(self, *args, **kwargs)
        arguments = {**dict(zip(parameters, args, strict=False)), **kwargs}
        if is_compiling():
            if is_legacy(self) or _wants_pairs(family, self, arguments):
                return torch.compiler.disable(translate)(self, arguments, None)
        elif (found := survey(family, self)).is_legacy or _wants_pairs(family, self, arguments):
            return translate(self, arguments, found)
        return original(self, *args, **kwargs)

    return forward


def _given_cache(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_KEYWORDS if arguments.get(name) is not None), None)


def _wants_pairs(family: Family, decoder: Any, arguments: dict[str, Any]) -> bool:
    """Whether a model with no old attention still has a call to translate."""
    cache = _given_cache(arguments)
    if getattr(decoder.config, "add_cross_attention", False):
        return False
    if is_pairs(cache) and (isinstance(cache, PairCache) or not family.host_returns_tuples):
        return True
    if not state.is_bridged(decoder):
        return False
    if not isinstance(cache, Cache) or family.host_speaks_tuples:
        return True
    return _needs_old_attention(decoder, arguments) and is_plain(cache)


def _option(decoder: Any, arguments: dict[str, Any], name: str, default: bool) -> bool:
    given = arguments.get(name)
    return bool(getattr(decoder.config, name, default) if given is None else given)


def _needs_old_attention(decoder: Any, arguments: dict[str, Any]) -> bool:
    """Old code masks heads, and reads attention weights without asking for a backend that can give them."""
    if arguments.get("head_mask") is not None:
        return True
    backend = getattr(decoder.config, "_attn_implementation", None) or "eager"
    return backend != "eager" and _option(decoder, arguments, "output_attentions", False)


def link(family: Family, decoder: Any, found: Survey) -> None:
    record = state.bridge(decoder)
    record.is_legacy = found.is_legacy
    for module, dialect in zip(found.attentions, found.dialects, strict=True):
        links.refresh(module)
        AttentionLink.attach(module).outside = (family, dialect) if found.is_legacy else None
        if not record.has_warned and dialect.kind is Kind.TUPLE:
            record.has_warned = warn_of_other_base(module, decoder.config)


class _Call:
    def __init__(
        self,
        family: Family,
        decoder: Any,
        original: Callable[..., Any],
        parameters: tuple[str, ...],
        keyword: str,
        arguments: dict[str, Any],
    ) -> None:
        self.family, self.decoder, self.original = family, decoder, original
        self.parameters, self.keyword, self.arguments = parameters, keyword, arguments
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        if (ids is None) == (embeddings is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        self.tokens = embeddings[..., 0] if ids is None else ids.reshape(-1, ids.shape[-1])
        self.batch, self.queries = self.tokens.shape
        self.layout = Layout(family, decoder.config, self.batch)
        self.mask = arguments.get("attention_mask")
        self.positions = arguments.get("position_ids")
        # It counts tokens seen, but the host would size masks by it. As positions it still holds.
        cache_position = arguments.pop("cache_position", None)
        if self.positions is None and cache_position is not None and not family.positions_follow_mask:
            self.positions = cache_position[None]
        self.checkpoints = decoder.training and getattr(decoder, "gradient_checkpointing", False)
        self.use_cache = _option(decoder, arguments, "use_cache", True) and not self.checkpoints
        self.output_attentions = _option(decoder, arguments, "output_attentions", False)

    def run(self, found: Survey) -> Any:
        family, decoder = self.family, self.decoder
        meaning = meaning_for(family, decoder, found.is_legacy)
        loan = Loan(_given_cache(self.arguments), meaning, family, self._fits)
        check_depth(loan.working.slots, len(found.attentions))
        is_stock = all(dialect.kind is Kind.STOCK for dialect in found.dialects)
        # Up to 4.34, nothing can be put between the model and torch's checkpointing.
        is_reachable = not self.checkpoints or HAS_CHECKPOINT_FUNCTION
        if found.is_legacy and (found.runs_natively or not is_reachable):
            link(family, decoder, found)
            outputs, fields = self._run_host(loan.working)
        elif found.is_legacy or (is_stock and _needs_old_attention(decoder, self.arguments)):
            outputs, fields = self._run_step(found, loan.working)
        else:
            outputs, fields = self._run_stock(loan.working, len(found.attentions), is_stock)

        fields = {**outputs, **fields}
        fields.pop(find_keyword(outputs) or "", None)
        cache = fields.pop("pairs")
        if self.use_cache and state.drafting.get() and not cache.is_whole:
            raise CompatError(
                "Drafted tokens cannot be taken back from attention that evicts. Generate without drafts."
            )
        fields[self.keyword] = loan.settle(cache) if self.use_cache else None
        state.bridge(decoder)
        outputs = type(outputs)(**fields)
        return outputs if _option(decoder, self.arguments, "return_dict", True) else outputs.to_tuple()

    def _fits(self, cache: PairCache) -> bool:
        """Whether the mask or the positions say that this is the cache that the caller has in mind."""
        lengths = cache.seen, cache.seen - cache.evicted
        if self.mask is not None and self.mask.shape[-1] > self.queries:
            return self.mask.shape[-1] - self.queries in lengths
        return self.positions is not None and int(self.positions[..., 0].max()) in lengths

    def _call_host(self, cache: Any, **changes: Any) -> Any:
        arguments = {name: value for name, value in self.arguments.items() if name not in CACHE_KEYWORDS}
        arguments |= {"position_ids": self.positions, "return_dict": True, self.keyword: cache, **changes}
        if "position_ids" not in self.parameters:
            del arguments["position_ids"]
        return self.original(self.decoder, **arguments)

    def _fitted_mask(self, stored: int) -> Any:
        if getattr(self.mask, "ndim", None) != 2:
            return self.mask
        fitted = padding.fit(self.mask, stored, self.queries)
        if fitted is None:
            raise padding.misfit(self.mask, stored, self.queries)
        return fitted

    def _run_stock(self, cache: PairCache, depth: int, is_stock: bool) -> tuple[Any, dict[str, Any]]:
        """Attention that is in step with the host keeps its backend; only the cache changes form."""
        slots = cache.slots
        stored = length_of(slots[0]) if slots else 0
        for index, slot in enumerate(slots if is_stock else ()):
            if not self.layout.holds(slot, self.layout.stock_heads):
                raise self.layout.mismatch(slot, index)
            if length_of(slot) != stored:
                raise CompatError(
                    f"Layer {index} of the cache holds {length_of(slot)} tokens, but layer 0 holds {stored}. "
                    "Stock attention has one mask for all layers, so keep as many tokens in each."
                )
        if self.positions is None and self.family.positions_follow_mask and self.mask is not None:
            self.positions = self.family.default_positions(self.mask, stored, self.tokens)
        if self.mask is None and stored and self.queries > 1:  # 4.42's sdpa would align causality to the wrong corner
            self.mask = torch.ones_like(self.tokens, dtype=torch.long)
        self.mask = self._fitted_mask(stored)
        outputs, fields = self._run_host(cache)
        after = fields["pairs"].slots
        if self.use_cache and (len(after) != depth or any(slot is None for slot in after)):
            raise CompatError(
                "A layer's attention did not write to the cache, so later steps would not see these tokens. If it was "
                "written for an earlier transformers, name that release with kvcompat.patch(model, written_for=...)."
            )
        return outputs, fields

    def _run_host(self, cache: PairCache) -> tuple[Any, dict[str, Any]]:
        slots, seen = cache.slots, cache.seen
        needs_cache = self.use_cache or bool(slots)  # some releases ignore a cache unless they are to extend it
        given = (tuple(slots) or None) if self.family.host_speaks_tuples else cache
        outputs = self._call_host(given if needs_cache else None, attention_mask=self.mask, use_cache=needs_cache)
        returned = outputs.get(self.keyword) or ()
        return outputs, {"pairs": self._grown(list(returned), seen)}

    def _grown(self, slots: list[Slot], seen: int) -> PairCache:
        """The cache after this call. A mask that is longer than expected knows of tokens that the caller dropped."""
        mask = self.arguments.get("attention_mask")
        seen = max(seen + self.queries, mask.shape[1] if getattr(mask, "ndim", None) == 2 else 0)
        return PairCache(slots, seen - length_of(slots[0])) if slots else PairCache()

    def _run_step(self, found: Survey, cache: PairCache) -> tuple[Any, dict[str, Any]]:
        """The host runs the layers with no cache. Each attention gets its slot, mask and positions from the step."""
        family, decoder = self.family, self.decoder
        if not found.is_legacy:
            found = found.as_tuples(tuple_release(family, state.written_for(decoder)) or family.plain_release)
        link(family, decoder, found)
        slots = cache.slots or [None] * len(found.attentions)
        calls = self._layer_calls(found, slots, cache.seen)
        if self.positions is None:
            self.positions = family.default_positions(self.mask, length_of(slots[0]), self.tokens)
        self.positions = self.positions.reshape(-1, self.queries).long()
        by_module = defaultdict(list)
        for module, call in zip(found.attentions, calls, strict=True):
            by_module[module].append(call)
        step = Step(
            family,
            decoder,
            self.layout,
            dict(by_module),
            self.positions.clone(),  # old code writes into it
            self.arguments.pop("head_mask", None),
            self.use_cache,
            self.output_attentions,
        )
        if self.checkpoints:
            for owner in (decoder, *family.layers(decoder)):
                if links.CheckpointLink.attribute in vars(owner):
                    links.CheckpointLink.attach(owner)

        # Someone else's checkpointing replays a layer from the host's own arguments, so they keep the padding.
        is_flat = self.mask is not None and self.mask.dim() == 2
        host_mask = self.mask[:, -self.queries :] if is_flat else torch.ones_like(self.tokens, dtype=torch.long)
        outputs = step.run(self._call_host, None, attention_mask=host_mask, use_cache=False, output_attentions=False)

        fields: dict[str, Any] = {"pairs": None}
        if self.use_cache:
            presents = [call.present for call in calls]
            if any(present is None for present in presents):
                raise CompatError(
                    "A layer did not call its attention, so the cache would have a gap. Pass use_cache=False."
                )
            fields["pairs"] = self._grown(presents, cache.seen)
        if self.output_attentions:
            fields["attentions"] = tuple(call.weights for call in calls)
        return outputs, fields

    def _layer_calls(self, found: Survey, slots: list[Slot], seen: int) -> list[LayerCall]:
        """Everything that can be checked is checked here, before any attention has changed its state."""
        calls, fitted = [], {}
        for index, (module, dialect, slot) in enumerate(zip(found.attentions, found.dialects, slots, strict=True)):
            if slots[0] is not None or slot is not None:
                is_stock = dialect.kind is Kind.STOCK
                is_usual = self.layout.holds(slot, self.layout.stock_heads if is_stock else None)
                if not is_usual and (is_stock or slot is None or AttentionLink.attach(module).keeps_usual_layout):
                    raise self.layout.mismatch(slot, index)
            stored = self.layout.stored(slot)
            if stored not in fitted:
                fitted[stored] = self._layer_mask(stored, seen)
            calls.append(LayerCall(index, dialect, slot, stored, fitted[stored]))
        return calls

    def _layer_mask(self, stored: int, seen: int) -> torch.Tensor | None:
        mask = self.mask
        if mask is None:
            return None
        if not isinstance(mask, torch.Tensor) or mask.dim() not in (2, 4) or len(mask) not in (1, self.batch):
            raise CompatError(
                f"Tuple-era attention needs an attention_mask of shape [{self.batch}, tokens], or a 4-D one."
            )
        if mask.dim() == 4 and mask.shape[-1] != stored + self.queries:
            raise padding.misfit(mask, stored, self.queries)
        if mask.dim() == 2 and self.queries == 1 and mask.shape[1] == seen + 1:
            # Attention that evicted from a padded batch got the whole mask, and may know which columns it kept.
            fitted = padding.fit(mask, stored, 1)
            return mask if fitted is None else fitted
        return self._fitted_mask(stored)

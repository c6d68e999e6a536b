"""A decoder's architecture, from five trial runs. A decoder that a bounded cache would get wrong is refused."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import fields
from itertools import chain
from typing import Any, NamedTuple

import torch

from kvcompat.errors import CompatError
from kvcompat.eviction.architecture import NOT_ROTARY, Alibi, Architecture, Layer, placed, scaling_obstacle
from kvcompat.eviction.probe import rotations
from kvcompat.eviction.probe.watcher import OTHER_MASK, Examiner, MisfitError, Sight, Watcher, quiet_twin
from kvcompat.eviction.rotation import Rotation
from kvcompat.host.cache import DynamicCache, find_keyword
from kvcompat.host.modules import index_of
from kvcompat.ops.masks import future

_LENGTH = 6
_DISTANCES = 1, 3, 9, 27, 81, 194


class Hints(NamedTuple):
    """What is known of a decoder, for what its attention function is not told."""

    #: Of a module, its place and its head size.
    scale: Callable[[Any, int, int], float]
    #: Of a layer's place. It is not asked if the decoder's masks are the host's.
    window: Callable[[int], int | None]
    alibi: Alibi | None = None
    #: The modules that attend as the stock class does, whatever wraps them.
    stock: Container[Any] = ()
    #: Whether it is a stock decoder that takes no Cache yet.
    takes_tuples: bool = False


class _FarCache(DynamicCache):
    """It claims to hold many tokens, and attention gets none of them."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = max(length, 0)

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self.length


class _Trials:
    """Runs of one shape, so that what should be the same in two of them is rounded alike."""

    def __init__(
        self, decoder: Any, forward: Callable[..., Any], parameters: Sequence[str], given: dict[str, Any]
    ) -> None:
        self.decoder, self.forward, self.parameters = decoder, forward, parameters
        self.limit = getattr(decoder.config, "max_position_embeddings", None) or 4 * _LENGTH
        if (like := given.get("inputs_embeds")) is None:
            ids = torch.arange(2 * _LENGTH, device=given["input_ids"].device).view(2, -1)
            self.name, self.inputs = "input_ids", (ids + 5) % decoder.config.vocab_size
        else:
            drawn = torch.randn(2, _LENGTH, like.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
            self.name, self.inputs = "inputs_embeds", drawn.to(like)
        self.near = torch.arange(_LENGTH, device=self.inputs.device)[None]
        self.far = (self.near + self.near.new_tensor(_DISTANCES)).clamp(max=self.limit - 1)
        self.outputs: Any = None

    def run(self, watcher: Watcher, positions: Any, inputs: Any = None, cache: Any = None) -> list[Any]:
        """The queries, keys and values of each layer, and then the decoder's result as one more layer's."""
        length = _LENGTH + (0 if cache is None else cache.length)
        arguments = {self.name: self.inputs if inputs is None else inputs, "use_cache": cache is not None}
        arguments["attention_mask"] = self.near.new_ones(2, length)
        optional = {"position_ids": positions, find_keyword(self.parameters) or "": cache}
        arguments |= {name: value for name, value in optional.items() if name in self.parameters}
        if not getattr(self.decoder.config, "return_dict", True):
            arguments["return_dict"] = True
        self.outputs = watcher.run(self.forward, self.decoder, **arguments)
        result = self.outputs["last_hidden_state" if "last_hidden_state" in self.outputs else "logits"]
        return [*(sight[1:4] for sight in watcher.sights), (result[:, None],) * 3]


def _slack(dtype: torch.dtype) -> float:
    return max(4 * torch.finfo(dtype).eps, 2e-4)


def _are_alike(one: list[Any], other: list[Any], parts: slice = slice(None), columns: slice = slice(None)) -> bool:
    pairs = (
        pair for ours, theirs in zip(one, other, strict=False) for pair in zip(ours[parts], theirs[parts], strict=True)
    )
    return len(one) == len(other) and all(
        a.shape == b.shape
        and (a.float() - b.float())[:, :, columns].norm() <= _slack(a.dtype) * a[:, :, columns].float().norm()
        for a, b in pairs
    )


def _window(sight: Sight, place: int, examiner: Examiner, hints: Hints) -> int | None:
    if not examiner.windows:
        index = index_of(sight.module)
        return sight.options.get("sliding_window") or hints.window(place if index is None else index)
    if len(examiner.windows) == 1:
        return examiner.windows[0]
    code = float(sight.mask[0, 0, 0, 0]) if sight.mask is not None and sight.mask.is_floating_point() else -1.0
    if code not in range(len(examiner.windows)):
        raise MisfitError(f"changes the mask of {type(sight.module).__name__}")
    return examiner.windows[int(code)]


def _check_mask(sight: Sight, layer: Layer) -> None:
    name = type(sight.module).__name__
    if layer.window == OTHER_MASK:
        raise MisfitError(f"gives {name} a mask that is neither causal nor a sliding window")
    if sight.mask is None:
        if not sight.options.get("is_causal", getattr(sight.module, "is_causal", True)):
            raise MisfitError(f"lets a token see later ones in {name}")
        return
    places, mask = torch.arange(_LENGTH, device="cpu"), sight.mask[..., :_LENGTH].cpu()
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
    wanted = torch.zeros(1, _LENGTH, _LENGTH, device="cpu")
    if layer.alibi is not None:
        wanted = placed(layer, places.device).bias(places[:, None], places.view(1, 1, 1, -1))[0]
    wanted = torch.where(future(_LENGTH, 0, places.device, layer.window or None), -torch.inf, wanted)
    if not (bias.softmax(-1) - wanted.softmax(-1)).abs().max() <= _slack(sight.query.dtype) / 4:
        raise MisfitError(f"gives {name} a mask that says more than order, a sliding window or ALiBi")


def _rotations(trials: _Trials, near: list[Sight], far: list[Any]) -> Iterator[Rotation | None]:
    """It ends early, at a layer that no known rotation explains."""
    rates, distances = rotations.frequencies(trials.decoder), (trials.far - trials.near).cpu()
    found: dict[Rotation, None] = {}
    for sight, (_, key, _) in zip(near, far, strict=False):
        pair, size, slack = (sight.key.cpu().float(), key.cpu().float()), key.shape[3], _slack(key.dtype)
        if rotations.explains(Rotation.of_pairs((), size), *pair, distances, slack):
            yield None
            continue
        known = [it for it in found if len(it.rates) == size and it.gains is None]
        each = chain(known, rotations.candidates(rates, sight.module, size))
        if (rotation := next((it for it in each if rotations.explains(it, *pair, distances, slack)), None)) is None:
            return
        found[rotation] = None
        yield rotation


def _scaling_obstacle(decoder: Any) -> str | None:
    held = (vars(module).get("rope_type") for module in decoder.modules())
    kinds = [kind for it in held if it for kind in (it.values() if isinstance(it, dict) else [it])]
    scaling = getattr(decoder.config, "rope_scaling", None) or {}
    kinds = kinds or [scaling.get("rope_type") or scaling.get("type") or "default"]
    return next(filter(None, map(scaling_obstacle, kinds)), None)


def _examine(trials: _Trials, hints: Hints) -> tuple[Architecture, bool]:
    config, examiner = trials.decoder.config, Examiner(trials.decoder.config, hints.scale)
    near = trials.run(examiner, trials.near)
    sights, keyword = examiner.sights, find_keyword([field.name for field in fields(trials.outputs)])
    if not sights or keyword is None:
        raise MisfitError("does not attend through ALL_ATTENTION_FUNCTIONS" if keyword else "returns no cache")
    windows = [_window(sight, place, examiner, hints) for place, sight in enumerate(sights)]
    for sight, window in zip(sights, windows, strict=True):
        if not hints.takes_tuples:  # GPT-2's attention then hid the future itself
            _check_mask(sight, Layer(window, alibi=hints.alibi))

    def run(*args: Any, **kwargs: Any) -> list[Any]:
        mask = None if hints.alibi is None else sights[0].query.new_zeros(1, 1, 1, 1)
        return trials.run(Watcher(config, mask), *args, **kwargs)

    swapped = torch.cat((trials.inputs[:, :-1].flip(0), trials.inputs[:, -1:]), 1)
    if not _are_alike(near, run(trials.near, swapped), columns=slice(-1, None)):
        raise MisfitError("keeps more of the earlier tokens than their keys and values, as a recurrent layer does")
    if not _are_alike(near, run(None)):
        raise MisfitError("does not count its positions from zero")
    try:
        ignores_cache = hints.takes_tuples or _are_alike(
            near, run(trials.near, cache=_FarCache(trials.limit - _LENGTH))
        )
    except (AttributeError, LookupError):
        ignores_cache = False
    if not ignores_cache:
        raise MisfitError("takes positions or other state from its cache, and not from position_ids alone")

    far = run(trials.far)
    is_learned = not _are_alike(near, far, parts=slice(2, None))
    found = [] if is_learned else list(_rotations(trials, sights, far))
    obstacle = NOT_ROTARY if is_learned or hints.alibi else _scaling_obstacle(trials.decoder)
    if len(found) < len(sights):
        obstacle = obstacle or f"{type(sights[len(found)].module).__name__} rotates its keys in an unknown way"
        found = [None] * len(sights)
    architecture = Architecture(
        tuple(Layer(window, rotation, hints.alibi) for window, rotation in zip(windows, found, strict=True)),
        tuple(sight.query.shape[1] for sight in sights),
        tuple(examiner.scales),
        obstacle,
        getattr(config, "max_position_embeddings", None) if is_learned else rotations.table_length(trials.decoder),
        needs_mask=hints.alibi is not None,
        cache_keyword=keyword,
        is_traceable=True,
    )
    return architecture, all(sight.key.any() for sight in sights)


def examine(
    name: str, decoder: Any, forward: Callable[..., Any], parameters: Sequence[str], given: dict[str, Any], hints: Hints
) -> tuple[Architecture, bool]:
    """For a cache of this name, and a call with these arguments. Also whether it will hold for other weights."""
    try:
        return _examine(_Trials(quiet_twin(decoder, hints.stock), forward, parameters, given), hints)
    except MisfitError as error:
        raise CompatError(f"{name} cannot serve {type(decoder).__name__}, which {error}. Use a stock cache.") from None
    except (AttributeError, AssertionError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CompatError(
            f"{name} cannot serve {type(decoder).__name__}, which failed when its attention was tried on a few tokens "
            f"({type(error).__name__}: {error}). Use a stock cache."
        ) from error

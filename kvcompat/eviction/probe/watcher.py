"""One trial run of a decoder, in which each token attends to itself alone."""

from collections.abc import Callable, Container
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from kvcompat.dating.origin import users_function
from kvcompat.eviction.attention import Scoring, as_columns, as_rows, hide, mix, score, weigh
from kvcompat.eviction.takeover import BACKEND_WITH_MASKS, Takeover
from kvcompat.host.attention import eager_function
from kvcompat.host.modules import twin
from kvcompat.ops.masks import additive, future

#: In place of the window of a mask that is neither causal nor sliding.
OTHER_MASK = -1
_HOOKS = "_forward_hooks", "_forward_pre_hooks"


class MisfitError(Exception):
    """What the decoder does that a bounded cache would not. It completes "This model ..."."""


def quiet_twin(module: nn.Module, wrapped: Container[Any]) -> Any:
    """It shares the weights. The user's hooks do not see what it reads, and its own state stays with it.

    Nor do the user's wrappers on these modules, which only pass calls on.
    """
    members = vars(module)
    made = twin(
        module,
        training=False,
        _buffers=dict(module._buffers),
        _modules={name: None if part is None else quiet_twin(part, wrapped) for name, part in module._modules.items()},
        **{
            name: type(members[name])(it for it in members[name].items() if not users_function(it[1]))
            for name in _HOOKS
        },
    )
    for name in ("_call_impl", "_compiled_call_impl"):  # they lead back to the original
        vars(made).pop(name, None)
    if module in wrapped and isinstance(members.get("forward"), FunctionType | MethodType):
        del made.forward
    return made


class Sight(NamedTuple):
    """What one call of attention was given."""

    module: Any
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Any
    options: dict[str, Any]


class Watcher(Takeover):
    def __init__(self, config: Any, mask: torch.Tensor | None = None) -> None:
        super().__init__(config)
        self.sights, self.mask = list[Sight](), mask

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.sights.append(Sight(module, query, key, value, attention_mask, kwargs))
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous(), None


class Examiner(Watcher):
    """It also reads the masks that the decoder asks for, and tries each layer's eager attention."""

    backend, skips_masks = BACKEND_WITH_MASKS, False

    def __init__(self, config: Any, scale: Callable[[Any, int, int], float]) -> None:
        super().__init__(config)
        self.default_scale, self.scales = scale, list[float]()
        #: Those of the masks. Each mask holds its place in this list, where it would hold zero.
        self.windows: list[int | None] = []

    def build_mask(self, **kwargs: Any) -> torch.Tensor:
        window, length = kwargs.get("local_size"), kwargs["kv_length"]
        device = kwargs["cache_position"].device if "cache_position" in kwargs else kwargs["device"]
        reach = window or 4096
        queries = torch.tensor([2, reach, reach + 1, 2 * reach + 3], device=device)[:, None]
        keys = torch.cat((queries * 0, queries + torch.tensor([-reach, 1 - reach, -1, 0, 1], device=device)), 1).clamp(
            min=0
        )
        zero = queries.new_zeros(())
        if (kwargs["mask_function"](zero, zero, queries, keys) == _hidden_from(queries, keys, window)).any():
            window = OTHER_MASK  # no layer may use it, though the decoder builds it
        if window not in self.windows:
            self.windows.append(window)
        mask = additive(future(length, 0, device, max(window or 0, 0) or None), kwargs["dtype"])
        return (mask + self.windows.index(window)).expand(kwargs["batch_size"], 1, -1, -1)

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        scale = kwargs.get("scaling")
        self.scales.append(self.default_scale(module, len(self.sights), query.shape[3]) if scale is None else scale)
        scoring = Scoring(self.scales[-1], kwargs.get("softcap"), kwargs.get("s_aux"))
        with torch.autocast(query.device.type, enabled=False):
            _compare_with_eager(module, (query, key, value), scoring, args, kwargs)
        return super().attend(module, query, key, value, attention_mask, *args, **kwargs)


def _hidden_from(queries: torch.Tensor, keys: torch.Tensor, window: int | None) -> torch.Tensor:
    return (keys > queries) | (keys <= queries - window) if window else keys > queries


def _compare_with_eager(module: Any, like: Any, scoring: Scoring, args: Any, options: dict[str, Any]) -> None:
    """On large scores, which show a cap. The numbers are short, so that no device rounds them."""
    random, device, new = torch.Generator().manual_seed(0), like[0].device, like[0].shape[2]
    drawn = [torch.randn(x.shape, generator=random, device="cpu", dtype=torch.float32) for x in like]
    drawn[0] *= 8 / (scoring.scale * like[0].shape[3] ** 0.5)
    query, key, value = (x.bfloat16().float().to(device) for x in drawn)
    is_hidden = future(new, 0, device)
    mask = additive(is_hidden, torch.float32).expand(len(query), 1, -1, -1)
    options = {name: 0.0 if name == "dropout" else it for name, it in options.items()}
    wanted = eager_function(module)(module, query, key, value, mask, *args, **options)[0]
    scores = score(query, as_columns(key), scoring)
    hide(scores.view(-1, new, new), is_hidden)
    if not (mix(weigh(scores, scoring, new), as_rows(value), value, new) - wanted).norm() <= 5e-3 * wanted.norm():
        raise MisfitError(f"computes something else in {type(module).__name__} than a softmax of scaled products")

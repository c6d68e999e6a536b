"""The arguments of one call of `generate`."""

from collections.abc import Callable
from typing import Any

import torch

from kvcompat.caches.token_log import encode
from kvcompat.dating.functions import named, parameter_names
from kvcompat.errors import CompatError
from kvcompat.generation.settings import dated_call, is_ours
from kvcompat.host.cache import given_cache, without_cache
from kvcompat.host.generation import setting
from kvcompat.legacy.beams import listed


class Request:
    def __init__(self, generate: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = parameter_names(generate) if args else ()
        self.model, self.cache = model, given_cache(kwargs)
        #: What the host is to be given.
        self.arguments = named(names, args, without_cache(kwargs))
        self.cache_input = self.arguments.pop("cache_input", None)
        if self.cache_input not in (None, "history", "new"):
            raise CompatError(f'cache_input is "history" or "new", not {self.cache_input!r}.')
        ids = self.arguments.get("inputs")
        self.ids: Any = self.arguments.get("input_ids") if ids is None else ids
        self.embeddings: Any = self.arguments.get("inputs_embeds")

    def setting(self, name: str) -> Any:
        if name in self.arguments:
            return self.arguments[name]
        config, call = self.arguments.get("generation_config"), dated_call.get()
        is_resolved = config is not None and call is not None and call.model is self.model and is_ours(call.date)
        return getattr(config, name, None) if is_resolved else setting(self.model, config, name)

    def has(self, name: str) -> bool:
        return self.arguments.get(name) is not None

    def take(self, name: str) -> Any:
        """A setting that the host is not to act on."""
        value = self.setting(name)
        self.arguments.pop(name, None)
        if self.setting(name) is not None:
            self.arguments[name] = None
        return value

    @property
    def ends(self) -> list[int]:
        return listed(self.setting("eos_token_id"))

    @property
    def pad(self) -> int | None:
        pad = self.setting("pad_token_id")
        return next(iter(self.ends), None) if pad is None else int(pad)

    @property
    def beams(self) -> int:
        return self.setting("num_beams") or 1

    @property
    def copies(self) -> int:
        """How many rows the host makes of each."""
        return self.beams if self.beams > 1 else self.setting("num_return_sequences") or 1

    @property
    def has_other_stops(self) -> bool:
        """Beside an EOS and the length."""
        return bool(self.setting("stop_strings") or self.arguments.get("stopping_criteria"))

    @property
    def mask(self) -> Any:
        """The caller's, or the one that the host would work out."""
        mask = self.arguments.get("attention_mask")
        if mask is None and self.embeddings is None and self.pad is not None and self.pad not in self.ends:
            return self.ids != self.pad
        return mask

    def tokens(self) -> torch.Tensor:
        if self.ids is None and self.embeddings is None:
            raise CompatError("generate was given a filled cache and no input. Pass the history, or a new turn.")
        return encode(self.ids if self.embeddings is None else None, self.embeddings, self.mask)

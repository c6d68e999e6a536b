"""A base for old model classes, and the classes that transformers no longer has."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from kvcompat import history
from kvcompat.errors import CompatError
from kvcompat.helpers.callers import is_stock
from kvcompat.host.version import RELEASE
from kvcompat.ops import extended_masks

_FILLED = "_is_hf_initialized"


@contextlib.contextmanager
def _withholding_weights() -> Iterator[None]:
    """Build without matrices, as on the meta device, but with whatever else the constructors compute."""

    def withhold(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        is_spared = weight.is_meta or weight.dim() < 2 or type(weight) is not nn.Parameter or hasattr(weight, _FILLED)
        return None if is_spared else nn.Parameter(weight.data.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(withhold), torch.random.fork_rng(devices=[]):
        yield


class OldModel:
    """Goes first among the bases of an old model class. It keeps its computed buffers, and ties its weights."""

    get_head_mask = extended_masks.get_head_mask
    get_extended_attention_mask = extended_masks.get_extended_attention_mask
    invert_attention_mask = extended_masks.invert_attention_mask

    def __init_subclass__(cls: Any, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if vars(cls).get("_supports_flash_attn_2"):
            cls._supports_flash_attn = True
        tie = vars(cls).get("tie_weights")
        if tie and RELEASE >= history.VERSION_FIVE and len(inspect.signature(tie).parameters) == 1:

            @functools.wraps(tie)
            def tie_weights(model: Any, missing_keys: Any = None, recompute_mapping: bool = True) -> None:
                if missing_keys is not None:
                    super(cls, model).tie_weights(missing_keys, recompute_mapping)  # type: ignore[misc]
                tie(model)

            cls.tie_weights = tie_weights

    def __getattr__(self: Any, name: str) -> Any:
        if name == "all_tied_weights_keys" and RELEASE >= history.VERSION_FIVE:  # `post_init` was optional
            vars(self)["init_weights"] = lambda: None
            self.post_init()
            del vars(self)["init_weights"]
            return vars(self)[name]
        return super().__getattr__(name)  # type: ignore[misc]

    @classmethod
    def get_init_context(cls, *args: Any, **kwargs: Any) -> list[Any]:
        contexts = super().get_init_context(*args, **kwargs)  # type: ignore[misc]
        return [_withholding_weights() if isinstance(it, torch.device) else it for it in contexts]

    def _move_missing_keys_from_meta_to_device(self: Any, *args: Any, **kwargs: Any) -> None:
        stores = [store for module in self.modules() for store in (module._buffers, module._parameters)]
        computed = [(store, *item) for store in stores for item in store.items() if item[1] is not None]
        super()._move_missing_keys_from_meta_to_device(*args, **kwargs)  # type: ignore[misc]
        for store, name, tensor in computed:
            if not tensor.is_meta and store[name] is not tensor and store[name].shape == tensor.shape:
                store[name].data.copy_(tensor.data)
                setattr(store[name], _FILLED, hasattr(tensor, _FILLED) or not isinstance(tensor, nn.Parameter))

    def init_weights(self: Any) -> None:
        if not any(it.is_meta for it in self.parameters()):  # or the weights are yet to be loaded
            super().init_weights()  # type: ignore[misc]

    def _tie_or_clone_weights(self, output_embeddings: Any, input_embeddings: Any) -> None:
        output_embeddings.weight = input_embeddings.weight

    def _initialize_weights(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """An old `_init_weights` writes through `.data`, and so would overwrite what was loaded."""
        tensors: list[Any] = [*module.parameters(recurse=False)] or [*module.parameters()] or [*module.buffers()]
        is_computed = hasattr(module, "original_inv_freq") and not any(it.is_meta for it in tensors)
        if not (is_computed or (tensors and all(getattr(it, _FILLED, False) for it in tensors))):
            super()._initialize_weights(module, *args, **kwargs)  # type: ignore[misc]

    def get_expanded_tied_weights_keys(self: Any, all_submodels: bool = False) -> dict[str, str]:
        if not isinstance(self._tied_weights_keys, dict):
            names = {module: name for name, module in self.named_modules()}
            declares_head = self._tied_weights_keys or not is_stock(type(self).get_output_embeddings)
            is_tied = declares_head and getattr(self.config, "tie_word_embeddings", False)
            head = self.get_output_embeddings() if is_tied else None
            ties = {} if head is None else {f"{names[head]}.weight": f"{names[self.get_input_embeddings()]}.weight"}
            self._tied_weights_keys = ties
        return super().get_expanded_tied_weights_keys(all_submodels)  # type: ignore[misc]


def _backend_of(config: Any) -> Any:
    return getattr(config, "_attn_implementation", None)


@functools.cache
def attention_classes(stock: Any) -> dict[str, Any]:
    """A table such as `LLAMA_ATTENTION_CLASSES`. From now on the stock class builds the entry for its backend."""

    class Backend(type):
        def __instancecheck__(cls, module: Any) -> bool:
            return super().__instancecheck__(module) or (type(module) is stock and settle(module) is cls)

    names = {"sdpa": "SdpaAttention", "flash_attention_2": "FlashAttention2"}
    stem, members = stock.__name__.removesuffix("Attention"), {"__module__": stock.__module__}
    made = {backend: Backend(stem + name, (stock,), dict(members)) for backend, name in names.items()}
    table = {"eager": stock, **made}

    def settle(module: Any) -> Any:
        """For a module that was built before the table."""
        if type(module) is stock:
            module.__class__ = made.get(_backend_of(module.config), stock)
        return type(module)

    def build(cls: Any, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        chosen = table.get(_backend_of(config), cls) if cls is stock else cls
        return object.__new__(chosen) if issubclass(chosen, cls) else chosen(config, *args, **kwargs)

    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        settle(module)
        return super(stock, module).__call__(*args, **kwargs)

    stock.__new__, stock.__call__, stock.backend_classes = build, call, made
    return table


def backend_class(stock: Any, backend: str) -> Any:
    """`LlamaSdpaAttention` or `LlamaFlashAttention2`, given `LlamaAttention`, and likewise in any family."""
    attention_classes(stock)
    return stock.backend_classes[backend]


def unported(todo: str) -> Any:
    """Stands for a name that is gone. It may be imported and derived from; any other use raises with the text."""

    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise CompatError(todo)

    class Unported(type):
        __call__ = __setattr__ = __setitem__ = __getitem__ = __instancecheck__ = __iter__ = refuse

        def __getattr__(cls, name: str) -> Any:
            if name.startswith("_"):  # as `inspect` and `typing` ask
                raise AttributeError(name)
            return refuse()

    return Unported("Unported", (), {})

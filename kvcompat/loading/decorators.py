"""transformers' decorators check what they decorate against rules that old modeling files need not meet."""

import contextlib
import io
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers import integrations

from kvcompat.dating.origin import is_library, users_function
from kvcompat.host.loading import DOCSTRING_MODULE
from kvcompat.patching import journal

_KERNELIZED = "use_kernelized_func"


def install() -> None:
    if module := sys.modules.get(DOCSTRING_MODULE):
        for name in ("auto_class_docstring", "auto_method_docstring"):
            journal.wrap(module, name, _lenient)
    if find_spec("transformers.integrations.hub_kernels"):
        kernels = import_module("transformers.integrations.hub_kernels")
        if hasattr(kernels, _KERNELIZED):
            journal.wrap(kernels, _KERNELIZED, _skipping_plain_functions)
            journal.set(integrations, _KERNELIZED, getattr(kernels, _KERNELIZED))


def _skipping_plain_functions(original: Any) -> Any:
    """One that has no kernel on the hub was once passed over."""

    def use_kernelized_func(module_names: Any) -> Any:
        functions = module_names if isinstance(module_names, list | tuple) else [module_names]
        wanted = [it for it in functions if hasattr(it, "kernel_layer_name") or not users_function(it)]
        return original(wanted) if wanted else lambda cls: cls

    return use_kernelized_func


def _lenient(original: Any) -> Any:
    def document(target: Any, *args: Any, **kwargs: Any) -> Any:
        if is_library(target.__module__):
            return original(target, *args, **kwargs)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(KeyError, ValueError, AttributeError):
            return original(target, *args, **kwargs)
        return target

    return document

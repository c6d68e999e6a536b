"""Overrides on single modules. They are objects, not closures, so that a copied model runs its own weights."""

from functools import partial
from typing import Any, ClassVar

from kvcompat.bridge import state
from kvcompat.bridge.context import current_step
from kvcompat.host.compiler import is_tracing, outside_graph
from kvcompat.host.modules import KEPT
from kvcompat.legacy import aliases, backends
from kvcompat.legacy.calls import call_in, old_call
from kvcompat.patching import journal


class Link:
    """Stands in for one method of one module."""

    attribute: ClassVar[str]
    module: Any
    replaced: Any

    def __init__(self, module: Any, replaced: Any) -> None:
        self.__setstate__({"module": module, "replaced": replaced})

    def __setstate__(self, members: dict[str, Any]) -> None:
        vars(self).update(members)
        state.touched.add(self.module)  # copies too

    @classmethod
    def attach(cls, module: Any) -> Any:
        found = vars(module).get(cls.attribute)
        if not (isinstance(found, cls) and found.module is module):
            replaced = found.replaced if isinstance(found, cls) else found  # a shallow copy shares its original's
            found = vars(module)[cls.attribute] = cls(module, replaced)
        return found

    def remove(self) -> None:
        if self.replaced is None:
            del vars(self.module)[self.attribute]
        else:
            vars(self.module)[self.attribute] = self.replaced

    @property
    def has_target(self) -> bool:
        return self.replaced is not None or hasattr(type(self.module), self.attribute)

    @property
    def target(self) -> Any:
        """What the module would have called. A class's method is looked up late, since it may be patched later."""
        return self.replaced or getattr(type(self.module), self.attribute).__get__(self.module)


class CallLink(Link):
    """Takes over `module(...)`, outside its hooks and its `forward`, and outside any compiled graph."""

    attribute = "_call_impl"

    @classmethod
    def attach(cls, module: Any) -> Any:
        vars(module).pop("_compiled_call_impl", None)  # what `module.compile()` has made would pass the link by
        return super().attach(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (outside_graph(self.call) if is_tracing() else self.call)(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class CheckpointLink(Link):
    """Checkpointing runs a layer again during backward, long after its step has ended."""

    attribute = "_gradient_checkpointing_func"

    @classmethod
    def attach_within(cls, decoder: Any, layers: list[Any]) -> None:
        for owner in (decoder, *layers):
            if cls.attribute in vars(owner):
                cls.attach(owner)

    def __call__(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        step, context = current_step.get(), old_call.get()
        function = partial(call_in, context, function) if context else function
        return self.target(partial(step.run, function) if step else function, *args, **kwargs)


def is_linked(module: Any) -> bool:
    """Whether it may be part of a translated call. The tracer cannot see whether one is under way."""
    return module is not None and isinstance(module._call_impl, CallLink)


def unlinked(module: Any, name: str) -> Any:
    """The method that the module has apart from any link, or None."""
    found = getattr(module, name, None)
    if isinstance(found, Link):
        return found.target if found.has_target else None
    return found


def refresh(module: Any) -> None:
    """accelerate binds a module's forward when it adds its hook, which may have been before `install`."""
    aliases.keep_on_its_devices(module)
    for name in ("forward", "_old_forward"):
        if current := journal.successor(vars(module).get(name)):
            vars(module)[name] = current


def detach(module: Any) -> None:
    members = vars(module)
    for link in list(members.values()):
        if isinstance(link, Link):
            link.remove()
    members.pop(KEPT, None)
    backends.deactivate(module)
    state.unbridge(module)
    state.touched.discard(module)

"""Overrides on single modules. They are objects, not closures, so that a copied model runs its own weights."""

from functools import partial
from typing import Any, ClassVar

from kvcompat.bridge import state
from kvcompat.bridge.context import current_step
from kvcompat.host.modules import KEPT
from kvcompat.legacy import backends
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

    @property
    def has_target(self) -> bool:
        return self.replaced is not None or hasattr(type(self.module), self.attribute)

    @property
    def target(self) -> Any:
        """What the module would have called. A class's method is looked up late, since it may be patched later."""
        return self.replaced or getattr(type(self.module), self.attribute).__get__(self.module)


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


def unlinked(module: Any, name: str) -> Any:
    """The method that the module has apart from any link, or None."""
    found = getattr(module, name, None)
    if isinstance(found, Link):
        return found.target if found.has_target else None
    return found


def refresh(module: Any) -> None:
    """accelerate binds a module's forward when it adds its hook, which may have been before `install`."""
    for name in ("forward", "_old_forward"):
        if current := journal.successor(vars(module).get(name)):
            vars(module)[name] = current


def detach(module: Any) -> None:
    members = vars(module)
    for name, link in list(members.items()):
        if isinstance(link, Link):
            if link.replaced is None:
                del members[name]
            else:
                members[name] = link.replaced
    members.pop(KEPT, None)
    backends.deactivate(module)
    state.unbridge(module)
    state.touched.discard(module)

"""Two accelerators, "mock:0" and "mock:1", whose tensors live on the CPU.

They refuse what CUDA refuses, and count what is slow there: waiting for a value, and uploading one. torch cannot forget
a backend, so this module is for a process of its own.
"""

import inspect
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_READS_VALUES = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.allclose}
_SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive}
_INDEXES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_COPIES = {aten._to_copy, aten.copy_}
_RESHAPES_IN_PLACE = {aten.resize_, aten.set_, aten.squeeze_, aten.unsqueeze_}

#: By "wait" or "upload", and the line that caused it.
events = Counter()


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("mock", backend_module=_Backend())
FIRST, SECOND = torch.device("mock:0"), torch.device("mock:1")


def _note(kind):
    frame = inspect.currentframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] == "torch" or frame.f_globals is globals():
        frame = frame.f_back
    events[kind, f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"] += 1


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device=None, requires_grad=False):
        if device is None:  # accelerate moves a parameter by calling its class
            return torch.nn.Parameter(values, requires_grad)
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=device, **layout)
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], self.device

    @staticmethod
    def __tensor_unflatten__(inner, device, *layout):
        return OnDevice(inner["held"], device)

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __getitem__(self, index):
        return super().__getitem__(self._with_tensors(index))

    def __setitem__(self, index, value):
        value = (
            value if isinstance(value, torch.Tensor) else torch.full((), value, dtype=self.dtype, device=self.device)
        )
        super().__setitem__(self._with_tensors(index), value)

    def _with_tensors(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        return tuple(torch.tensor(it, device=self.device) if isinstance(it, list) else it for it in parts)

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None, device=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)


def _held(value):
    return value.held if isinstance(value, OnDevice) else value


def _check(operation, args, tensors, destination):
    """CUDA lets through a scalar from the CPU, indices from there, and the empty tensor that `cat` skips."""
    if operation in _COPIES:
        source = args[operation is aten.copy_].device
        if source.type != destination.type and args[0].numel():
            _note("wait" if destination.type == "cpu" else "upload")
        return
    if operation in _INDEXES:
        indices = [index for index in args[1] if isinstance(index, OnDevice)]
        if any(index.dtype is torch.bool for index in indices):
            _note("wait")
        tensors = [args[0], *indices, *args[2:3]]
    elif operation in _READS_VALUES | _SIZED_BY_VALUES:
        _note("wait")
    placed = (it for it in tensors if isinstance(it, OnDevice) or (it.dim() and it.shape != (0,)))
    if len(places := {str(it.device) for it in placed}) > 1 and operation is not aten._has_compatible_shallow_copy_type:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {sorted(places)}.")


def _run(function, args, kwargs):
    tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
    destination = kwargs.get("device") and torch.device(kwargs["device"])
    if destination and destination.type == "mock":
        destination, kwargs = torch.device("mock", destination.index or 0), kwargs | {"device": torch.device("cpu")}
    elif not any(isinstance(it, OnDevice) for it in tensors):
        return function(*args, **kwargs)
    operation = function.overloadpacket
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(function.name(), "CompositeImplicitAutograd")
    if is_composite and operation not in _READS_VALUES:  # inference mode leaves these whole
        with _Factories():
            return function.decompose(*args, **kwargs | ({"device": destination} if destination else {}))
    first = args[0] if operation is aten.copy_ else next((it for it in tensors if isinstance(it, OnDevice)), None)
    destination = destination or first.device
    _check(operation, args, tensors, destination)
    results = function(*tree_map(_held, args), **tree_map(_held, kwargs))
    if operation in _RESHAPES_IN_PLACE:
        return return_and_correct_aliasing(function, args, kwargs, args[0])
    if function._schema.is_mutable:
        given = {id(_held(it)): it for it in tensors}
        return tree_map(lambda it: given.get(id(it), it), results)
    if destination.type != "mock":
        return results
    with torch.inference_mode(args[0].is_inference() if function.is_view else torch.is_inference_mode_enabled()):
        return tree_map_only(torch.Tensor, lambda it: OnDevice(it, destination), results)


class _Factories(TorchDispatchMode):
    """Catches the operations that name a device and have no tensor on one yet."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _run(function, args, kwargs or {})


def _by_way_of_the_cpu(make):
    """`torch.tensor` writes to memory behind the dispatcher's back."""

    def made(data, *args, device=None, **kwargs):
        if isinstance(data, torch.Tensor):
            return data.detach().to(device or data.device, kwargs.get("dtype") or data.dtype, copy=make is _TENSOR)
        values = tree_map_only(OnDevice, lambda it: it.item(), data)
        if device is None:
            return make(values, *args, **kwargs)
        return make(values, *args, device="cpu", **kwargs).to(device)

    return made


_TENSOR = torch.tensor


@contextmanager
def devices():
    with (
        patch.object(torch, "tensor", _by_way_of_the_cpu(torch.tensor)),
        patch.object(torch, "as_tensor", _by_way_of_the_cpu(torch.as_tensor)),
        patch.object(torch.accelerator, "empty_cache"),
        _Factories(),
    ):
        yield

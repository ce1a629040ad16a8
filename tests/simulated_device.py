"""A simulated accelerator, named `sim`, that computes on the CPU.

It raises where CUDA would: on an operator with tensors of two devices, and on `.numpy()`. It counts the operators that
would make the host wait. It shows nothing about rounding, memory or kernel speed.
"""

import functools
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "sim"
aten = torch.ops.aten
CPU = torch.device("cpu")
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Besides the operators that torch tags as data dependent, these read a status code or a size on the host.
SYNCHRONIZING_OPERATORS = {aten._linalg_check_errors, aten._linalg_eigh, aten.equal, aten.bincount, aten.nonzero}
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class DeviceCounters:
    operator_count: int = 0
    operator_seconds: float = 0.0  # processor time inside the device's operators, and in freeing its memory
    synchronizations: Counter = field(default_factory=Counter)  # by operator name

    @property
    def synchronization_count(self):
        return self.synchronizations.total()


_active_counters = []


@contextmanager
def count_device_activity():
    _active_counters.append(counters := DeviceCounters())
    try:
        yield counters
    finally:
        _active_counters.pop()


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.host_tensor = values
        return tensor

    def __del__(self):
        # Returning large blocks to the operating system is slow. A real device's caching allocator does not do it.
        start = time.thread_time()
        vars(self).pop("host_tensor", None)
        for counters in _active_counters:
            counters.operator_seconds += time.thread_time() - start

    def __repr__(self):
        return f"SimulatedTensor({self.host_tensor!r})"

    def __tensor_flatten__(self):
        return ["host_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, context, size, stride):
        return SimulatedTensor(inner_tensors["host_tensor"])

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)  # as if a checkpoint were loaded with map_location="cpu"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return memo.setdefault(id(self), torch.nn.Parameter(copy, self.requires_grad) if _is_parameter(self) else copy)

    def __format__(self, specification):
        return format(self.item(), specification) if self.ndim == 0 else repr(self)

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, tensor):
        torch._C.TensorBase.data.__set__(self, tensor)
        self.host_tensor = tensor.host_tensor

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME}:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        start = time.thread_time()
        kwargs = kwargs or {}
        _check_devices(operator, args, kwargs)
        target_device = torch.device(kwargs.get("device") or NAME)
        to_host = target_device.type == "cpu" or (operator is aten.copy_.default and not isinstance(args[0], cls))
        host_args, host_kwargs = tree_map(_unwrap, (args, kwargs))
        result = _run_on_host(operator, host_args, host_kwargs)
        if not to_host:
            result = tree_map(lambda value: cls(value) if isinstance(value, torch.Tensor) else value, result)
            result = return_and_correct_aliasing(operator, args, kwargs, result)
            for value in kwargs.values():  # an `out` argument may have been resized
                if isinstance(value, cls) and value.shape != value.host_tensor.shape:
                    value.data = cls(value.host_tensor)
        for counters in _active_counters:
            counters.operator_count += 1
            counters.synchronizations[operator.name()] += to_host or _is_synchronizing(operator, args, kwargs)
            counters.operator_seconds += time.thread_time() - start
        return result


def _is_parameter(tensor):
    return isinstance(tensor, torch.nn.Parameter)


def _unwrap(value):
    if isinstance(value, SimulatedTensor):
        return value.host_tensor
    return CPU if isinstance(value, torch.device) else value


def _run_on_host(operator, args, kwargs):
    if operator is aten.convolution_overrideable.default:
        return aten.convolution(*args, **kwargs)
    if operator is aten.convolution_backward_overrideable.default:
        return aten.convolution_backward(*args[:3], [args[0].shape[1]], *args[3:])
    return operator(*args, **kwargs)


def _check_devices(operator, args, kwargs):
    if operator is aten.copy_.default:
        return
    if operator.overloadpacket in INDEXING_OPERATORS:  # CUDA accepts host indices into a device tensor
        args = args[:1] + args[2:]
    for value in tree_leaves((args, kwargs)):
        on_host = isinstance(value, torch.Tensor) and not isinstance(value, SimulatedTensor)
        if on_host and (value.ndim or (value is args[0] and operator._schema.is_mutable)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {NAME}:0 and cpu")


def _is_synchronizing(operator, args, kwargs):
    if operator.overloadpacket in INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if kwargs.get("output_size") is not None:
        return False
    return operator.overloadpacket in SYNCHRONIZING_OPERATORS or not SYNCHRONIZING_TAGS.isdisjoint(operator.tags)


class _Backend(_DummyBackendModule):
    """The device shares the random generator of the CPU."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def synchronize(self, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def _create_tensor(operator, *args, **kwargs):
    return SimulatedTensor(operator(*args, **kwargs | {"device": CPU}))


def _copy_from(source, destination, non_blocking=False):
    _unwrap(destination).copy_(_unwrap(source))
    return destination


@functools.cache
def register_simulated_device():
    """Register the device, and return it. Call this before the first backward pass of the process."""
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    register_simulated_device.library = library = torch.library.Library("aten", "IMPL")
    for operator in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(operator, functools.partial(_create_tensor, operator), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    return torch.device(NAME, 0)

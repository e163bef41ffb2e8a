"""A second device, `pretend`, on a machine that has only a CPU. It shows where code forgets which device it is on.

Its tensors are ordinary ones whose bytes lie in RAM, and each op runs the CPU's kernel on those bytes. So values are
the CPU's, and a new op needs nothing here. It is as strict as the strictest real device:

- an op may not mix its tensors with the host's, except to copy, or to read a host tensor with no dimensions;
- it has no float64, as on MPS.

PyTorch cannot forget a device, and takes this one for the machine's accelerator. So install it in a process of its own.
"""

from functools import cache, partial
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "pretend"
KEY = "PrivateUse1"
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
aten = torch.ops.aten
_libraries = []  # a kernel stays registered for as long as its library lives


class Refused(Exception):
    """What a real device would not do. It is no RuntimeError, so that nothing takes it for a lack of memory."""


class _Module(_DummyBackendModule):
    """`torch.pretend`. Random numbers come from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    device = staticmethod(torch.accelerator.device_index)


def install():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)  # so that a refusal in backward comes with its traceback
    any_op = torch.library.Library("_", "IMPL")
    any_op.fallback(_run, KEY)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_copy_from", _copy, KEY)
    # A fallback ranks below an op's generic form, which may round otherwise than the CPU's own kernel.
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        namespace, _, full_name = name.partition("::")
        packet, _, overload = full_name.partition(".")
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
        if namespace == "aten" and not is_composite:
            library.impl(full_name, partial(_run, getattr(getattr(aten, packet), overload or "default")), KEY)
    for op in (aten.convolution.default, aten.convolution_backward.default):  # these choose a backend by themselves
        library.impl(op, partial(_run, op), KEY)
    _libraries.extend([any_op, library])


def launching_kernels():
    """In here Triton's interpreter takes this device's tensors, and like a GPU, none of the host's."""
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if any(isinstance(value, torch.Tensor) and not _is_ours(value) for value in tree_leaves((args, kwargs))):
            raise Refused(f"the kernel {executor.fn.__name__} is given a tensor of the host's")
        host_args, host_kwargs = _map(_on_host, (args, kwargs))
        return interpret(executor, *host_args, **host_kwargs)

    return patch.object(GridExecutor, "__call__", launch)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _on_host(value):
    """An argument as the CPU's kernel takes it. A tensor shares its bytes."""
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    if not _is_ours(value):
        return value
    storage = value.untyped_storage().on_host
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def _point_at(tensor, host_tensor):
    """Gives `tensor` the bytes and the layout of `host_tensor`."""
    if host_tensor.dtype == torch.float64:
        raise Refused("this device has no float64")
    on_host = host_tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(on_host.data_ptr(), tensor.device, on_host.nbytes())
    storage.on_host = on_host
    layout = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _map(function, value):
    """`tree_map`, at a fraction of its cost."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_map(function, item) for item in value)
    return function(value)


@cache
def _arguments(op):
    """Each one's name, whether it is a tensor, and whether the op writes to it."""
    return [
        (argument.name, str(argument.type) == "Tensor", bool(argument.alias_info and argument.alias_info.is_write))
        for argument in op._schema.arguments
    ]


def _refuse_mixing(op, name, is_written, value):
    if isinstance(value, torch.Generator):
        raise Refused(f"{op} draws on the device with a generator of the host's")
    if isinstance(value, torch.Tensor) and not _is_ours(value) and (value.ndim or is_written):
        raise Refused(f"{op} mixes devices: its `{name}` is on {value.device}")


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:  # these touch no values
        return op.redispatch(CPU_KERNEL, *args, **kwargs)
    kernel = op
    for place, (name, is_tensor, is_written) in enumerate(_arguments(op)):
        value = args[place] if place < len(args) else kwargs.get(name)
        _map(partial(_refuse_mixing, op, name, is_written), value)
        if is_tensor and isinstance(value, int | float):  # the 15 of `x & 15`, which is for another overload
            kernel = op.overloadpacket

    inputs = {}

    def on_host(value):
        host = _on_host(value)
        if _is_ours(value):
            inputs[id(host)] = host, value
        return host

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in inputs:
            return inputs[id(value)][1]
        return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    result = kernel(*_map(on_host, args), **_map(on_host, kwargs))
    for host, ours in inputs.values():
        if (host.shape, host.stride()) != (ours.shape, ours.stride()):  # the op has resized its `out`
            _point_at(ours, host)
    return _map(on_device, result)

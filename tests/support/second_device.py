"""Importing this gives a CPU build of torch the device `second`, which keeps a GPU's rules and counts what crosses.

Each operator runs the CPU's kernel on the same memory, so results are real. It says nothing of CUDA's own kernels or
memory, nor of code that asks for CUDA by name. It can't be undone, so only a process of its own may import it.
"""

import sys
from collections import Counter
from functools import partial
from typing import NamedTuple

import flash_attention
import torch
from torch.utils import backend_registration

NAME = "second"
WAITS = Counter()
"""By operator and by the line that called it: reading a value back, and uploads that block."""
COPIES = []
"""Each `Copy` between the host and the device."""

_GIVES_HOST_A_VALUE = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_consecutive"}
_TAKES_HOST_INDICES = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_REFUSE_NUMBERS = ("remainder", "bitwise_")
_IN_16_BITS = "linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention"
_IN_32_BITS = "exp log rsqrt pow.Tensor_Scalar layer_norm softmax.int log_softmax.int kl_div nll_loss mse_loss"
_Key, _HostGenerator = torch._C.DispatchKey, torch.Generator
_AS_HOST = torch._C.DispatchKeySet(_Key.CPU)


class Copy(NamedTuple):
    to_host: bool
    shape: tuple[int, ...]
    nbytes: int
    callers: list[str]
    """The lines outside torch that led to it, the innermost first."""


class _Backend(backend_registration._DummyBackendModule):
    Event, current_stream = torch.cpu.Event, staticmethod(torch.cpu.current_stream)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def _is_hosts(value):
    return isinstance(value, torch.Tensor) and value.is_cpu


def _each(convert, value):
    """An operator's arguments and results are nested only in lists and tuples, which this walks faster than pytree."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([_each(convert, item) for item in value])
    return convert(value)


def _each_argument(convert, args, kwargs):
    return _each(convert, args), {name: _each(convert, value) for name, value in kwargs.items()}


def _laid_over(storage, tensor, layout):
    place = (layout.storage_offset(), layout.shape, layout.stride())
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_AS_HOST, tensor, storage, *place)


def _as_ours(host, existing=None):
    memory = host.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    alias.host = memory
    return _laid_over(
        alias, torch._C._acc.create_empty_tensor((0,), host.dtype) if existing is None else existing, host
    )


def _as_hosts(ours):
    memory, host = getattr(ours.untyped_storage(), "host", None), torch.empty(0, dtype=ours.dtype, device="cpu")
    return host.resize_(ours.shape) if memory is None else _laid_over(memory, host, ours)


class _Generators(type):
    """Stands in for `torch.Generator`. A kernel is handed another Python object, so ours are known by address."""

    ours = {}  # noqa: RUF012

    def __call__(cls, device="cpu"):
        made = _HostGenerator()
        return cls.ours.setdefault(made._cdata, made) if torch.device(device).type == NAME else made

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


def _refuse_mixing(op, args, kwargs):
    if op._opname == "copy_":
        return
    if op._opname in _TAKES_HOST_INDICES and _is_ours(args[0]):
        args = (args[0], *args[2:])

    def check(value):
        if _is_hosts(value) and (value.ndim or (op._schema.is_mutable and value is args[0])):
            raise RuntimeError(f"{op} was given tensors of two devices.")
        if type(value) is _HostGenerator and value._cdata not in _Generators.ours:
            raise RuntimeError(f"{op} was given the host's generator for a tensor of the device.")

    _each_argument(check, args, kwargs)


def _callers():
    frame, lines = sys._getframe(), []
    while frame := frame.f_back:
        if "/torch/" not in frame.f_code.co_filename and frame.f_code.co_filename != __file__:
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
    return lines


def _count(op, args, kwargs):
    name = op._opname
    if crosses := name == "copy_" and _is_ours(args[0]) != _is_ours(args[1]):
        COPIES.append(Copy(_is_ours(args[1]), tuple(args[1].shape), args[1].nbytes, _callers()))
    blocks = crosses and not (any(args[2:]) or any(kwargs.values()))
    indices = args[1] if name in _TAKES_HOST_INDICES else ()
    if (
        name in _GIVES_HOST_A_VALUE
        or blocks
        or any(i is not None and (_is_hosts(i) or i.dtype == torch.bool) for i in indices)
    ):
        WAITS[name, _callers()[0]] += 1


def _kernel(op, *args, **kwargs):
    _refuse_mixing(op, args, kwargs)
    _count(op, args, kwargs)
    originals = {}

    def down(value):
        if isinstance(value, torch.Tensor):
            host = _as_hosts(value) if _is_ours(value) else value
            originals[id(host)] = value, host
            return host
        return torch.device("cpu") if isinstance(value, torch.device) and value.type == NAME else value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else _as_ours(value)

    args, kwargs = _each_argument(down, args, kwargs)
    with torch.no_grad():
        # A number arrives unwrapped, which these operators take only in another overload.
        result = (op.overloadpacket if op._opname.startswith(_REFUSE_NUMBERS) else op)(*args, **kwargs)
    for given, host in originals.values() if op._schema.is_mutable else ():
        if given is not host and (given.shape, given.stride()) != (host.shape, host.stride()):
            _as_ours(host, given)  # An `out` was resized.
    return _each(up, result)


def fused(function):
    """Return a function of the device's tensors that runs as one of its kernels."""
    return lambda *tensors: _as_ours(function(*map(_as_hosts, tensors)))


def _autocast(op, dtype, *args, **kwargs):
    def cast(value):
        eligible = _is_ours(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_Key.AutocastPrivateUse1)):
        args, kwargs = _each_argument(cast, args, kwargs)
        return op(*args, **kwargs)


def _operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _register(kernels, fallbacks):
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        native = has(full, "CPU") and not has(full, "CompositeImplicitAutograd") and name != "_fused_sdp_choice"
        if space == "aten" and (native or name in ("copy_", "native_layer_norm")):
            op = _operator(name)
            reads_no_memory = op.is_view or op._opname in ("set_", "is_set_to")
            kernels.impl(
                op, partial(op.redispatch, _AS_HOST) if reads_no_memory else partial(_kernel, op), "PrivateUse1"
            )
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in {_IN_16_BITS: None, _IN_32_BITS: torch.float32}.items():
        for op in map(_operator, names.split()):
            kernels.impl(op, partial(_autocast, op, dtype), "AutocastPrivateUse1")


def _patch_tensors():
    """The device has no allocator to copy a storage with, and an error inside a backward pass would abort Python."""
    deepcopy, register_hook, backward = (
        torch.Tensor.__deepcopy__,
        torch.Tensor.register_hook,
        torch.autograd._engine_run_backward,
    )
    raised = []

    def copied(tensor, memo):
        return (
            tensor.detach().clone().requires_grad_(tensor.requires_grad) if _is_ours(tensor) else deepcopy(tensor, memo)
        )

    def deferring(hook, gradient):
        try:
            return hook(gradient)
        except Exception as error:
            raised.append(error)

    def backward_then_raise(*args, **kwargs):
        raised.clear()
        gradients = backward(*args, **kwargs)
        if raised:
            raise raised[0]
        return gradients

    torch.Tensor.__deepcopy__, torch.autograd._engine_run_backward = copied, backward_then_raise
    torch.Tensor.register_hook = lambda tensor, hook: register_hook(tensor, partial(deferring, hook))


_LIBRARIES = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
flash_attention.register(_LIBRARIES[0])
_register(*_LIBRARIES)
_patch_tensors()
torch.Generator = _Generators("Generator", (), {})
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # Moving a model must keep its ties, as on a GPU.

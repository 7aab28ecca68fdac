"""A simulated CUDA device: its tensors hold real values on the CPU, and it enforces CUDA's rules.

Inside `simulated_cuda()`, code asks for `cuda` as it would on a GPU. These raise, as they do there:

- an operation that mixes the device's tensors with the CPU's, or with the other's random generator;
- `.numpy()` of a tensor on the device;
- a wait for the device, after `torch.cuda.set_sync_debug_mode("error")`;
- an antialiased resize by a factor of 48 or more, and its gradient under `torch.use_deterministic_algorithms`;
- a `bmm` of inner size 1, which torch 2.13 sends to Triton, and which so fails on a node without a C compiler.

Autocast follows CUDA's lists for the operations that networks use. CUDA's own kernels and their rounding, its memory,
streams, NCCL and compilation are not simulated. The device exists only in the thread that entered it.

Torch's C++ takes these tensors for `meta` ones, since a CPU build aborts at the first gradient of a `cuda` tensor.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CPU, CUDA, META = torch.device("cpu"), torch.device("cuda", 0), torch.device("meta")
FREE_BYTES = 2**33
LEAST_UNRESIZABLE_FACTOR = 48

_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.unique_dim}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ANTIALIASED = {aten._upsample_bicubic2d_aa, aten._upsample_bilinear2d_aa}
_NOT_DETERMINISTIC = {aten._upsample_bicubic2d_aa_backward, aten._upsample_bilinear2d_aa_backward}
_AUTOCAST_DOWN = {
    *(F.conv1d, F.conv2d, F.conv_transpose2d, F.linear, F.scaled_dot_product_attention),
    *(torch.matmul, torch.Tensor.matmul, torch.bmm, torch.baddbmm, torch.einsum),
}
_AUTOCAST_UP = {
    *(F.group_norm, F.layer_norm, F.softmax, F.softplus, torch.softmax, torch.Tensor.softmax),
    *(torch.Tensor.exp, torch.Tensor.log, torch.Tensor.pow, torch.Tensor.__pow__, torch.Tensor.rsqrt, torch.Tensor.sum),
}


@dataclass
class _State:
    waits_forbidden: bool = False
    autocast: torch.dtype | None = None


_state = _State()


def _wait(what):
    if _state.waits_forbidden:
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


def _each_tensor(change, value):
    """The same arguments or results, with every tensor changed. Torch's own `tree_map` is several times slower."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_each_tensor(change, each) for each in value])
    if type(value) is dict:
        return {name: _each_tensor(change, each) for name, each in value.items()}
    return value


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda, is_meta = CUDA, True, False

    @staticmethod
    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=META
        )
        torch._C._set_conj(self, host.is_conj())
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def tolist(self):
        _wait("tolist")
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        _wait("numpy")
        return self.host.numpy(force=True)

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __deepcopy__(self, memo):
        memo[id(self)] = copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __repr__(self):
        return f"DeviceTensor({self.host})"


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """On the device, it draws the CPU's numbers."""

    on_device = {}  # noqa: RUF012
    """By the address of their state, since Python's objects do not pass through torch's dispatcher."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls)
        if torch.device(device).type == "cuda":
            cls.on_device[self._cdata] = self
        return self

    @property
    def device(self):
        return CUDA if self._cdata in self.on_device else CPU


def _check_devices(operation, args, kwargs, tensors):
    """CUDA takes numbers from the CPU, and indices, but no other tensor."""
    on_host = [each for each in tensors if not isinstance(each, DeviceTensor)]
    if operation.overloadpacket in _INDEXING and isinstance(args[0], DeviceTensor):
        indices = [each for each in args[1] if each is not None]
        if any(not isinstance(each, DeviceTensor) or each.dtype == torch.bool for each in indices):
            _wait("indexing by a mask, or by a tensor on the CPU")
        on_host = [each for each in on_host if not any(each is index for index in indices)]
    written = args[0] if operation._schema.is_mutable else None
    if len(on_host) < len(tensors) and any(each.ndim or each is written for each in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operation}")


def _check_kernel(operation, args):
    kind = operation.overloadpacket
    if kind in _WAITING:
        _wait(operation)
    if kind is aten.bmm and args[0].shape[2] == 1 and not args[0].is_complex():
        raise RuntimeError("Failed to find C compiler, which Triton needs for a bmm of inner size 1")
    if kind in _NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{operation} does not have a deterministic implementation")
    if kind in _ANTIALIASED:
        factor = max(before / after for before, after in zip(args[0].shape[2:], args[1], strict=True))
        if factor >= LEAST_UNRESIZABLE_FACTOR:
            raise RuntimeError("Too much shared memory required. Please reduce the scale factor")


def _run(operation, args, kwargs):
    tensors = []
    inner, options = _each_tensor(lambda each: tensors.append(each) or getattr(each, "host", each), (args, kwargs))
    reads_device, target = any(isinstance(each, DeviceTensor) for each in tensors), kwargs.get("device")
    writes_device = reads_device if target is None else target == META
    if (generator := kwargs.get("generator")) and (generator._cdata in _Generator.on_device) != writes_device:
        raise RuntimeError(f"Expected a generator of the tensor's own device type in {operation}")
    if not (reads_device or writes_device):
        return operation(*args, **kwargs)
    if operation in (aten._to_copy.default, aten.copy_.default):
        source = args[operation is aten.copy_.default]
        writes_device = isinstance(args[0], DeviceTensor) if operation is aten.copy_.default else writes_device
        if isinstance(source, DeviceTensor) != writes_device and not (kwargs.get("non_blocking") or any(args[2:])):
            _wait("a blocking copy")
    else:
        _check_devices(operation, args, kwargs, tensors)
        _check_kernel(operation, args)
    if operation in (aten.native_group_norm.default, aten.native_group_norm_backward.default):
        # CUDA's kernels take and return NCHW only.
        inner = _each_tensor(torch.Tensor.contiguous, inner)
    result = operation(*inner, **options | ({"device": CPU} if target else {}))
    if operation._schema.is_mutable and result is inner[0]:
        if torch.Tag.inplace_view in operation.tags:
            with torch.utils._mode_utils.no_dispatch():
                operation(*args, **kwargs)
        return args[0]
    return _each_tensor(DeviceTensor, result) if writes_device else result


class _Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and guarding every call against that takes time."""
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _as_meta(value):
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] == "cuda")
    return META if is_device and torch.device(value).type == "cuda" else value


def _autocast(function, values):
    if not _state.autocast or not (function in _AUTOCAST_DOWN or function in _AUTOCAST_UP):
        return values
    dtype = _state.autocast if function in _AUTOCAST_DOWN else torch.float32
    kinds = (torch.float32, torch.float16, torch.bfloat16)
    return _each_tensor(lambda x: x.to(dtype) if isinstance(x, DeviceTensor) and x.dtype in kinds else x, values)


class _PythonCalls(TorchFunctionMode):
    """Renames the device, and reroutes the calls that make a tensor from Python's values below the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        args = tuple(map(_as_meta, args))
        kwargs = {name: _as_meta(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        on_device = bool(args) and isinstance(args[0], DeviceTensor)
        if function is torch.Tensor.cuda:
            return args[0].to(META)
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META and not on_device:
            return function(*args, **kwargs | {"device": CPU}).to(META)
        if function is torch.Tensor.new_tensor and on_device:
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(META)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and on_device:
            index = torch.tensor(args[1]) if isinstance(args[1], list) else args[1]
            value = [args[0].new_full((), each) if isinstance(each, int | float) else each for each in args[2:]]
            args = (args[0], index, *value)
        args, kwargs = _autocast(function, (args, kwargs))
        if function is F.scaled_dot_product_attention and on_device:
            # One fused kernel, as on CUDA.
            fused = aten._scaled_dot_product_flash_attention_for_cpu
            return fused(*(each.contiguous() for each in args[:3]), scale=kwargs.get("scale"))[0]
        return function(*args, **kwargs)


@contextmanager
def _cuda_autocast(device_type, dtype=None, enabled=True, real=torch.autocast):
    if device_type != "cuda":
        with real(device_type, dtype, enabled):
            yield
        return
    with patch.object(_state, "autocast", (dtype or torch.float16) if enabled else None):
        yield


def _backward(*args, real=torch.autograd._engine_run_backward, **kwargs):
    """A function mode is off during the call that it handles, but a custom gradient may name the device too."""
    with _PythonCalls():
        return real(*args, **kwargs)


def _set_sync_debug_mode(mode):
    _state.waits_forbidden = mode == "error"


@contextmanager
def simulated_cuda():
    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda device=None: (FREE_BYTES, FREE_BYTES),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "synchronize": lambda device=None: _wait("synchronize"),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(patch.multiple(torch, Generator=_Generator, autocast=_cuda_autocast))
        stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", _backward))
        # Torch groups gradients by the device that its C++ sees.
        stack.enter_context(patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda device: True))
        # Changing a module's type then makes new parameters. Assigning to `.data` would leave their values behind.
        stack.enter_context(patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True))
        stack.enter_context(patch.object(_state, "waits_forbidden", False))
        stack.enter_context(_PythonCalls())
        stack.enter_context(_Kernels())
        yield CUDA

"""A pretend CUDA device with real values. Its tensors are the CPU's, with a mark on their storage.

It fails where CUDA would on a mix-up of devices, and it obeys `torch.cuda.set_sync_debug_mode`. It knows nothing of
CUDA's kernels, their rounding, Triton or CUDA graphs, and it exists only in the thread that has called `pretending`.
It has no generator but the default one.

`_Calls` sees Python's calls of torch. It answers for `tensor.device`, and replaces each device that is asked for with a
numbered CPU. That number passes through vmap, autograd and the recorder of compiled passes, down to `_Kernels`, which
checks each kernel's operands and marks its results.
"""

import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey, _functorch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from es.core.batches import tensors_in
from es.core.members import written_by
from es.evaluation.compile import compiler
from tests.gpu.traffic import WAIT, note_upload

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
_TO_HOST, _TO_DEVICE = torch.device("cpu", 0), torch.device("cpu", 1)
_AS_OPERANDS = torch.device("cpu")
_ANSWERS = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READING_A_STATUS = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}
_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm, aten.addmv}
# Other libraries are not told that there is a card, since they would remember it in later tests.
_TOLD = ("es.", "backprop_baseline.", "tests.", "torch.amp.", "torch.cuda.amp.")


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def _is_on_device(tensor):
    return hasattr(_storage(tensor), "is_on_device")


def _mark(result):
    for tensor in tensors_in(result):
        _storage(tensor).is_on_device = True
    return result


def _is_only_for_cpus(kernel):
    """A CPU build of torch cannot say which of its own kernels CUDA has."""
    if kernel.namespace == "aten":
        return kernel is aten.to_mkldnn.default
    return not torch._C._dispatch_has_computed_kernel_for_dispatch_key(kernel.name(), "CUDA")


class Card:
    """The device's state.

    Attributes:
        mixups: the errors that it has raised. A fallback to a slower path may have caught them.
        is_implied: whether the call under way is for the device, and so are the tensors that torch makes within it.
    """

    def __init__(self):
        self.generator = torch.Generator()
        self.sync_debug_mode = 0
        self.mixups = []
        self.is_implied = None

    def refuse(self, message, error=RuntimeError):
        self.mixups.append(error(message))
        raise self.mixups[-1]

    def wait(self):
        if self.sync_debug_mode in (2, "error"):
            raise RuntimeError(WAIT)
        if self.sync_debug_mode in (1, "warn"):
            warnings.warn(WAIT, stacklevel=1)

    def copy(self, source, to_device, non_blocking=False):
        if source.numel() and _is_on_device(source) != to_device:
            if to_device:
                note_upload()
            if not non_blocking:
                self.wait()

    @contextmanager
    def drawing(self):
        """Within it the CPU's kernels draw from the device's generator."""
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.get_rng_state())


class _Calls(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, func, types, args=(), kwargs=None):
        card, kwargs = self._card, kwargs or {}
        if func in _ANSWERS and _is_on_device(args[0]):
            return _ANSWERS[func]
        if func in (torch.device, torch._C._nn._parse_to) or func.__name__ == "__get__":
            return func(*args, **kwargs)
        if func is Tensor.pin_memory:
            return card.refuse("cannot pin a CUDA tensor") if _is_on_device(args[0]) else args[0].clone()
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and _is_on_device(args[0]):
            if func is not Tensor.tolist and not kwargs.get("force"):
                card.refuse("can't convert cuda:0 device type tensor to numpy", TypeError)
            return func(_on_host(args[0]), **kwargs)
        if func is Tensor.__deepcopy__ and _is_on_device(args[0]):
            with _disable_current_modes():
                return _mark(func(*args))

        func, args, kwargs, is_implied = self._translated(*_spelt_out(func, args, kwargs))
        if kwargs.get("generator") is not None and is_implied != (kwargs["generator"] is card.generator):
            card.refuse(f"{func.__name__} got a generator of another device")
        outer, card.is_implied = card.is_implied, is_implied
        try:
            casts = is_implied and torch.is_autocast_enabled("cuda") and not isinstance(func, OpOverload)
            is_hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)
            with (
                torch.autocast("cpu", torch.get_autocast_dtype("cuda")) if casts else nullcontext(),
                _watched(card) if is_hidden else nullcontext(),
            ):
                return func(*args, **kwargs)
        finally:
            card.is_implied = outer

    def _translated(self, func, args, kwargs):
        """The call with a numbered CPU as its device, and whether it is for the pretend one."""
        if isinstance(func, OpOverload):  # A dispatch mode passes it on, or a compiled pass replays it.
            outer = self._card.is_implied
            return func, args, kwargs, func is not aten.lift_fresh.default if outer is None else outer
        if kwargs.get("device") is None or (kind := torch.device(kwargs["device"]).type) == "meta":
            return func, args, kwargs, any(map(_is_on_device, tensors_in((args, kwargs))))
        is_cuda = kind == "cuda"
        if args and isinstance(args[0], Tensor) and _is_on_device(args[0]) == is_cuda:
            return func, args, kwargs | {"device": _AS_OPERANDS}, is_cuda
        return func, args, kwargs | {"device": _TO_DEVICE if is_cuda else _TO_HOST}, is_cuda

    @contextmanager
    def alone(self):
        """In place of `DisableTorchFunction`, since a real device would still be there."""
        with ExitStack() as stack:
            while torch._C._len_torch_function_stack():
                stack.enter_context(_pop_mode_temporarily())
            with self:
                yield


@contextmanager
def _watched(card):
    """Code that hides its kernels from dispatch modes cannot hide them from the device."""
    guard = torch._C._SetExcludeDispatchKeyGuard
    with (
        _disable_current_modes(),
        _Kernels(card),
        guard(DispatchKey.Python, False),
        guard(DispatchKey.PythonTLSSnapshot, False),
    ):
        yield


def _on_host(tensor):
    return tensor.to(_TO_HOST) if _is_on_device(tensor) else tensor


def _spelt_out(func, args, kwargs):
    """The same call, in a form that shows its moves between devices."""
    if func in (Tensor.to, Tensor.type_as, Tensor.cpu, Tensor.cuda):
        return Tensor.to, args[:1], _keywords_of_to(func, *args, **kwargs)
    if func is Tensor.__setitem__ and isinstance(args[2], int | float):  # The number stays on the host.
        return func, (*args[:2], torch.scalar_tensor(args[2], dtype=args[0].dtype, device=_TO_HOST)), kwargs
    if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
        args = (tree_map_only(Tensor, _on_host, args[0]), *args[1:])
    return func, args, kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs


def _keywords_of_to(func, tensor, *args, **kwargs):
    """Those that make `tensor.to` do what this call does."""
    if func in (Tensor.cpu, Tensor.cuda):
        return kwargs | {"device": func.__name__}
    if args and isinstance(args[0], Tensor):
        args = (CUDA if _is_on_device(args[0]) else "cpu", args[0].dtype, *args[1:])
    names = ["device", "dtype", "non_blocking", "copy"]
    return dict(zip(names[1:] if args and isinstance(args[0], torch.dtype) else names, args, strict=False)) | kwargs


class _Kernels(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or else torch imports its compiler

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        card, wanted = self._card, kwargs.get("device")
        operands = list(tensors_in((args, kwargs)))
        is_on_device = any(map(_is_on_device, operands)) if operands else card.is_implied
        if wanted not in (None, _AS_OPERANDS):
            is_on_device = wanted == _TO_DEVICE
            kwargs = kwargs | {"device": torch.device(wanted.type)}

        if func is aten.copy_.default:
            card.copy(args[1], _is_on_device(args[0]), *args[2:], **kwargs)
            return func(*args, **kwargs)
        if func is aten._to_copy.default and isinstance(args[0], Tensor):
            card.copy(args[0], is_on_device, kwargs.get("non_blocking"))
        elif func is aten.lift_fresh.default:  # Python's numbers, as in `torch.tensor` or a list of indices
            is_on_device = bool(card.is_implied)
            card.copy(args[0], is_on_device)
        elif is_on_device and func.overloadpacket in _INDEXING:
            self._check_indexing(*args[:3])
        elif is_on_device and wanted is None:
            self._check(func, args, kwargs, operands)

        draws = is_on_device and torch.Tag.nondeterministic_seeded in func.tags and not kwargs.get("generator")
        with card.drawing() if draws else nullcontext():
            result = func(*args, **kwargs)
        return _mark(result) if is_on_device else result

    def _check(self, func, args, kwargs, operands):
        """Only a number may come from the host, if the kernel does not write to it or get it in a list."""
        for host in (tensor for tensor in operands if not _is_on_device(tensor)):
            is_number = host.ndim == 0 and any(host is item for item in (*args, *kwargs.values()))
            if not is_number or any(host is tensor for tensor in written_by(func, args, kwargs)):
                self._card.refuse(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu")
        if func.overloadpacket in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
            self._card.refuse(f"CUDA's {func} is not implemented for {args[0].dtype}")
        if _is_only_for_cpus(func):
            self._card.refuse(f"CUDA has no {func}")
        reads = not _READING_TAGS.isdisjoint(func.tags) and kwargs.get("output_size") is None
        if reads or func.overloadpacket in _READING_A_STATUS:
            self._card.wait()

    def _check_indexing(self, tensor, indices, values=None):
        card, indices = self._card, [index for index in indices if index is not None]
        if not _is_on_device(tensor) or (values is not None and values.ndim and not _is_on_device(values)):
            card.refuse("Expected all tensors to be on the same device, but for indices from the host")
        fills = values is not None and not _is_on_device(values) and [index.dtype for index in indices] == [torch.bool]
        for index in indices:
            card.copy(index, to_device=True)
            if index.dtype == torch.bool and _is_on_device(index) and not fills:
                card.wait()  # to learn how many are true
        if values is not None and not fills:
            card.copy(values, to_device=True)


@contextmanager
def pretending():
    """Within it there is one CUDA device. Yields its `Card`."""
    card = Card()
    calls, generator = _Calls(card), card.generator
    cuda = {
        "is_available": lambda: sys._getframe(1).f_globals["__name__"].startswith(_TOLD),
        "device_count": lambda: int(sys._getframe(1).f_globals["__name__"].startswith(_TOLD)),
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
        "get_sync_debug_mode": lambda: card.sync_debug_mode,
        "set_sync_debug_mode": partial(setattr, card, "sync_debug_mode"),
    }
    constants = dict.fromkeys(["init", "set_device", "synchronize"]) | {
        "current_device": 0,
        "get_device_name": "pretend",
        "get_device_properties": SimpleNamespace(uuid="pretend"),
        "is_bf16_supported": True,
        "max_memory_allocated": 0,
    }
    cuda |= {name: mock.Mock(return_value=value) for name, value in constants.items()}
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch._C, "DisableTorchFunction", calls.alone),
        mock.patch.object(compiler, "CudaGraph", lambda program, device: program),
        mock.patch.object(torch.backends.cudnn.m, "is_acceptable", return_value=False),
        _Kernels(card),
        calls,
    ):
        yield card

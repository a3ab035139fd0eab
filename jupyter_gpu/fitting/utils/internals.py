"""Every private PyTorch API that this package uses. `self_test.py` tries them out."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import _functions
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _push_mode
from torch.utils.checkpoint import _CheckpointFrame

from jupyter_gpu.patching import Replaced, Undo

__all__ = ["TorchDispatchMode"]

Node = Any  # a node of the autograd graph; the classes share no public base
_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_CAN_BAR = hasattr(_C, "_clear_storage_data_ptr_access_error_msg") and hasattr(
    _C, "_storage_throw_on_immutable_data_ptr"
)
_HAS_DISTRIBUTED = torch.distributed.is_available()
_BARRED = (
    "%%fitbatch has moved this tensor to host memory, or has not computed it yet, and native code "
    "has read it past PyTorch's dispatcher. Call that code from a torch.autograd.Function or a "
    "torch.library operator."
)

_version = attrgetter("_version")
hooks_of = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
no_torch_function = _C.DisableTorchFunction
ATTENTION_FLAGS = threading.RLock()  # they are the process's, and DataParallel has threads
MODULE_CONVERSION = nn.Module, "_apply"
# Methods of a storage that use its address, for `pickle` and the old format of `torch.save`.
STORAGE_FILE_METHODS = "_set_from_file", "_write_file"
SAVING_FUNCTIONS = "_save", "_legacy_save"  # of `torch.serialization`, however `save` was imported
CAN_HAND_OVER = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
RNN_FUNCTIONS = torch._VF  # where `nn.LSTM` and its like look theirs up
FUNCTION_CONTEXT = torch.autograd.function.BackwardCFunction  # the base of each `ctx`
# As `as_strided`, but with no look at the storage's size, and an offset from the tensor's own.
restrided: Callable[[Tensor, tuple[int, ...], tuple[int, ...], int], Tensor]
restrided = _C._dynamo.guards._reinterpret_tensor
# Past any patch, so that a storage which is away stays away.
storage_of: Callable[[Tensor], torch.UntypedStorage] = _C.TensorBase.untyped_storage
# Its `raw_repr()` is one number for a layout, a kind of device, and flags such as conjugation.
dispatch_keys: Callable[[Tensor], Any] = _C._dispatch_keys
REPLICA_KEY = "_former_parameters"  # of a module that DataParallel has made
CHILDREN_KEY, TENSOR_KEYS = "_modules", ("_parameters", "_buffers")


def global_hooks() -> tuple[dict[int, Any], ...]:
    home = nn.modules.module
    return (
        home._global_forward_hooks,
        home._global_forward_pre_hooks,
        home._global_backward_hooks,
        home._global_backward_pre_hooks,
    )


def target_of_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """What the arguments of `Module.to` name."""
    device, dtype, *_ = _C._nn._parse_to(*args, **kwargs)
    return device, dtype


def uses_batch_statistics(module: nn.Module) -> bool:
    """Whether it is a BatchNorm that now normalizes by the batch that it is given."""
    if not isinstance(module, nn.modules.batchnorm._BatchNorm):
        return False
    return module.training or module.running_mean is None


def version(tensor: Tensor) -> int:
    """How often the tensor was changed in place, or -1 for one made in inference mode."""
    try:
        return tensor._version
    except RuntimeError:
        return -1


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def parts_of_sparse(tensor: Tensor) -> list[Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    return [tensor._indices(), tensor._values()]


def storages_in(tensor: Tensor) -> list[torch.UntypedStorage]:
    """Also those that a sparse tensor hides, and that a view such as `values()` may share."""
    if tensor.layout is torch.strided:
        return [] if tensor.is_meta or has_own_dispatch(tensor) else [storage_of(tensor)]
    if tensor.is_sparse:
        return [storage_of(part) for part in parts_of_sparse(tensor)]
    is_compressed = str(tensor.layout).startswith("torch.sparse")
    return [storage_of(tensor.values())] if is_compressed else []


@functools.cache
def global_settings() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """What reads and what writes each: the default dtype, TF32, and the choice of kernels."""
    precision = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    found = [
        (functools.partial(precision[0], *where), functools.partial(precision[1], *where))
        for where in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ]
    return [
        *found,
        (torch.get_default_dtype, torch.set_default_dtype),
        (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
        (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    ]


def any_autocast() -> bool:
    return bool(_C._is_any_autocast_enabled())


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(_C._autograd._get_sequence_nr())


def sequence_number(node: Node) -> int:
    return int(node._sequence_nr())


def running_backward() -> int:
    """A number for the innermost one, or -1."""
    return int(_C._current_graph_task_id())


def in_backward() -> bool:
    return running_backward() != -1


def is_wrapped(tensor: Tensor) -> bool:
    """By a transform such as `vmap`, so that it has no storage."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that has the storage, below any transforms."""
    while is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def in_transform() -> bool:
    """Whether torch.func, forward-mode AD or a jit trace is at work on the tensors."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return bool(dual or _C._are_functorch_transforms_active() or _C._get_tracing_state())


def is_symbolic() -> bool:
    """Whether operators are being traced by the jit, or run on fake tensors."""
    return bool(_C._get_tracing_state() or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE))


def is_unwrapped_number(operator: Any, first: object) -> bool:
    """TorchScript holds sizes in tensors, which reach a mode as numbers that torch refuses."""
    if type(first) not in (int, float, bool):
        return False
    schema = operator._schema
    takes_numbers = _C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
    return str(schema.arguments[0].type) == "Tensor" and not takes_numbers


def wrap_number(number: float) -> Tensor:
    with no_modes():
        dtype = torch.float64 if type(number) is float else None
        return torch.tensor(number, dtype=dtype, device="cpu")


def autograd_entry() -> tuple[Any, str]:
    """The function that `backward` and `grad` both end in, by whatever name they were imported."""
    return torch.autograd, "_engine_run_backward"


def checkpoint_check() -> tuple[Any, str]:
    """The method with which a checkpoint compares what its two runs have saved."""
    return _CheckpointFrame, "check_recomputed_tensors_match"


def trace_check() -> tuple[Any, str]:
    """The function with which `torch.jit.trace` compares two traces."""
    return torch.jit._trace, "_check_trace"


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Node) -> Iterator[Any]:
    """The node's SavedTensors that a backward has not freed. No unpack hook is run."""
    kind: type = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:
            continue
        yield from saved if isinstance(saved, tuple | list) else (saved,)


def peek_saved(node: Node) -> Iterator[Tensor]:
    """The tensors that the node has saved. No unpack hook is run, so what one hides is left out."""
    for saved in saved_by(node):
        if isinstance(tensor := saved.data, Tensor):
            yield tensor


def replace_saved(
    node: Node,
    pack: Callable[[Tensor], Any],
    unpack: Callable[[Any], Any],
    is_chosen: Callable[[Tensor], bool] = lambda _: True,
) -> None:
    """Hands the node's saved tensors to `pack`, except those that are freed or packed already.

    Autograd no longer notices a write in place to those, so choose only what `pack` takes away.

    An error in mid-registration would leave a SavedTensor that crashes the process when it is read.
    So a Python number, which no mode can detach, stays saved, as does what `pack` fails on.
    """

    def safe_pack(tensor: Tensor) -> tuple[bool, Any]:
        try:
            return True, pack(tensor)
        except RuntimeError:
            return False, tensor

    for saved in saved_by(node):
        value = saved.data
        if isinstance(value, Tensor) and (value.dim() or not value.is_cpu) and is_chosen(value):
            with suppress(RuntimeError, AttributeError):
                saved.register_hooks(safe_pack, lambda x: unpack(x[1]) if x[0] else x[1])


def function_backwards() -> list[tuple[type, str]]:
    """The methods through which autograd enters the backward of any autograd.Function."""
    base = FUNCTION_CONTEXT
    return [(base, name) for name in ("apply", "apply_boxed") if hasattr(base, name)]


def function_of(kind: type) -> type:
    """The autograd.Function, also for the class of its `ctx`."""
    return getattr(kind, "_forward_cls", kind)


def context_of(function: Any) -> Any:
    """The class of an autograd.Function's `ctx`."""
    return function._backward_cls


def calls_nccl(kind: type) -> bool:
    """For an autograd.Function or its node. DataParallel's others consist of operators."""
    return function_of(kind) in (_functions.Broadcast, _functions.ReduceAddCoalesced)


def is_checkpoint(kind: type) -> bool:
    """For an autograd.Function or its node: whether it is torch's or this package's own.

    Those run whole blocks of ordinary operators, and take no address.
    """
    home = function_of(kind).__module__
    return home.startswith(("torch.utils.checkpoint", "torch._functorch._aot", "jupyter_gpu."))


class DispatchMode(TorchDispatchMode):
    """Without the compiler's costly wrapping. `hidden_from_the_compiler` does that for free."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _pop_dispatch_modes() -> list[Any]:
    return [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())][::-1]


def insert_dispatch_mode(mode: TorchDispatchMode) -> None:
    """Below the user's own, so that their `with` blocks pop what they pushed."""
    others = _pop_dispatch_modes()
    for each in (mode, *others):
        _push_mode(each)


def has_dispatch_mode(mode: TorchDispatchMode) -> bool:
    count = _C._len_torch_dispatch_stack()
    return any(_C._get_dispatch_stack_at(index) is mode for index in range(count))


def is_pythons(thread: threading.Thread) -> bool:
    """Whether Python started it."""
    return type(thread).__name__ != "_DummyThread"


def remove_dispatch_mode(mode: TorchDispatchMode) -> None:
    if has_dispatch_mode(mode):
        for other in _pop_dispatch_modes():
            if other is not mode:
                _push_mode(other)


def refresh_dispatch_keys() -> None:
    """Leaving inference mode puts back the keys of its start, whatever modes there are by then."""
    for key in (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot):
        _C._dispatch_tls_set_dispatch_key_included(key, bool(_C._len_torch_dispatch_stack()))


def runs_on_meta(operator: Any) -> bool:
    """An extension's kernel for all devices would read memory that is not there."""
    name = operator.name()
    return bool(name.startswith("aten::") or _C._dispatch_has_kernel_for_dispatch_key(name, "Meta"))


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


def is_composite(operator: Any) -> bool:
    name, has = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not (_C._dispatch_has_kernel(name) and has(name, "CompositeImplicitAutograd")):
        return False
    return not any(has(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))


def decompose(mode: TorchDispatchMode, operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite operator so that the mode sees those that it is made of."""
    with under_mode(mode):
        return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def torch_function_restorer() -> Callable[[], object]:
    """What switches `__torch_function__` back to how it is now."""
    with (guard := no_torch_function()):
        return lambda: guard.__exit__(None, None, None)


class _Guards(Undo):
    """C++ guards around a block. An interrupt leaves none of them on."""

    def __init__(self, *kinds: Callable[[], Any]) -> None:
        self._kinds = kinds
        self._entered: list[Any] = []
        super().__init__(functools.partial(_leave, self._entered))

    def __enter__(self) -> None:
        super().__enter__()
        for kind in self._kinds:
            self._entered.append(kind())
            self._entered[-1].__enter__()


def _leave(entered: list[Any]) -> None:
    while entered:
        entered[-1].__exit__(None, None, None)
        entered.pop()


def no_modes() -> AbstractContextManager[None]:
    """Within it, no dispatch mode, function mode or subclass sees an operation."""
    return _Guards(_C._DisableTorchDispatch, no_torch_function)


def bar_reads(storage: torch.UntypedStorage) -> None:
    """Makes it an error to take the address of a storage that is away, where torch can undo that.

    A kernel that is handed the null pointer would end the process, or its use of the card.
    PyTorch's own C++ takes no address above the dispatcher, except for DistributedDataParallel,
    which only compares those of gradients. So nothing is barred beside that.
    """
    if _CAN_BAR and not (_HAS_DISTRIBUTED and torch.distributed.is_initialized()):
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, _BARRED)


def bar_reads_for_good(storage: torch.UntypedStorage, why: str) -> None:
    _C._set_storage_data_ptr_access_error_msg(storage._cdata, why)


def allow_reads(storage: torch.UntypedStorage) -> None:
    if _CAN_BAR:
        _C._clear_storage_data_ptr_access_error_msg(storage._cdata)


def hand_over(empty: torch.UntypedStorage, source: torch.UntypedStorage) -> bool:
    """Moves the memory itself into an empty storage. False on a torch that cannot."""
    if not (CAN_HAND_OVER and source.resizable()):
        return False
    if source.device != empty.device:  # a kernel may leave its private seed on the host
        return False
    allow_reads(empty)
    swap: Any = getattr(empty, "_swap_data_ptr_", None)
    swap(source)
    return True


def kernel_of(operator: Any) -> Callable[..., Any]:
    """The operator without its wrapper in Python."""
    kernel: Callable[..., Any] = operator._op
    return kernel


def alias(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    """A tensor of that form on the storage, which may be too small for it."""
    made = tensor_on(storage, like.shape, like.stride(), int(like.storage_offset()), like.dtype)
    _C._set_conj(made, like.is_conj())
    _C._set_neg(made, like.is_neg())
    return made


def tensor_on(
    storage: torch.UntypedStorage,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    dtype: torch.dtype,
) -> Tensor:
    start = torch.empty(0, dtype=dtype, device=storage.device)
    was_barred = _CAN_BAR and _C._storage_throw_on_immutable_data_ptr(storage._cdata)
    try:
        if was_barred:  # `set_` looks at the address, and reads nothing there
            allow_reads(storage)
        start.set_(storage, offset, (0,), (1,))
    finally:
        if was_barred:
            bar_reads(storage)
    return restrided(start, tuple(size), tuple(stride), 0)


def tensor_without_memory(
    size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """On an empty storage of its own."""
    return restrided(torch.empty(0, dtype=dtype, device=device), size, stride, 0)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's, which stands for zeros and has no memory."""
    return bool(tensor._is_zerotensor())


def fills_its_storage(tensor: Tensor) -> bool:
    """Whether its entries lie side by side from the storage's start, in any order."""
    is_dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
    return bool(is_dense) and not tensor.storage_offset()


def fake_mode() -> Any:
    """Unlike meta tensors, its tensors know their device, on which results' strides depend."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False)


@contextmanager
def faking(mode: Any) -> Iterator[None]:
    """A call that is wrong is not logged, since it is then made for real and raises there."""
    logger = logging.getLogger(type(mode).__module__)
    with (
        Replaced([(vars(logger), "disabled", True)]),
        _disable_current_modes(),
        # It may be asked for within `no_modes`, where its operators would run for real.
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Python, False),
        mode,
    ):
        yield


@contextmanager
def under_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """For a mode's own handler, within which it is otherwise off."""
    _push_mode(mode)
    try:
        yield
    finally:
        remove_dispatch_mode(mode)


def below_autograd() -> AbstractContextManager[None]:
    """Within it, operators go straight to their kernels, as they do from a mode's handler."""
    above = _C._DisableAutocast, _C._DisableFuncTorch, _C._AutoDispatchBelowADInplaceOrView
    return _Guards(_C._DisableTorchDispatch, no_torch_function, *above, torch.no_grad)


def current_stream(card: torch.device) -> int:
    return int(_C._cuda_getCurrentRawStream(card.index))


def clear_cuda_error() -> None:
    """CUDA keeps a failed call's error, and torch raises it after the next kernel. This is one."""
    with suppress(RuntimeError):
        torch.cuda._sleep(0)


def in_optimizer_step(frame: FrameType | None) -> bool:
    """Whether that frame is within the wrapper that torch puts around each optimizer's `step`."""
    home = vars(sys.modules["torch.optim.optimizer"])
    while frame and not (frame.f_globals is home and frame.f_code.co_name == "wrapper"):
        frame = frame.f_back
    return frame is not None


def compiler_entry() -> tuple[Any, str] | None:
    """The function that each call of compiled code asks what to do, once there may be any."""
    home = sys.modules.get("torch._dynamo.eval_frame")
    return (home, "_callback_from_stance") if hasattr(home, "_callback_from_stance") else None


def hidden_from_the_compiler(function: _F, with_callees: bool = True) -> _F:
    """Dynamo then compiles no frame of this function, though it may still inline it."""
    frames = _C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):  # a release on which the engine never starts
        return function
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if with_callees else default)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def run_eagerly() -> None:
    """In place of Dynamo's callback. Under `fullgraph`, it raises unless it has counted a frame."""
    count = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if count and count(-1) >= 0:
        count(1)


def is_compiling_a_branch() -> bool:
    """`torch.cond` and its kin need Dynamo to capture their functions, and then run no graph."""
    utils = sys.modules.get("torch._higher_order_ops.utils")
    return bool(getattr(utils, "_in_hop_compile", bool)())


def import_inductors_entry() -> None:
    """Ahead of the first compilation, which would run its graph at once."""
    importlib.import_module("torch._inductor.output_code")


def inductor_entry() -> tuple[Any, str] | None:
    """The method through which each of Inductor's graphs is run, once there may be any."""
    home = sys.modules.get("torch._inductor.output_code")
    return (home.CompiledFxGraph, "__call__") if home and hasattr(home, "CompiledFxGraph") else None


def generated_names(graph: Any) -> dict[str, Any] | None:
    """The globals of the Python that Inductor has written for it.

    None where that is not what runs: under CUDA graphs, and with a wrapper in C++.
    """
    module = sys.modules.get(f"torch._inductor.runtime.compile_tasks.{graph.cache_key}")
    options = graph.fx_kwargs
    if module is None or options.get("cudagraphs") or options.get("cpp_wrapper"):
        return None
    return vars(module)


def is_accumulating_a_gradient() -> bool:
    """Whether a backward is at a leaf, where DistributedDataParallel has its hooks."""
    return type(_C._current_autograd_node()).__name__ == "AccumulateGrad"


def is_called_by_autograd() -> bool:
    """Whether the operator in hand comes from autograd's C++, and not from a hook or a Function."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("jupyter_gpu.fitting."):
        frame = frame.f_back
    # On a device's thread there is no frame at all.
    return in_backward() and (frame is None or frame.f_code.co_name == autograd_entry()[1])


def at_the_backwards_end(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def work_of(future: torch.futures.Future[Any]) -> Any:
    """What a collective's operator returns, for work that is done once the future is."""
    return _C._distributed_c10d._create_work_from_future(future).boxed()


def wait_for_work(work: Any) -> None:
    _C._distributed_c10d.Work.unbox(work).wait()


def as_plain_tensors() -> AbstractContextManager[None]:
    """Within it, tensor subclasses do not get their `__torch_function__` called."""
    return _Guards(_C.DisableTorchFunctionSubclass)


@functools.cache
def describe(operator: Any) -> tuple[str, tuple[str, ...], tuple[str, ...], dict[str, Any]]:
    """An operator's name, its arguments' names, those that it writes to, and the defaults."""
    arguments = operator._schema.arguments
    return (
        operator._schema.name,
        tuple(a.name for a in arguments),
        tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write),
        {a.name: a.default_value for a in arguments if a.has_default_value()},
    )


def types_returned(operator: Any) -> list[str]:
    return [str(result.type) for result in operator._schema.returns]


def run_kernel(operator: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Past the dispatch modes, which then see the operators that the kernel itself calls."""
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, device.type.upper()))
    return operator.redispatch(keys, *args, **kwargs)


def attention_backend(*args: Any, without_cudnn: bool = False, **options: Any) -> int:
    """The `SDPBackend` that `scaled_dot_product_attention` would choose. -1 if there is none."""
    with ATTENTION_FLAGS:
        has_cudnn = _C._get_cudnn_sdp_enabled()
        try:
            _C._set_sdp_use_cudnn(has_cudnn and not without_cudnn)
            with no_modes():
                return int(torch._fused_sdp_choice(*args, **options))
        except RuntimeError:
            return -1
        finally:
            _C._set_sdp_use_cudnn(has_cudnn)


@contextmanager
def with_autograd() -> Iterator[None]:
    """For a kernel that takes a gradient itself. Autograd is otherwise off below the dispatcher."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _C._DisableAutocast(),
        _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False),
        torch.autograd.set_multithreading_enabled(False),
        # The graph is used up at once, so no checkpoint around it is to see it.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def once_cuda_has_started(action: Callable[[], object]) -> None:
    torch.cuda._lazy_call(action)


def has_the_rest() -> bool:
    """Whether those are there that cannot be tried out without an effect."""
    names = "_set_storage_data_ptr_access_error_msg", "_SetExcludeDispatchKeyGuard"
    of_cuda = all(hasattr(torch.cuda, name) for name in ("_lazy_call", "_sleep"))
    return of_cuda and all(hasattr(_C, name) for name in names)

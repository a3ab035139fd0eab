"""Every private PyTorch API that this package uses. `self_test.py` tries them out."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from operator import attrgetter
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

from jupyter_gpu.patching import Undo

__all__ = ["TorchDispatchMode"]

Node = Any  # a node of the autograd graph; the classes share no public base
_T = TypeVar("_T", bound=Tensor)
_C: Any = torch._C
_RENUMBERED = "jupyter_gpu.sequence_number"
_CAN_BAR = hasattr(_C, "_clear_storage_data_ptr_access_error_msg") and hasattr(
    _C, "_storage_throw_on_immutable_data_ptr"
)
_BARRED = (
    "%%fitbatch has moved this tensor to host memory, and native code has read it past PyTorch's "
    "dispatcher. Call that code from a torch.autograd.Function or a torch.library operator."
)

_version = attrgetter("_version")
children_of = attrgetter("_modules")
parameters_of = attrgetter("_parameters")
buffers_of = attrgetter("_buffers")
hooks_of = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
SET_GRAD_MODE = _C._set_grad_enabled
no_torch_function = _C.DisableTorchFunction
is_multithreaded = _C._is_multithreading_enabled
# Where every spelling of these ends up, as a module and a name.
EINSUM, PAD_PACKED = (torch._VF, "einsum"), (torch._VF, "_pad_packed_sequence")
CHILDREN_KEY, TENSOR_KEYS = "_modules", ("_parameters", "_buffers")
MODULE_KEYS = frozenset(vars(nn.Module()))


def global_hooks() -> tuple[dict[int, Any], ...]:
    home = nn.modules.module
    return (
        home._global_forward_hooks,
        home._global_forward_pre_hooks,
        home._global_backward_hooks,
        home._global_backward_pre_hooks,
    )


def keeps_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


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


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def parts_of_sparse(tensor: Tensor) -> list[Tensor]:
    """The indices and the values of a COO tensor, coalesced or not."""
    return [tensor._indices(), tensor._values()]


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """A flat copy of tensors that share a device and a dtype."""
    if tensors[0].ndim == 1 and len(set(map(Tensor.dim, tensors))) == 1:
        return torch.cat(tuple(tensors)).detach()
    flat: Tensor = _C._nn.flatten_dense_tensors(tensors).detach()
    return flat.clone() if len(tensors) == 1 else flat


def take_apart(flat: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    """The views of a concatenation that have the shapes of its tensors."""
    return list(_C._nn.unflatten_dense_tensors(flat, likes))


def foreach(name: str, tensors: Sequence[Tensor], operand: Any) -> Any:
    """One of PyTorch's operators over lists, which on CUDA are a single kernel."""
    return getattr(torch, f"_foreach_{name}")(tensors, operand) if tensors else ()


def is_extension(function: Any) -> bool:
    """Whether it is one of `torch.ops` that a library or the user has added."""
    return isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket) and (
        not str(function).startswith("aten.")
    )


def any_autocast() -> bool:
    return bool(_C._is_any_autocast_enabled())


def default_device_is_set() -> bool:
    return any(_sets_device(_C._get_function_stack_at(i)) for i in range(mode_count()))


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return int(_C._autograd._get_sequence_nr())


def sequence_number(node: Node) -> int:
    return int(node.metadata.get(_RENUMBERED) or node._sequence_nr())


def renumber(node: Node) -> None:
    """For `sequence_number` alone, gives it the number of this thread's next node."""
    node.metadata[_RENUMBERED] = next_sequence_number()


def is_python_function(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def outputs_of(node: Node) -> list[tuple[Sequence[int], torch.dtype]]:
    """The shape and dtype of each tensor that the node's forward made."""
    return [(made.shape, made.dtype) for made in node._input_metadata if not made.is_nested_tensor]


def backward_keeps_graph() -> bool:
    return bool(_C._autograd._get_current_graph_task_keep_graph())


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


def trace_check() -> tuple[Any, str]:
    """The function with which `torch.jit.trace` compares two traces."""
    return torch.jit._trace, "_check_trace"


def in_selective_checkpoint() -> bool:
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)


def has_hooks(node: Node) -> bool:
    """Whether Python hooks sit on the node. Handles of one node share a dictionary."""
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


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


def replace_saved(node: Node, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Any]) -> None:
    """Hands the node's saved tensors to `pack`, except those that are freed or packed already.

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
        if not (isinstance(value, Tensor) and value.is_cpu and not value.dim()):
            with suppress(RuntimeError, AttributeError):
                saved.register_hooks(safe_pack, lambda x: unpack(x[1]) if x[0] else x[1])


def checkpoint_start() -> tuple[type, str]:
    """The method that is handed, as its first argument, what a checkpoint is to run again."""
    return sys.modules["torch.utils.checkpoint"]._CheckpointFrame, "__init__"


def empty_checkpoints(
    is_doomed: Callable[[int], bool], note: Callable[[Tensor], None], fail: Callable[..., Any]
) -> None:
    """Frees what torch.utils.checkpoint keeps off the graph, by its inputs' sequence numbers."""
    kind = getattr(sys.modules.get("torch.utils.checkpoint"), "_CheckpointFrame", None)
    for frame in gc.get_referrers(kind) if kind else ():
        if type(frame) is not kind:
            continue
        saver = getattr(frame, "input_saver", None)  # in older releases
        inputs = [] if saver is None else [saver]
        for saved in getattr(frame, "saved_args", ()):
            if isinstance(saved, _C._autograd.SavedTensor):
                with suppress(RuntimeError):
                    inputs.append(saved.unpack())
        if any(x.grad_fn and is_doomed(sequence_number(x.grad_fn)) for x in inputs):
            for tensor in (*inputs, *(t for d in frame.recomputed.values() for t in d.values())):
                note(tensor)
            if saver is not None:
                replace_saved(saver.grad_fn, note, fail)
            frame.saved_args, frame.recompute_fn = [], fail
            frame.recomputed.clear()
            frame.is_recomputed.clear()


@functools.cache
def function_entry() -> tuple[type, Callable[[None, type], Any]]:
    """The class whose `apply` every autograd.Function reaches, and what binds the real one.

    Where `Function.apply` is written in Python, an earlier `f = F.apply` gets there too.
    """
    real, public = vars(_C._FunctionBase)["apply"], torch.autograd.Function
    direct = vars(public).get("apply") is real
    return public if direct else torch.autograd.function._SingleLevelFunction, real.__get__


def function_backwards() -> list[tuple[type, str]]:
    """The methods through which autograd enters the backward of any autograd.Function."""
    base = torch.autograd.function.BackwardCFunction
    return [(base, name) for name in ("apply", "apply_boxed") if hasattr(base, name)]


def is_checkpoint(kind: type) -> bool:
    """For an autograd.Function or its node: whether it is torch's or this package's own.

    Those run whole blocks of ordinary operators, and take no address.
    """
    home = getattr(kind, "_forward_cls", kind).__module__
    return home.startswith(("torch.utils.checkpoint", "jupyter_gpu."))


def mode_count() -> int:
    return int(_C._len_torch_function_stack())


def _sets_device(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"


def insert_mode(mode: TorchFunctionMode) -> None:
    """Puts the mode below the user's own, so that their `with` blocks pop what they pushed."""
    if not _C._len_torch_function_stack():
        _C._push_on_torch_function_stack(mode)
        return
    stack = [_C._pop_torch_function_stack() for _ in range(mode_count())][::-1]
    stack = [other for other in stack if other is not mode]
    # `set_default_device` wants its mode lowest. `with torch.device(...)` pops whatever is on top.
    is_default = bool(stack) and _sets_device(stack[0]) and hasattr(stack[0], "old_device")
    stack.insert(int(is_default), mode)
    for other in stack:
        _C._push_on_torch_function_stack(other)


def remove_mode(mode: TorchFunctionMode) -> None:
    above = []
    while _C._len_torch_function_stack() and (top := _C._pop_torch_function_stack()) is not mode:
        above.append(top)
    for other in reversed(above):
        _C._push_on_torch_function_stack(other)


class DispatchMode(TorchDispatchMode):
    """It never runs beside compiled code, so it needs none of the compiler's costly wrapping."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def _pop_dispatch_modes() -> list[Any]:
    return [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())][::-1]


def insert_dispatch_mode(mode: TorchDispatchMode, lowest: bool = True) -> None:
    """Below the user's own, so that their `with` blocks pop what they pushed."""
    others = _pop_dispatch_modes() if lowest else []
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


def is_composite(operator: Any) -> bool:
    name, has = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not (_C._dispatch_has_kernel(name) and has(name, "CompositeImplicitAutograd")):
        return False
    return not any(has(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))


def decompose(mode: TorchDispatchMode, operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs a composite operator so that the mode sees those that it is made of."""
    _push_mode(mode)
    try:
        return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    finally:
        remove_dispatch_mode(mode)


def torch_function_restorer() -> Callable[[], object]:
    """What switches `__torch_function__` back to how it is now."""
    with (guard := no_torch_function()):
        return lambda: guard.__exit__(None, None, None)


@contextmanager
def no_modes() -> Iterator[None]:
    """Within it, no dispatch mode, function mode or subclass sees an operation."""
    with _C._DisableTorchDispatch(), no_torch_function():
        yield


def tensor_method(name: str) -> Any:
    """As it is without any patch."""
    return getattr(_C.TensorBase, name)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """Past any patch, so that a storage which is away stays away."""
    storage: torch.UntypedStorage = _C.TensorBase.untyped_storage(tensor)
    return storage


def bar_reads(storage: torch.UntypedStorage) -> None:
    """Makes it an error to take the address of a storage that is away, where torch can undo that.

    A kernel that is handed the null pointer would end the process, or its use of the card.
    PyTorch's own C++ takes no address above the dispatcher, except for DistributedDataParallel,
    which only compares those of gradients. So nothing is barred beside that.
    """
    if _CAN_BAR and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, _BARRED)


def allow_reads(storage: torch.UntypedStorage) -> None:
    if _CAN_BAR:
        _C._clear_storage_data_ptr_access_error_msg(storage._cdata)


def alias(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    """A tensor of that form on the storage, which may be too small for it."""
    start = torch.empty(0, dtype=like.dtype, device=storage.device)
    was_barred = _CAN_BAR and _C._storage_throw_on_immutable_data_ptr(storage._cdata)
    try:
        if was_barred:  # `set_` looks at the address, and reads nothing there
            allow_reads(storage)
        start.set_(storage, like.storage_offset(), (0,), (1,))
    finally:
        if was_barred:
            bar_reads(storage)
    made: Tensor = torch.ops.aten._reshape_alias(start, like.shape, like.stride())
    return made


def current_stream(card: torch.device) -> int:
    return int(_C._cuda_getCurrentRawStream(card.index))


def clear_cuda_error() -> None:
    """CUDA keeps a failed call's error, and torch raises it after the next kernel. This is one."""
    with suppress(RuntimeError):
        torch.cuda._sleep(0)


def is_default_generator(generator: torch.Generator) -> bool:
    """By the C++ object, since an operator's argument may be another Python object for it."""
    defaults = torch.default_generator, *torch.cuda.default_generators
    return any(generator._cdata == default._cdata for default in defaults)  # type: ignore[attr-defined]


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


class _Plain(Undo):
    def __init__(self) -> None:
        guard = self._guard = _C.DisableTorchFunctionSubclass()
        super().__init__(lambda: guard.__exit__(None, None, None))

    def __enter__(self) -> None:
        super().__enter__()
        self._guard.__enter__()


def as_plain_tensors() -> AbstractContextManager[None]:
    """Within it, tensor subclasses do not get their `__torch_function__` called."""
    return _Plain()


def subclasses_are_on() -> bool:
    return bool(_C._is_torch_function_enabled())


def with_subclasses() -> AbstractContextManager[None]:
    """The backward of a subclass's loss runs within `as_plain_tensors`, and a replay must not."""
    return nullcontext() if subclasses_are_on() else _C._EnableTorchFunction()


def tensor_without_data(kind: type[_T], like: Tensor, device: torch.device, grad: bool) -> _T:
    make: Any = Tensor._make_wrapper_subclass
    made: _T = make(
        kind, like.shape, strides=like.stride(), dtype=like.dtype, device=device, requires_grad=grad
    )
    return made


def become(placeholder: Tensor, real: Tensor) -> bool:
    """Turns the placeholder object into `real`, for everyone who holds it. `real` is spent."""
    try:
        with as_plain_tensors():
            if placeholder._use_count() > 1:  # type: ignore[attr-defined]
                return False
            _C._swap_tensor_impl(placeholder, real)
            placeholder._backward_hooks = None  # these hang on the object, and would stay with it
    except RuntimeError:
        return False
    placeholder.__class__, real.__class__ = real.__class__, placeholder.__class__
    placeholder.__dict__, real.__dict__ = real.__dict__, placeholder.__dict__
    return True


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


def run_kernel(operator: Any, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    """Past the dispatch modes, which then see the operators that the kernel itself calls."""
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, device.type.upper()))
    return operator.redispatch(keys, *args, **kwargs)


def has_fused_attention(*args: Any, **options: Any) -> bool:
    """For the arguments of `scaled_dot_product_attention`, as autocast will hand them on."""
    kind = args[0].device.type
    with no_modes(), torch.no_grad():
        if torch.is_autocast_enabled(kind) and args[0].dtype != torch.float64:
            cast = torch.get_autocast_dtype(kind)
            args = tuple(
                x.to(cast) if torch.is_tensor(x) and x.is_floating_point() else x for x in args
            )
        return kind not in ("cpu", "cuda") or torch._fused_sdp_choice(*args, **options) > 0


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def uncompiled_module(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def once_cuda_has_started(action: Callable[[], object]) -> None:
    torch.cuda._lazy_call(action)


def collectives_so_far() -> int:
    """A count that rises with each collective of the default process group."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    group: Any = torch.distributed.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # a backend that does not count
        return 0


def has_the_rest() -> bool:
    """Whether those are there that cannot be tried out without an effect."""
    names = "_swap_tensor_impl", "DisableTorchFunctionSubclass"
    of_cuda = all(hasattr(torch.cuda, name) for name in ("_lazy_call", "_sleep"))
    return of_cuda and all(hasattr(_C, name) for name in names)

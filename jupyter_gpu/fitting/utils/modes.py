"""Switches autograd, autocast and the compiler for a while. An interrupt leaves none switched."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Patched, Replaced, Undo


class _Switched(Undo):
    def __init__(self, put: Callable[[bool], object], before: bool, value: bool) -> None:
        super().__init__(lambda: put(before))
        self._put, self._value = put, value

    def __enter__(self) -> None:
        super().__enter__()
        self._put(self._value)


def grad(enabled: bool) -> Undo:
    return _Switched(torch.set_grad_enabled, torch.is_grad_enabled(), enabled)


def one_thread() -> Undo:
    """Two device threads must not replay at once: both would set the generators."""
    return _Switched(torch.autograd.set_multithreading_enabled, internals.is_multithreaded(), False)


def inference(enabled: bool) -> AbstractContextManager[Any]:
    same = torch.is_inference_mode_enabled() == enabled
    return nullcontext() if same else torch.inference_mode(enabled)


def own_graph() -> torch.autograd.graph.saved_tensors_hooks:
    """For a graph that is used up at once, which no checkpoint or trace around it is to see."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class Settings(NamedTuple):
    """Grad mode, autocast and the default device."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    device: torch.device | None = None

    @staticmethod
    def now() -> Settings:
        casts, placed = internals.any_autocast(), internals.default_device_is_set()
        if not (casts or placed or _MPS):
            return _USUAL[torch.is_grad_enabled()]
        return Settings(
            torch.is_grad_enabled(), _autocast(), torch.get_default_device() if placed else None
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Autocast's cache is off: a cast kept from one run would tie the next one to its graph."""
        before = torch.is_grad_enabled(), _autocast(), torch.is_autocast_cache_enabled()
        placed: AbstractContextManager[Any] = self.device or nullcontext()
        recording = inference(False) if self.grad else nullcontext()
        with Undo(lambda: _set(*before)), placed, recording:
            _set(self.grad, self.autocast, False)
            yield


def _autocast() -> tuple[tuple[str, torch.dtype], ...]:
    names = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return tuple([(name, torch.get_autocast_dtype(name)) for name in names])


def _set(grad: bool, autocast: tuple[tuple[str, torch.dtype], ...], cache: bool) -> None:
    torch.set_grad_enabled(grad)
    torch.set_autocast_cache_enabled(cache)
    dtypes = dict(autocast)
    for name in _AUTOCAST_DEVICES:
        torch.set_autocast_enabled(name, name in dtypes)
        if name in dtypes:
            torch.set_autocast_dtype(name, dtypes[name])


_USUAL = Settings(False), Settings(True)
_MPS = torch.backends.mps.is_available()  # the quick test for autocast overlooks this device
_AUTOCAST_DEVICES = tuple(
    name for name in ("cpu", "cuda", "xpu", "mps") if torch.amp.is_autocast_available(name)
)


def without_reentry() -> Undo:
    """Within it, reentrant checkpoints, which hide their weights from the graph, are ordinary."""
    kind: Any = torch.utils.checkpoint.CheckpointFunction
    real = kind.apply

    def apply(function: Callable[..., Any], keep_draws: bool, *args: Any) -> Any:
        if not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
            return real(function, keep_draws, *args)
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keep_draws)

    stand_in = SimpleNamespace(apply=apply)
    return Replaced([(vars(torch.utils.checkpoint), "CheckpointFunction", stand_in)])


@contextmanager
def also_when_recomputed(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Enters the context now, and around the second run of each checkpoint within it."""
    owner, name = internals.checkpoint_start()
    real = getattr(owner, name)

    def start(frame: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def again(*inputs: Any) -> Any:
            with context():
                return function(*inputs)

        return real(frame, again, *args, **kwargs)

    with Patched([(owner, name, start)]), without_reentry(), context():
        yield


@contextmanager
def _eager() -> Iterator[None]:
    stances: list[Any] = []
    with Undo(lambda: stances and stances[0].__exit__(None, None, None)):
        stances.append(torch.compiler.set_stance("force_eager"))  # takes effect at once
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code cannot be looked into, and would be compiled again for each size.

    Any forward may call a compiled function, which a dispatch mode would disable for good.
    """
    return _eager() if internals.compiler_is_loaded() else nullcontext()

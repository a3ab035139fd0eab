"""Tries out the private APIs of `internals.py`, which any release of PyTorch may change."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Undo

_OLDEST = "2.10"  # the first in which what a node has saved can be read without unpacking it


def _leaf() -> torch.Tensor:
    return torch.ones(2, device="cpu", requires_grad=True)


def _numbers() -> bool:
    number = internals.next_sequence_number()
    return number == internals.sequence_number(_leaf().exp().grad_fn)


def _versions() -> bool:
    tensor = _leaf().detach()
    has_risen = internals.version(tensor) < internals.version(tensor.add_(1))
    return has_risen and internals.base_of(tensor[0]) is tensor


def _saved() -> bool:
    result = _leaf().exp()
    node: internals.Node = result.grad_fn
    if len(list(internals.peek_saved(node))) != 1:
        return False
    internals.replace_saved(node, lambda _: None, lambda _: torch.zeros_like(result))
    return not node(torch.ones_like(result)).any()


def _dispatching() -> bool:
    seen = []

    class Seeing(internals.DispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
            seen.append(func)
            return func(*args, **(kw or {}))

    values, mode = _leaf().detach(), Seeing()
    with Undo(lambda: internals.remove_dispatch_mode(mode)):
        internals.insert_dispatch_mode(mode)
        internals.refresh_dispatch_keys()
        values.neg()
        with internals.below_autograd():
            values.abs()
    return seen == [torch.ops.aten.neg.default]


def _pending() -> bool:
    """A tensor without memory, and a view of it, have their data once the storage is filled."""
    tensor = internals.tensor_without_memory((2,), (1,), torch.uint8, torch.device("cpu"))
    storage = internals.storage_of(tensor)
    view = internals.tensor_on(storage, (1,), (1,), 1, torch.uint8)
    was_empty = not storage.nbytes()
    storage.resize_(2).fill_(7)
    return was_empty and view.tolist() == [7]


def _functions() -> bool:
    """A Function's `ctx` is made before its forward is looked up."""

    class Chosen(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: None)

    def choose(ctx: Any) -> None:
        chosen: Any = internals.function_of(type(ctx))
        chosen.forward = staticmethod(lambda ctx, x: x)

    internals.context_of(Chosen).__init__ = choose
    return Chosen.apply(1) == 1  # type: ignore[no-any-return]


def _others() -> bool:
    module = torch.nn.Linear(1, 1, device="meta")
    internals.any_autocast()
    internals.global_hooks()
    internals.global_settings()
    for entry in (
        internals.trace_check(),
        internals.checkpoint_check(),
        internals.autograd_entry(),
    ):
        getattr(*entry)
    is_at_work = internals.in_transform() or internals.is_symbolic() or internals.in_backward()
    return (
        not (
            is_at_work or internals.is_accumulating_a_gradient() or any(internals.hooks_of(module))
        )
        and internals.describe(torch.ops.aten.add_.Tensor)[2] == ("self",)
        and internals.has_the_rest()
    )


@functools.cache
def fault() -> str | None:
    """What this PyTorch does differently, or None if the private APIs behave.

    No backward is tried, since after one CUDA_VISIBLE_DEVICES would have no effect.
    """
    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes, hooks or traces
        return thread.submit(_fault).result()


def unsupported(fault: str) -> str:
    if torch.__version__ < _OLDEST:
        fault = f"it takes {_OLDEST} or newer"
    return f"PyTorch {torch.__version__} is not supported ({fault})."


def _fault() -> str | None:
    for check in (_numbers, _versions, _saved, _dispatching, _pending, _functions, _others):
        name = check.__name__.lstrip("_")
        try:
            if not check():
                return f"the check of {name} gave a wrong answer"
        except torch.OutOfMemoryError:
            raise  # says nothing about the APIs, and must not be cached
        except Exception as error:
            return f"the check of {name} raised {error!r}"
    return None

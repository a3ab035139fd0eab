"""Tries out the private APIs of `internals.py`, which any release of PyTorch may change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.internals import Node
from jupyter_gpu.patching import Undo

_OLDEST = "2.10"  # the first in which what a node has saved can be read without unpacking it


def _checks(backward: bool) -> list[Callable[[], bool]]:
    leaf = torch.ones(2, device="cpu", requires_grad=True)

    def numbers() -> bool:
        number, node = internals.next_sequence_number(), leaf.exp().grad_fn
        return number == internals.sequence_number(node) and len(internals.outputs_of(node)) == 1

    def versions() -> bool:
        tensor = leaf.detach().clone()
        return (
            internals.version(tensor) < internals.version(tensor.add_(1))
            and internals.base_of(tensor[0]) is tensor
        )

    def saved() -> bool:
        result = leaf.exp()
        if len(list(internals.peek_saved(result.grad_fn))) != 1:
            return False
        internals.replace_saved(result.grad_fn, lambda _: None, lambda _: torch.zeros_like(leaf))
        node: Node = result.grad_fn
        return not node(torch.ones_like(leaf)).any()

    def hooks() -> bool:
        node: Node = leaf.exp().grad_fn
        before = internals.has_hooks(node)
        with node.register_hook(lambda *_: None), leaf.register_hook(torch.zeros_like):
            captured = torch.autograd.grad(leaf.sum(), leaf)[0]
            muted = bool(internals.gradient_hooks(leaf)) and not bool(captured.any())
            return not before and internals.has_hooks(node) and muted

    def modes() -> bool:
        mode, count = TorchFunctionMode(), internals.mode_count()
        internals.insert_mode(mode)
        raised = internals.mode_count()
        internals.remove_mode(mode)
        return raised - 1 == count == internals.mode_count()

    def dispatching() -> bool:
        seen = []

        class Seeing(internals.DispatchMode):
            def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kw: Any = None) -> Any:
                seen.append(func)
                return func(*args, **(kw or {}))

        values, mode = leaf.detach(), Seeing()
        with Undo(lambda: internals.remove_dispatch_mode(mode)):
            internals.insert_dispatch_mode(mode)
            internals.refresh_dispatch_keys()
            values.neg()
            with internals.no_modes():
                hollow = internals.alias(internals.storage_of(values.new_empty(0)), values[1:])
        return seen == [torch.ops.aten.neg.default] and not internals.storage_of(hollow).nbytes()

    def kept_graph() -> bool:
        seen = []
        with leaf.register_hook(lambda _: seen.append(internals.backward_keeps_graph())):
            for keep in (True, False):
                torch.autograd.grad(leaf.sum(), leaf, retain_graph=keep)
        return seen == [True, False]

    def lookups() -> bool:
        result, sparse = leaf.exp(), torch.ones(2, device="cpu").to_sparse()
        doubled = internals.run_kernel(
            torch.ops.aten.add.Tensor, leaf.device, leaf.detach(), leaf.detach()
        )
        return (
            len(list(internals.saved_by(result.grad_fn))) == 1
            and internals.parts_of_sparse(sparse)[1].tolist() == [1, 1]
            and doubled.tolist() == [2, 2]
            and {internals.CHILDREN_KEY, *internals.TENSOR_KEYS} <= internals.MODULE_KEYS
        )

    def lists() -> bool:
        parts = internals.take_apart(
            flat := internals.concatenate([leaf, leaf[0]]), [leaf, leaf[0]]
        )
        internals.foreach("add_", parts, internals.foreach("mul", parts, 2))
        return flat.tolist() == [3, 3, 3] and not internals.is_extension(torch.ops.aten.add)

    def others() -> bool:
        module = nn.Linear(1, 1, device="meta")
        (
            internals.any_autocast(),
            internals.in_transform(),
            internals.is_symbolic(),
            getattr(*internals.trace_check()),
            internals.in_backward(),
            internals.global_hooks(),
            internals.hooks_of(module),
            internals.buffers_of(module),
        )
        return (
            len(internals.parameters_of(module)) == len(internals.concatenate([leaf.detach()]))
            and internals.describe(torch.ops.aten.add_.Tensor)[2] == ("self",)
            and issubclass(torch.autograd.Function, internals.function_entry()[0])
            and internals.has_the_rest()
        )

    forward = [numbers, versions, saved, modes, dispatching, lookups, lists, others]
    return [hooks, kept_graph] if backward else forward


@functools.cache
def of_forward() -> str | None:
    """What this PyTorch does differently, or None if the private APIs behave."""
    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes, hooks or traces
        return thread.submit(_fault, backward=False).result()


@functools.cache
def of_backward() -> str | None:
    """The rest, for when a call is first split.

    Any backward asks CUDA for its devices, and after that CUDA_VISIBLE_DEVICES has no effect.
    """
    return _fault(backward=True)


def unsupported(fault: str) -> str:
    if torch.__version__ < _OLDEST:
        fault = f"it takes {_OLDEST} or newer"
    return f"PyTorch {torch.__version__} is not supported ({fault})."


def _fault(backward: bool) -> str | None:
    with torch.inference_mode(False), torch.enable_grad():
        for check in _checks(backward):
            name = check.__name__
            try:
                if not check():
                    return f"the check of {name} gave a wrong answer"
            except torch.OutOfMemoryError:
                raise  # says nothing about the APIs, and must not be cached
            except Exception as error:
                return f"the check of {name} raised {error!r}"
    return None

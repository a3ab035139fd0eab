"""Chooses the blocks of a model, and routes their calls through the engine."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from jupyter_gpu.fitting.capture import anatomy_of
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Replaced

RunModule = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def layers(module: nn.Module) -> int:
    return sum(map(layers, module.children())) or 1


def block_size(module: nn.Module) -> float:
    """With blocks of about the root of all layers, the inputs kept and one block weigh alike."""
    return 1.5 * math.sqrt(layers(module))


def is_hooked(module: nn.Module) -> bool:
    anatomy = anatomy_of(module)
    return anatomy.has_own_hooks() or anatomy.runs_once()


def has_stateful_forward(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether an object stands in for a forward within it, as a cache of results may."""
    forwards = [forward, *(vars(inner).get("forward", forward) for inner in module.modules())]
    return not all(isinstance(x, FunctionType | MethodType | functools.partial) for x in forwards)


def works_in_place(module: nn.Module) -> bool:
    if isinstance(module, nn.Sequential) and len(module) and works_in_place(module[0]):
        return True
    return getattr(module, "inplace", False) is True or anatomy_of(module).changes_inputs


def is_plain_sequence(module: nn.Module) -> bool:
    method = vars(module).get("forward", type(module).forward)
    return getattr(method, "__func__", method) is nn.Sequential.forward


def grouped(sequence: nn.Module, size: float) -> list[nn.Module]:
    """A Sequential's steps, with runs of small ones put together."""
    groups = anatomy_of(sequence).groups
    runs: list[list[nn.Module]] = []
    filled = math.inf
    for step in internals.children_of(sequence).values():
        weight = math.inf if is_hooked(step) else layers(step)
        if filled < size + 2 and weight == 1 and works_in_place(step):
            filled += weight  # it must not be the first of a group
        elif math.inf in (filled, weight) or filled + weight > size or works_in_place(runs[-1][0]):
            runs.append([])
            filled = weight
        else:
            filled += weight
        runs[-1].append(step)
    return [
        run[0] if len(run) == 1 else groups.setdefault(tuple(map(id, run)), nn.Sequential(*run))
        for run in runs
    ]


def run_in_order(steps: list[nn.Module], input: Any) -> Any:
    for step in steps:
        input = step(input)
    return input


def overriding(
    root: nn.Module,
    size: float,
    choose: Callable[[nn.Module], bool],
    runner: RunModule,
    spare: float = 0,
) -> Replaced:
    """Within it, the outermost modules below `root` that are chosen run through `runner`.

    The last ones, up to `spare` layers, are left alone.
    """
    chosen: list[nn.Module] = []
    changes: dict[int, Any] = {}

    def override(module: nn.Module, forward: Callable[..., Any]) -> None:
        changes.setdefault(id(module), (vars(module), "forward", forward))

    def through_runner(module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return runner(module, forward, args, kwargs)

    def below(module: nn.Module) -> None:
        for child in _children(module, size, override):
            if isinstance(child, getattr(torch.jit, "ScriptModule", ())):
                continue
            callable_ = type(child).forward is not nn.Module.forward
            if callable_ and not anatomy_of(child).runs_once() and choose(child):
                chosen.append(child)
            else:
                below(child)

    below(root)
    while len(chosen) > 2 and (spare := spare - layers(chosen[-1])) >= 0:
        chosen.pop()
    for child in chosen:
        wrapped = functools.partial(through_runner, child, child.forward)
        override(child, functools.update_wrapper(wrapped, child.forward))
    return Replaced(list(changes.values()))


def _children(
    module: nn.Module, size: float, override: Callable[[nn.Module, Any], None]
) -> Iterator[nn.Module]:
    if is_plain_sequence(module):
        steps = grouped(module, size)
        if len(steps) > 1:
            override(module, functools.partial(run_in_order, steps))
            return iter(steps)
    return module.children()


def is_block(module: nn.Module, size: float) -> bool:
    keeps_more = layers(module) > 1 or anatomy_of(module).is_custom
    keeps_more = keeps_more or isinstance(module, nn.RNNBase | nn.MultiheadAttention)
    return keeps_more and layers(module) <= size and not works_in_place(module)

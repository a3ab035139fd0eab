"""Whole-cell retry: a copy on the host of the training state that a namespace holds."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting.utils import graph, host, pytree, rng
from jupyter_gpu.fitting.utils.rng import RngState

_DEEPEST = 3
_MOST_ITEMS = 200


def divisors(batch: int, largest: int | None) -> list[int]:
    """Largest first."""
    small = [size for size in range(1, math.isqrt(batch) + 1) if batch % size == 0]
    sizes = {*small, *(batch // size for size in small)}
    return sorted((size for size in sizes if size <= (largest or batch)), reverse=True)


def _is_scheduler(value: object) -> bool:
    return isinstance(value, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler)


def _stateful(namespace: Mapping[str, Any]) -> Iterator[Any]:
    """Also inside lists, dicts and objects such as a trainer."""
    waiting = [(value, 0) for name, value in namespace.items() if not _is_shells(name)]
    seen = set()
    while waiting:
        value, depth = waiting.pop()
        if id(value) in seen or isinstance(value, type | type(torch)):
            continue
        seen.add(id(value))
        kinds = (nn.Module, torch.optim.Optimizer, *rng.GENERATORS)
        if isinstance(value, kinds) or _is_scheduler(value) or (
            isinstance(value, Tensor) and value.requires_grad and graph.is_leaf(value)
        ):  # fmt: skip
            yield value
        if isinstance(value, Tensor) or depth == _DEEPEST:
            continue
        inner = value if isinstance(value, dict | list | tuple) else pytree.attributes_of(value)
        if len(inner) <= _MOST_ITEMS:
            items = list(inner.values() if isinstance(inner, dict) else inner)
            waiting += [(item, depth + 1) for item in items]


def _is_shells(name: str) -> bool:
    history = name.strip("_i").isdigit() or not name.strip("_i")
    return name in ("In", "Out", "get_ipython", "exit", "quit", "_oh", "_ih", "_dh") or (
        name.startswith("_") and (history or name.startswith("__"))
    )


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        self._values = host.copy(tensor) if host.is_dense(tensor) else tensor.detach().cpu().clone()

    def fetch(self) -> Tensor:
        return self._values.to(self._device, copy=True)

    def write_to(self, tensor: Tensor) -> None:
        same = (tensor.shape, tensor.dtype) == (self._values.shape, self._values.dtype)
        if same and host.is_dense(tensor) and not host.overlaps(tensor):
            host.overwrite(tensor, self._values)
        else:
            tensor.data = self.fetch()


def _copied(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """Containers are copied too, since an attempt may fill one that is empty now."""
    if isinstance(value, dict):
        made = copy.copy(value)
        for key, item in value.items():
            made[key] = _copied(item, leaf)
        return made
    if type(value) in (list, tuple, set):
        return type(value)(_copied(item, leaf) for item in value)
    return leaf(value)


def _offloaded(value: Any) -> Any:
    return _copied(value, lambda x: _Kept(x) if type(x) is Tensor else x)


def _fetched(value: Any) -> Any:
    return _copied(value, lambda x: x.fetch() if isinstance(x, _Kept) else x)


class SavedState:
    """What it takes to start a cell over: weights, optimizers, generators and counters."""

    def __init__(self, namespace: dict[str, Any], rebind: bool) -> None:
        """With `rebind`, names are put back too: counters, and models that the cell replaced."""
        self._namespace, self._names = namespace, set(namespace) if rebind else None
        self._steps: list[Callable[[], object]] = []
        self._tensors: dict[int, tuple[Tensor, _Kept, _Kept | None]] = {}
        found = list(_stateful(namespace))
        stateful = set(map(id, found))
        self._bindings = {
            name: value
            for name, value in namespace.items()
            if rebind and not _is_shells(name)
            if id(value) in stateful or type(value) in (int, float, bool)
        }
        for value in found:
            self._keep(value)
        cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        devices = {t.device for t, *_ in self._tensors.values() if not t.is_cpu}
        devices |= {torch.device("cuda", index) for index in cards}
        own = [value for value in found if isinstance(value, rng.GENERATORS)]
        self._steps.append(RngState(rng.generators(devices) + own).restore)
        if not torch.cuda.is_initialized():
            self._steps.append(_reseed_cuda)

    def _keep(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._keep_tensor(value)
        elif isinstance(value, nn.Module):
            for module in value.modules():
                self._keep_module(module)
        elif isinstance(value, torch.optim.Optimizer) and "state" in vars(value):
            self._keep_optimizer(value)
        elif _is_scheduler(value):
            attributes = _offloaded(vars(value))
            self._steps.append(lambda: _refill(vars(value), _fetched(attributes)))

    def _keep_tensor(self, tensor: Tensor) -> None:
        if (
            id(tensor) not in self._tensors
            and not nn.parameter.is_lazy(tensor)
            and not tensor.is_meta
        ):
            grad = graph.gradient_of(tensor)
            self._tensors[id(tensor)] = tensor, _Kept(tensor), None if grad is None else _Kept(grad)

    def _keep_module(self, module: nn.Module) -> None:
        buffers = dict(module.named_buffers(recurse=False))
        for tensor in (*module.parameters(recurse=False), *buffers.values()):
            self._keep_tensor(tensor)
        plain = {k: v for k, v in vars(module).items() if type(v) in (int, float, bool)}

        def restore() -> None:
            vars(module).update(plain)
            for name, buffer in buffers.items():
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)

        self._steps.append(restore)

    def _keep_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        groups = [(group, copy.copy(group["params"])) for group in optimizer.param_groups]
        options = [_offloaded({k: v for k, v in g.items() if k != "params"}) for g, _ in groups]
        state = [(weight, _offloaded(entries)) for weight, entries in optimizer.state.items()]
        for _, weights in groups:
            for weight in weights:
                self._keep_tensor(weight)

        def restore() -> None:
            optimizer.param_groups[:] = [group for group, _ in groups]
            for (group, weights), kept in zip(groups, options, strict=True):
                _refill(group, {"params": list(weights), **_fetched(kept)})
            optimizer.state.clear()
            optimizer.state.update((weight, _fetched(entries)) for weight, entries in state)

        self._steps.append(restore)

    def restore(self) -> None:
        if self._names is not None:
            for name in self._namespace.keys() - self._names:
                if not _is_shells(name):
                    del self._namespace[name]
            self._namespace.update(self._bindings)
        for tensor, values, grad in self._tensors.values():
            if graph.is_leaf(tensor):
                tensor.grad = None
            values.write_to(tensor)
            if grad is not None:
                tensor.grad = grad.fetch().to(tensor.device)
        for step in self._steps:
            step()


def _refill(target: dict[str, Any], contents: dict[str, Any]) -> None:
    target.clear()
    target.update(contents)


def _reseed_cuda() -> None:
    """CUDA started within the cell, so its generators began at their seeds."""
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(generator.initial_seed())

"""Which Functions and modules are said to keep samples apart, and their calls in recorded steps."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting import layers
from jupyter_gpu.fitting.recording import frozen
from jupyter_gpu.fitting.utils import cards, errors, internals, stand_ins
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.utils.pytree import tensors_in

_MOST_KINDS = 256  # of calls of one Function or module
# By the user's Function, the positions of the arguments that have the samples.
BY_THE_USER: weakref.WeakKeyDictionary[type, tuple[int, ...]] = weakref.WeakKeyDictionary()


def keeps_samples_apart(function: type[torch.autograd.Function], *positions: int) -> None:
    """Lets `%%fitbatch` call this Function on micro-batches, although it has native kernels.

    `positions` are those of the arguments of `apply` that have the samples along their first
    dimension, and 0 by default. Each result must have them there too.
    """
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise TypeError(f"expected a subclass of torch.autograd.Function, not {function!r:.80}")
    if not all(type(position) is int and position >= 0 for position in positions):
        raise ValueError(f"positions count the arguments of `apply` from 0, unlike {positions}")
    BY_THE_USER[function] = positions or (0,)


class DeclaredCalls:
    """Those of one cell. Each kind of call is tried out once."""

    def __init__(
        self, for_real: Callable[[Any], AbstractContextManager[None]], say: Callable[[str], None]
    ) -> None:
        """Within `for_real`, the tensors that it is given have their data, and operators run."""
        self._for_real = for_real
        self._say = say
        self._known: weakref.WeakKeyDictionary[Any, dict[Hashable, layers.RowWise | None]]
        self._known = weakref.WeakKeyDictionary()
        # A recorded call may outlive its module, and its entry above.
        self._latest: deque[layers.RowWise] = deque(maxlen=16 * _MOST_KINDS)
        self._doubted: set[type] = set()

    def call(self, real: Any, owner: Any, positions: tuple[int, ...], args: Any) -> Any:
        """Of `real(owner, *args)`, for a Function or a module. None if that has to be called."""
        is_a_module = isinstance(owner, nn.Module)
        if owner in self._doubted:
            return None
        if is_a_module and any(any(internals.hooks_of(m)) for m in [*owner.modules()][1:]):
            return None  # they would be called for each micro-batch
        given = {position: x for position, x in enumerate(args) if isinstance(x, Tensor)}
        inputs = [*given.values(), *(stand_ins.tensors_of(owner) if is_a_module else ())]
        lengths = {p: len(x) for p, x in given.items() if p in positions and x.dim()}
        rows = max(lengths.values(), default=0)
        # One row is broadcast over the samples.
        if rows < 2 or not {*lengths.values()} <= {1, rows} or not layers.are_plain(inputs):
            return None
        is_cut = [lengths.get(p) == rows for p in given] + [False] * (len(inputs) - len(given))
        blank = [None if position in given else x for position, x in enumerate(args)]
        device = cards.current().type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        try:
            shapes = tuple(map(_kind_of, inputs, is_cut))
            key = (
                is_a_module and stand_ins.state_of(owner),
                _frozen(blank),
                *given,
                shapes,
                autocast,
            )
        except TypeError:  # an argument that may change before the operator runs
            return None
        known = self._known.setdefault(owner, {})
        if key not in known:
            if len(known) > _MOST_KINDS:  # as where a number among the arguments has a schedule
                known.clear()
            function = _bound(real, owner, blank, list(given))
            new = layers.RowWise(function, is_cut, autocast, may_overwrite=owner not in BY_THE_USER)
            known[key] = new if self._passes(new, inputs, owner) else None
            self._latest.append(new)
        call = known[key]
        return None if call is None else call(inputs)

    def _passes(self, call: layers.RowWise, inputs: list[Tensor], owner: Any) -> bool:
        shared = [x for x, is_cut in zip(inputs, call.is_cut, strict=True) if not is_cut]
        try:
            with self._for_real(shared):
                call.try_out(inputs)
        except Exception as error:
            name = getattr(owner, "__name__", type(owner).__name__)
            log.debug("%s has failed its trial: %.200r", name, error)
            if not errors.is_oom(error) and owner in BY_THE_USER:
                is_known = isinstance(error, layers.NotRowWise)
                why = error if is_known else f"it fails on made-up samples ({error!r:.100})"
                self._doubted.add(owner)
                self._say(f"{name} runs on the whole batch after all, since {why}.")
            return False
        return True


def _frozen(arguments: list[Any]) -> Hashable:
    if any(isinstance(argument, list) for argument in arguments) or [*tensors_in(arguments)]:
        raise TypeError
    return tuple([x if isinstance(x, enum.Enum) else frozen(x) for x in arguments])


def _kind_of(tensor: Tensor, is_cut: bool) -> Hashable:
    shape = tensor.shape[1:] if is_cut else tensor.shape
    return shape, tensor.stride(), is_cut, tensor.dtype, tensor.device, tensor.requires_grad


def _bound(real: Any, owner: Any, blank: list[Any], slots: list[int]) -> Callable[..., Any]:
    """A function of the call's tensors alone. A module is taken as it is now."""
    if is_a_module := isinstance(owner, nn.Module):
        owner = stand_ins.with_tensors(owner, itertools.repeat("held by each call"))

    def function(inputs: list[Tensor]) -> Any:
        args, rest = list(blank), iter(inputs)
        for position in slots:
            args[position] = next(rest)
        return real(stand_ins.with_tensors(owner, rest) if is_a_module else owner, *args)

    return function

"""Which Functions and modules are said to keep samples apart, and their calls in recorded steps."""

from __future__ import annotations

import copy
import enum
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting import layers
from jupyter_gpu.fitting.layers import NotRowWise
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
        self._known: weakref.WeakKeyDictionary[Any, dict[Hashable, layers.RowWise]]
        self._known = weakref.WeakKeyDictionary()
        # A recorded call may outlive its module, and its entry above.
        self._latest: deque[layers.RowWise] = deque(maxlen=16 * _MOST_KINDS)
        self._doubted: weakref.WeakSet[Any] = weakref.WeakSet()

    def call(
        self, real: Any, owner: Any, positions: tuple[int, ...], args: Any, kwargs: Any
    ) -> Any:
        """Of `real(owner, *args)`, for a Function or a module. None if that has to be called."""
        try:
            if kwargs:
                raise NotRowWise("it is given an argument by keyword")
            return None if owner in self._doubted else self._call(real, owner, positions, args)
        except NotRowWise as doubt:
            log.debug("%.80s is not called by sample, since %s", type(owner), doubt)
            if owner in BY_THE_USER and owner not in self._doubted:
                self._say(f"{owner.__name__} runs on the whole batch after all, since {doubt}.")
            self._doubted.add(owner)
            return None

    def _call(self, real: Any, owner: Any, positions: tuple[int, ...], args: Any) -> Any:
        is_a_module = isinstance(owner, nn.Module)
        if is_a_module and any(any(internals.hooks_of(m)) for m in [*owner.modules()][1:]):
            return None  # they would be called for each micro-batch
        given = {position: x for position, x in enumerate(args) if isinstance(x, Tensor)}
        lengths = {p: len(x) for p, x in given.items() if p in positions and x.dim()}
        if not lengths or any(isinstance(given[p], nn.Parameter) for p in lengths):
            raise NotRowWise(f"its arguments at {positions} are not tensors of samples")
        rows = max(lengths.values())
        if not {*lengths.values()} <= {1, rows}:  # one row is broadcast over the samples
            raise NotRowWise(f"its arguments at {positions} differ in their lengths")
        if rows < 2 or internals.in_transform():
            return None
        inputs = [*given.values(), *(stand_ins.tensors_of(owner) if is_a_module else ())]
        if not layers.are_plain(inputs):
            raise NotRowWise("one of its tensors is on another device, or of a special kind")

        is_cut = [lengths.get(p) == rows for p in given] + [False] * (len(inputs) - len(given))
        blank = [None if position in given else x for position, x in enumerate(args)]
        device = cards.current().type
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        state = stand_ins.state_of(owner) if is_a_module else None
        key = state, _frozen(blank), *given, tuple(map(_kind_of, inputs, is_cut)), autocast
        known = self._known.setdefault(owner, {})
        if key not in known:
            function = _bound(real, owner, copy.deepcopy(blank), list(given))
            new = layers.RowWise(function, is_cut, autocast, is_trusted=owner not in BY_THE_USER)
            if not self._could_try_out(new, inputs):
                return None
            if len(known) > _MOST_KINDS:  # as where a number among the arguments has a schedule
                known.clear()
            known[key] = new
            self._latest.append(new)
        return known[key](inputs)

    def _could_try_out(self, call: layers.RowWise, inputs: list[Tensor]) -> bool:
        """False if there was no memory for it."""
        shared = [x for x, is_cut in zip(inputs, call.is_cut, strict=True) if not is_cut]
        try:
            with self._for_real(shared):
                call.try_out(inputs)
        except NotRowWise:
            raise
        except Exception as error:
            if errors.is_oom(error):
                return False
            raise NotRowWise(f"it fails on made-up samples ({error!r:.100})") from None
        return True


def _frozen(arguments: list[Any]) -> Hashable:
    with suppress(TypeError):
        if not [*tensors_in(arguments)]:
            return tuple([x if isinstance(x, enum.Enum) else frozen(x) for x in arguments])
    raise NotRowWise("one of its arguments is neither a tensor nor a plain value")


def _kind_of(tensor: Tensor, is_cut: bool) -> Hashable:
    shape = tensor.shape[1:] if is_cut else tensor.shape
    return shape, tensor.stride(), is_cut, tensor.dtype, tensor.device, tensor.requires_grad


def _bound(real: Any, owner: Any, blank: list[Any], slots: list[int]) -> Callable[..., Any]:
    """A function of the call's tensors alone. A module is taken as it is now."""
    stand_in = stand_ins.StandIn(owner) if isinstance(owner, nn.Module) else None
    kind = None if stand_in else owner

    def function(inputs: list[Tensor]) -> Any:
        args, rest = list(blank), iter(inputs)
        for position in slots:
            args[position] = next(rest)
        return real(stand_in.with_tensors(rest) if stand_in else kind, *args)

    return function

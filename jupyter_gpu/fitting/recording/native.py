"""Finds the kernels that read tensors past the dispatcher, which no pending one may reach.

Nearly all are called from a custom autograd Function. So a Function runs for real, on operands that
have their data, until one such run has shown that it consists of operators alone.

One that is called from anywhere else shows in a real step: an operator reads a tensor that `empty`
has made and that no operator has written. No step is recorded after that. A kernel that gets its
addresses in Python, as Triton's do, needs no such notice, since that goes through a door.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, named_tensors
from jupyter_gpu.fitting.utils import host, internals
from jupyter_gpu.patching import Undo

_HARMLESS = "torch", "numpy", "psutil", "jupyter_gpu"  # they take addresses through the doors
_COPYING = "_to_copy", "clone"


class _Trial(threading.local):
    is_native: bool | None = None  # so far, of the Function that this thread is running for real


class NativeKernels:
    def __init__(self) -> None:
        self.were_seen = False  # outside any Function
        self._trial = _Trial()
        # Whether each Function is native, in its forward (False) and in its backward (True).
        self._verdicts: weakref.WeakKeyDictionary[type, dict[bool, bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._unwritten: weakref.WeakValueDictionary[int, torch.UntypedStorage] = (
            weakref.WeakValueDictionary()
        )

    def consists_of_operators(self, kind: type, is_backward: bool) -> bool:
        return self._verdicts.get(kind, {}).get(is_backward) is False

    @property
    def trial_is_clean(self) -> bool:
        """Whether a Function is on trial on this thread, and has called nothing native so far."""
        return self._trial.is_native is False

    @contextmanager
    def trial(self, kind: type, is_backward: bool) -> Iterator[None]:
        """Around a real run. Python's profiling hook is what sees a call of an extension."""
        verdicts = self._verdicts.setdefault(kind, {})
        if is_backward in verdicts or internals.calls_nccl(kind) or sys.getprofile():
            self.address_was_taken(None)  # for the Function around it, if that is on trial
            yield
            return
        hook = self._called
        with Undo(self._end_trial):
            self._trial.is_native = False
            sys.setprofile(hook)
            yield
            if sys.getprofile() is hook:  # or else it has not seen everything
                verdicts[is_backward] = not self.trial_is_clean

    def _end_trial(self) -> None:
        self._trial.is_native = None
        if sys.getprofile() == self._called:
            sys.setprofile(None)

    def _called(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        home = (function.__module__ or "builtins").partition(".")[0]
        caller = frame.f_globals.get("__name__", "").partition(".")[0]
        if not (home in sys.stdlib_module_names or home in _HARMLESS or caller in _HARMLESS):
            self._trial.is_native = True

    def address_was_taken(self, storage: torch.UntypedStorage | None) -> None:
        self._unwritten.pop(id(storage), None)
        if self.trial_is_clean:
            self._trial.is_native = True

    def after(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """For each operator that has run for real, outside any Function."""
        if "empty" in operator.name and isinstance(result, Tensor) and host.is_dense(result):
            # What is made on the host beside a card is a buffer for other work, such as loading.
            # So are the integers that DistributedDataParallel fills in C++.
            is_other_work = torch.cuda.is_initialized() or not result.is_floating_point()
            if result.numel() > 1 and not (result.is_cpu and is_other_work):
                storage = internals.storage_of(result)
                self._unwritten[id(storage)] = storage
        elif self._unwritten and not operator.name.endswith("_like"):
            given = operator.bind(args, kwargs)
            for name, tensor in named_tensors(given):
                is_ignored = operator.name.startswith("new_") or given.get("beta") == 0
                if is_ignored or not host.is_dense(tensor):
                    continue
                was_unwritten = self._unwritten.pop(id(internals.storage_of(tensor)), None)
                is_read = name not in operator.writes and "::" not in operator.name
                if was_unwritten is not None and operator.name in _COPYING:
                    storage = internals.storage_of(result)  # as in `empty(n).type_as(x).normal_()`
                    self._unwritten[id(storage)] = storage
                elif was_unwritten is not None and is_read:
                    self.were_seen = True

"""What reaches a recorded tensor past the tape: gradient hooks, and writes through `.data`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jupyter_gpu.fitting.recording.tape import ModelCall, Ref, changes_in_place, closure, label_of
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.placeholder import Lazy

_DATA: Any = Tensor.data
THROUGH_DATA = (_DATA.__get__, _DATA.__set__)


class WatchedHook:
    """A gradient hook of the user's. One that has only looked at the gradient is not run twice."""

    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self.hook, self.spent = hook, False

    def __call__(self, gradient: Tensor) -> Tensor | None:
        version = internals.version(gradient) if gradient is not None else 0
        result = self.hook(gradient)
        self.spent = (
            result is None and gradient is not None and internals.version(gradient) == version
        )
        return result


def rearm(hooks: dict[int, Any] | None) -> None:
    for hook in (hooks or {}).values():
        if isinstance(hook, WatchedHook):
            hook.spent = False


def examine(label: Ref) -> None:
    """The user wants the gradient at this tensor, which a split call's shortcuts may bypass."""
    for entry in closure([label]):
        if type(entry) is ModelCall and not entry.released:
            # One output may be computed from another, and that path lies inside the replay.
            inner = entry is label.entry and entry.trained_outputs > 1
            if inner:
                entry.site.proofs.output_is_inspected()
            entry.dropped |= entry.is_split and (inner or entry.call.fused)
            entry.examined = True
            entry.site.one_pass.forbid_placeholders()


def watch_hook(function: Any, tensor: Tensor, result: Any) -> None:
    """Notes a call of `register_hook` or `retain_grad` with the entry that made the tensor."""
    if label := label_of(tensor):
        examine(label)
        hooks = None
        if function is torch.Tensor.register_hook:
            hooks = result.hooks_dict_ref()
            hooks[result.id] = WatchedHook(hooks[result.id])
        if not any(p == label.position and h is hooks for p, h in label.entry.hooks):
            label.entry.hooks += ((label.position, hooks),)


class DataAliases:
    """For each result of `.data`, the entry that made its tensor."""

    def __init__(self) -> None:
        self._entry_of: Any = WeakIdKeyDictionary()

    def watch(self, function: Any, first: Any, result: Any, kwargs: dict[str, Any]) -> None:
        """A change through `.data` leaves no trace in a version, so it is noted as it is made."""
        if not isinstance(first, Tensor) or type(first) is Lazy:
            return
        label = None
        if function in THROUGH_DATA:
            label = label_of(first)
            if result is not None:
                if label:
                    self._entry_of[result] = weakref.ref(label.entry)
                return
        entry = label.entry if label else None
        if changes_in_place(getattr(function, "__name__", ""), kwargs):
            base = internals.base_of(first)
            reference = self._entry_of.get(first if base is None else base)
            entry = reference() if reference else None
        if entry:
            entry.flaw = "a tensor was changed through `.data`"

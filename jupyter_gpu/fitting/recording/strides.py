"""The strides that real kernels have given their results, where a fake one might choose others.

A dropout mask follows the order of its operand's memory. So to be the plain cell's, a recorded
tensor has to be laid out as the real one would be.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.recording.forms import Form, is_plain, key_of_call

_MOST_KNOWN = 1 << 12


class RealStrides:
    def __init__(self) -> None:
        self._known: dict[Hashable, View] = {}  # of a call's first result

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """For an operator that has run. Nearly all are contiguous, and are passed over quickly."""
        first = result[0] if type(result) is tuple and result else result
        if not (args and isinstance(first, Tensor) and isinstance(args[0], Tensor)):
            return
        if not (is_plain(first) and is_plain(args[0])) or first.dim() < 3:
            return
        if not (first.is_contiguous() and args[0].is_contiguous()):
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            with suppress(TypeError, RuntimeError):  # an argument of an unusual kind
                self._known[key_of_call(func, args, kwargs)] = View.of(first)

    def corrected(self, form: Form, func: Any, args: Any, kwargs: dict[str, Any]) -> Form:
        real = self._known.get(key_of_call(func, args, kwargs))
        if real is None or not form.layouts or form.aliases[0] is not None or form.counted:
            return form
        fake = form.layouts[0]
        if (real.size, real.offset, real.dtype) != (fake.size, 0, fake.dtype) or not real.is_dense:
            return form
        return replace(form, layouts=(real, *form.layouts[1:]))

"""Sets apart the losses and the other figures for the whole batch that a forward computes."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jupyter_gpu.fitting.batching import losses
from jupyter_gpu.fitting.batching.losses import BUILTIN_LOSSES, BY_CLASS, Formula, Term, Traced
from jupyter_gpu.patching import Patched


class Collector:
    """Each built-in loss becomes a term, and so does each sum or mean that is one of the `figures`.

    Those are known by their position among the forward's reductions to a scalar.
    """

    def __init__(self, figures: Collection[int] = ()) -> None:
        self.figures, self.terms = figures, list[Term]()
        self._count = 0
        self._thread: int | None = None  # none within a loss, which may come through here again
        self._inputs: dict[int, int] = {}

    def term(self, options: dict[str, Any], by_class: bool, compute: Callable[[], Term]) -> Term:
        """Is given a loss's arguments, whether its second dimension is classes, and its code."""
        return compute()

    def note_scalar(self, position: int, scalar: Tensor) -> None:
        """Is shown each sum or mean that is none of the figures."""

    @property
    def counts_scalars(self) -> bool:
        return bool(self.figures)

    def collecting(self, inputs: dict[int, int]) -> Patched:
        """`inputs` has the positions of the call's unbatched inputs, by id."""
        self._thread, self._inputs, self.terms, self._count = threading.get_ident(), inputs, [], 0
        patches: list[Any] = [
            (F, loss.__name__, self._instead(loss, self._loss)) for loss in BUILTIN_LOSSES
        ]
        for owner in (torch, Tensor) if self.counts_scalars else ():
            for name in ("sum", "mean"):
                patches.append((owner, name, self._instead(getattr(owner, name), self._reduction)))
        return Patched(patches)

    def _instead(self, real: Any, handle: Callable[[Any, Any, Any], Tensor]) -> Any:
        @functools.wraps(real)
        def function(*args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) != self._thread:
                return real(*args, **kwargs)
            try:
                self._thread = None
                return handle(real, args, kwargs)
            finally:
                self._thread = thread

        return function

    def _collected(self, term: Term) -> Tensor:
        self.terms.append(term)
        return losses.traced(term.value(), Formula("term", len(self.terms) - 1), self._inputs)

    def _loss(self, loss: Any, args: Any, kwargs: Any) -> Any:
        options = losses.options_of(loss, args, kwargs)
        if options is None or options["reduction"] == "none":
            return loss(*args, **kwargs)
        compute = functools.partial(losses.term_of, loss, options)
        return self._collected(self.term(options, loss in BY_CLASS, compute))

    def _reduction(self, real: Any, args: Any, kwargs: Any) -> Any:
        if not _is_to_a_scalar(args, kwargs):
            return real(*args, **kwargs)
        position, mean = self._count, real.__name__ == "mean"
        self._count += 1
        if position not in self.figures:
            scalar = real(*args, **kwargs)
            self.note_scalar(position, scalar)
            return scalar
        compute = functools.partial(losses.reduced, args[0], mean)
        return self._collected(self.term({"input": args[0], "mean": mean}, False, compute))


def _is_to_a_scalar(args: Any, kwargs: dict[str, Any]) -> bool:
    if not (0 < len(args) < 3 and isinstance(args[0], Tensor) and kwargs.keys() <= {"dim"}):
        return False
    dims, rank = args[1] if len(args) > 1 else kwargs.get("dim"), args[0].dim()
    count = rank if dims is None else len(dims) if isinstance(dims, tuple | list) else 1
    return 0 < rank == count and not isinstance(args[0], Traced)

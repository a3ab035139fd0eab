"""The result of a split call: computed at once, or when its first use shows the best way."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from jupyter_gpu.fitting import engagement, replay, rows
from jupyter_gpu.fitting.ambient import Settings
from jupyter_gpu.fitting.errors import refuse
from jupyter_gpu.fitting.job import Extension, Piece
from jupyter_gpu.fitting.joining import joined_form
from jupyter_gpu.fitting.lazy import Output
from jupyter_gpu.fitting.losses import Term, added
from jupyter_gpu.fitting.rows import Cut
from jupyter_gpu.fitting.rowwise import Spread, Step
from jupyter_gpu.fitting.split import Split

_T = TypeVar("_T")
# Calls the first function with a job, and again with a thriftier one as long as memory runs out.
# If the call cannot be split after all, the second one gets its result.
Persist = Callable[[Split, Callable[[Split], _T], Callable[[Any], _T]], _T]
_SMALL_OUTPUT = 0.02  # of all outputs' bytes; these stay on the device when the others spill


class _WithLoss(Extension):
    """A split call and the loss that its outputs go to. The loss's total and count come last."""

    base: Split

    def __init__(self, base: Split, loss: Step, settings: Settings, alone: bool) -> None:
        super().__init__(base)
        self._loss, self._settings, self._alone = loss, settings, alone
        self.term: Term | None = None

    def piece(self, cut: Cut) -> Piece:
        piece = self.base.piece(cut)
        return piece._replace(outputs=self._with_loss(piece.outputs, cut))

    def run(self, inputs: list[Any], cut: Cut) -> list[Tensor]:
        return self._with_loss(self.base.run(inputs, cut), cut)

    def _with_loss(self, outputs: list[Tensor], cut: Cut) -> list[Tensor]:
        with self._settings.applied():
            term = self._loss.piece(outputs.__getitem__, cut)
        self.term = term._replace(total=None, divisor=None)
        self.rules = [*([] if self._alone else self.base.rules), "total", "total"]
        return [*([] if self._alone else outputs), term.total, term.divisor]

    def differentiated(self, seeds: dict[int, Tensor]) -> None:
        if not self.base.note_seeds(seeds, len(self.rules) - 2):
            self.base.site.defer = None

    def value(self, values: dict[int, Tensor]) -> Tensor:
        assert self.term
        total = len(self.rules) - 2
        with self._settings._replace(autocast=()).applied():
            return self.term._replace(
                total=values.pop(total), divisor=values.pop(total + 1)
            ).value()


class Outcome:
    def __init__(self, job: Split, persist: Persist[Any], on_done: Callable[[Split], None]) -> None:
        self._job, self._persist, self._on_done = job, persist, on_done
        self._done: replay.Pass | None = None
        self._ran_whole = False
        self._values: dict[int, Tensor] = {}
        self._spilled: dict[int, Tensor] = {}
        self._outputs: dict[int, weakref.ref[Output]] = {}
        self._likes: dict[int, tuple[Tensor, torch.device]] = {}

    @property
    def cuts(self) -> list[Cut]:
        return self._job.cuts

    def now(self) -> Any:
        """The call's result. Only outputs that were spilled to the host are placeholders."""
        self._look_ahead()
        self._run(self._job, None)
        return self._result()

    def later(self) -> Any:
        """The call's result with placeholders, from a forward on the first micro-batch alone."""
        self._look_ahead()
        if len(self._likes) < self._job.output_count:  # some have no rows, so no placeholder
            self._run(self._job, None)
        else:
            self._job.pause()
        return self._result()

    def is_affected_by(self, name: str, operands: list[Tensor]) -> bool:
        return self._done is None and self._job.is_affected_by(name, operands)

    def _look_ahead(self) -> None:
        job, cut = self._job, self._job.cuts[0]
        job.head = job.piece(cut)
        for index, part in enumerate(job.head.outputs[: job.output_count]):
            if isinstance(axis := job.rules[index], int) and part.dim() > axis:
                shape, order = joined_form(part, axis, cut)
                like = torch.empty_permuted(shape, order, dtype=part.dtype, device="meta")
                if part.requires_grad:
                    like = like.requires_grad_().clone()
                self._likes[index] = like, part.device

    def _result(self) -> Any:
        result = self._job.assemble(self._output)
        self._values.clear()
        return result

    def _output(self, index: int) -> Tensor:
        if index in self._values:
            return self._values[index]
        (like, device), axis = self._likes[index], self._job.rules[index]
        assert isinstance(axis, int)
        span = like.shape[axis] // self.cuts[0].rows
        spread = Spread(axis, tuple(range(0, like.shape[axis] + 1, span or 1)))
        output = Output(self, index, like, spread, device)
        self._outputs[index] = weakref.ref(output)
        return output.placeholder()

    def _run(self, job: Split, loss: tuple[Step, Settings] | None) -> Tensor | None:
        self._job = job
        fused = _WithLoss(job, *loss, alone=False) if loss else None
        total = (-2 if fused else job.output_count) if fused or job.layout.terms == 1 else None
        seed = job.early_seed() if total is not None else None
        limit = _SMALL_OUTPUT * sum(like.nbytes for like, _ in self._likes.values())
        spill = [
            i for i, (like, _) in self._likes.items() if job.plan.spill and like.nbytes > limit
        ]
        early = None if total is None or seed is None else (total, seed)
        done, values = replay.forward(fused or job, spill, early)
        job.check_branches()
        done.fragile = job.layout.float16
        job.commit(values)
        self._spilled = {index: values.pop(index) for index in spill}
        self._done, self._values = replace(done, job=job, early=None), done.tie(values)
        self._on_done(job)
        return fused.value(self._values) if fused else None

    def _adopt(self, first: Split, result: Any) -> None:
        outputs = first.outputs_in(result)
        forms = [(like.shape, like.dtype) for like, _ in self._likes.values()]
        if outputs is None or [(x.shape, x.dtype) for x in outputs] != forms:
            why = "returns other tensors for the whole batch than its first rows let expect."
            raise refuse(None, f"{first.name} {why} Lower the batch size, or use --batch-size N.")
        # Views, since a placeholder uses up the tensor that it becomes.
        self._values = {index: x.view_as(x) for index, x in enumerate(outputs)}
        self._ran_whole = True

    def settle(self, loss: tuple[Step, Settings] | None = None) -> Tensor | None:
        """Runs the call, if that is still to be done."""
        if self._done is not None or self._ran_whole:
            return None
        self._job.check_unchanged()
        if loss is None and self._job.site.defer:
            self._job.site.defer = None  # waiting was of no use
        value: Tensor | None = self._persist(
            self._job, partial(self._run, loss=loss), partial(self._adopt, self._job)
        )
        values, self._values = self._values, {}
        for index, reference in self._outputs.items():
            if (output := reference()) and index in values:
                output.become(values.pop(index))
        return value

    def fuse(self, loss: Step, settings: Settings) -> Tensor | None:
        self._job.call.fused = True
        if self._done is None:
            return self.settle((loss, settings))
        if not settings.grad or not self._done.trained:
            with settings.applied():
                terms = [loss.piece(partial(self.stored, cut=cut), cut) for cut in self.cuts]
            return added(terms).value()
        fused = _WithLoss(self._job, loss, settings, alone=True)
        with engagement.engaged(), fused.aside():
            done, values = replay.forward(fused)
        return fused.value(done.tie(values))

    def is_on_device(self, index: int) -> bool:
        self.settle()
        return index not in self._spilled

    def stored(self, index: int, cut: Cut) -> Tensor:
        axis = self._job.rules[index]
        assert isinstance(axis, int)
        output = self._outputs[index]()
        whole = self._spilled[index] if index in self._spilled or not output else output.get()
        part: Tensor = rows.take(whole.detach(), axis, cut)
        return part.to(self._likes[index][1], copy=True)

    def fetch(self, index: int) -> Tensor:
        if self.is_on_device(index):
            output = self._outputs[index]()
            assert output and output.real is not None
            return output.real
        assert self._done
        like, device = self._likes[index]
        whole = torch.empty_like(like, device=device).copy_(self._spilled[index])
        del self._spilled[index]
        return self._done.tie({index: whole})[index]

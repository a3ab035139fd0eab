"""The result of a split call: computed at once, or when its first use shows the best way."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, Spread, Step, Term, added
from jupyter_gpu.fitting.microbatch import replay
from jupyter_gpu.fitting.microbatch.job import ChunkRun, Extension
from jupyter_gpu.fitting.microbatch.joining import joined_form
from jupyter_gpu.fitting.microbatch.lazy import Figure, Output
from jupyter_gpu.fitting.microbatch.split import Split
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.fitting.utils.interception import interception_disabled
from jupyter_gpu.fitting.utils.modes import Settings

_T = TypeVar("_T")
# Calls the first function with a job, and again with a smaller one as long as memory runs out.
# If the call cannot be split after all, the second one gets its result.
Resume = Callable[[Split, Callable[[Split], _T], Callable[[Any], _T]], _T]
_SMALL_OUTPUT = (
    0.02  # of all outputs' bytes; these stay on the device when the others are offloaded
)


class _WithLoss(Extension):
    """A split call and the loss that its outputs go to. The loss's total and count come last."""

    base: Split

    def __init__(self, base: Split, loss: Step, settings: Settings, alone: bool) -> None:
        super().__init__(base)
        self._loss, self._settings, self._alone = loss, settings, alone
        self.term: Term | None = None

    def on_chunk(self, chunk: Chunk) -> ChunkRun:
        ran = self.base.on_chunk(chunk)
        return ran._replace(outputs=self._with_loss(ran.outputs, chunk))

    def run(self, inputs: list[Any], chunk: Chunk) -> list[Tensor]:
        return self._with_loss(self.base.run(inputs, chunk), chunk)

    def _with_loss(self, outputs: list[Tensor], chunk: Chunk) -> list[Tensor]:
        with self._settings.applied():
            term = self._loss.on_chunk(outputs.__getitem__, chunk)
        self.term = term._replace(total=None, divisor=None)
        self.out_dims = [*([] if self._alone else self.base.out_dims), "total", "total"]
        return [*([] if self._alone else outputs), term.total, term.divisor]

    def differentiated(self, grad_outputs: dict[int, Tensor]) -> None:
        if not self.base.note_grad_outputs(grad_outputs, len(self.out_dims) - 2):
            self.base.site.one_pass.forbid_placeholders()

    def value(self, values: dict[int, Tensor]) -> Tensor:
        assert self.term
        total = len(self.out_dims) - 2
        with self._settings._replace(autocast=()).applied():
            return self.term._replace(
                total=values.pop(total), divisor=values.pop(total + 1)
            ).value()


class Outcome:
    """Hands out a split call's outputs, and is the `Source` of those that are placeholders."""

    def __init__(self, job: Split, resume: Resume[Any]) -> None:
        self._job, self._resume = job, resume
        self._done: replay.Pass | None = None
        self._ran_whole = False
        self._values: dict[int, Tensor] = {}
        self._sums: dict[int, Tensor] = {}  # the outputs that the figures are made of
        self._figures: dict[int, Tensor] = {}  # of a call that ran whole after all
        self._offloaded: dict[int, Tensor] = {}
        self._outputs: dict[int, weakref.ref[Output]] = {}
        self._likes: dict[int, tuple[Tensor, torch.device]] = {}

    @property
    def chunks(self) -> list[Chunk]:
        return self._job.chunks

    def now(self) -> Any:
        """The call's result. Only outputs that were offloaded to the host are placeholders."""
        self._look_ahead()
        self._run(self._job, None)
        return self._result()

    def later(self) -> Any:
        """The call's result with placeholders, from a forward on the first micro-batch alone."""
        self._look_ahead()
        # An output without samples has no placeholder.
        if len(self._likes) < self._job.output_count or not self._job.may_wait:
            self._run(self._job, None)
        else:
            self._job.pause()
        return self._result()

    def is_affected_by(self, name: str, operands: list[Tensor]) -> bool:
        return self._done is None and self._job.is_affected_by(name, operands)

    def _look_ahead(self) -> None:
        job, chunk = self._job, self._job.chunks[0]
        with job.metered():
            job.head = job.on_chunk(chunk)
        for index, part in enumerate(job.head.outputs[: job.output_count]):
            if isinstance(dim := job.out_dims[index], int) and part.dim() > dim:
                shape, order = joined_form(part, dim, chunk)
                like = torch.empty_permuted(shape, order, dtype=part.dtype, device="meta")
                if part.requires_grad:
                    like = like.requires_grad_().clone()
                self._likes[index] = like, part.device

    def _result(self) -> Any:
        result = self._job.assemble(self._output, self._figure)
        self._values.clear()
        return result

    def _figure(self, position: int) -> Tensor:
        if self._done is not None:
            return self._job.figure(position, self._sums.__getitem__)
        first = self._job.figures[position]
        like = torch.empty_like(first, device="meta", requires_grad=first.requires_grad)
        return Figure(like, first.device, partial(self._figure_at_last, position)).placeholder()

    def _figure_at_last(self, position: int) -> Tensor:
        self.settle()
        return self._figures[position].clone() if self._ran_whole else self._figure(position)

    def _output(self, index: int) -> Tensor:
        if index in self._values:
            return self._values[index]
        (like, device), dim = self._likes[index], self._job.out_dims[index]
        assert isinstance(dim, int)
        span = like.shape[dim] // self.chunks[0].samples
        spread = Spread(dim, tuple(range(0, like.shape[dim] + 1, span or 1)))
        output = Output(self, index, like, spread, device)
        self._outputs[index] = weakref.ref(output)
        return output.placeholder()

    def _run(self, job: Split, loss: tuple[Step, Settings] | None) -> Tensor | None:
        self._job = job
        fused = _WithLoss(job, *loss, alone=False) if loss else None
        total = -2 if fused else job.total
        grad_output = job.early_grad_output() if total is not None else None
        limit = _SMALL_OUTPUT * sum(like.nbytes for like, _ in self._likes.values())
        on_host = [
            i
            for i, (like, _) in self._likes.items()
            if job.plan.offload_outputs and like.nbytes > limit
        ]
        early = None if total is None or grad_output is None else (total, grad_output)
        with job.metered():
            done, values = replay.forward(fused or job, on_host, early)
        job.check_branches()
        done.fragile = job.spec.float16
        job.commit(values)
        self._offloaded = {index: values.pop(index) for index in on_host}
        self._done, self._values = replace(done, job=job, early=None), done.tie(values)
        terms = range(job.output_count, job.output_count + 2 * job.spec.terms)
        self._sums = {index: self._values[index] for index in terms}
        job.record()
        return fused.value(self._values) if fused else None

    def _adopt(self, first: Split, result: Any) -> None:
        outputs, self._figures = first.outputs_in(result) or (None, {})
        forms = [(like.shape, like.dtype) for like, _ in self._likes.values()]
        if outputs is None or [(x.shape, x.dtype) for x in outputs] != forms:
            why = "returns other tensors for the whole batch than its first samples let expect."
            raise mark_unrecoverable(
                None, f"{first.name} {why} Lower the batch size, or use --batch-size N."
            )
        # Views, since a placeholder uses up the tensor that it becomes.
        self._values = {index: x.view_as(x) for index, x in enumerate(outputs)}
        self._ran_whole = True

    def settle(self, loss: tuple[Step, Settings] | None = None) -> Tensor | None:
        """Runs the call, if that is still to be done."""
        if self._done is not None or self._ran_whole:
            return None
        self._job.check_unchanged()
        if loss is None:
            self._job.site.one_pass.placeholders_were_no_use()
        value: Tensor | None = self._resume(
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
                terms = [
                    loss.on_chunk(partial(self.stored, chunk=chunk), chunk) for chunk in self.chunks
                ]
            return added(terms).value()
        fused = _WithLoss(self._job, loss, settings, alone=True)
        with interception_disabled(), fused.aside():
            done, values = replay.forward(fused)
        return fused.value(done.tie(values))

    def is_on_device(self, index: int) -> bool:
        self.settle()
        return index not in self._offloaded

    def stored(self, index: int, chunk: Chunk) -> Tensor:
        dim = self._job.out_dims[index]
        assert isinstance(dim, int)
        output = self._outputs[index]()
        whole = self._offloaded[index] if index in self._offloaded or not output else output.get()
        part: Tensor = batching.take(whole.detach(), dim, chunk)
        return part.to(self._likes[index][1], copy=True)

    def fetch(self, index: int) -> Tensor:
        if self.is_on_device(index):
            output = self._outputs[index]()
            assert output and output.real is not None
            return output.real
        assert self._done
        like, device = self._likes[index]
        whole = torch.empty_like(like, device=device).copy_(self._offloaded[index])
        del self._offloaded[index]
        return self._done.tie({index: whole})[index]

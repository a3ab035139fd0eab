"""A model call as a job that runs in micro-batches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting import (
    branches,
    callers,
    host,
    internals,
    precision,
    reads,
    rows,
    tree,
    trial,
)
from jupyter_gpu.fitting.ambient import Draws
from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.errors import CannotSplit, clear_frames, is_oom, on_a_part, refuse
from jupyter_gpu.fitting.job import Job, Piece
from jupyter_gpu.fitting.joining import fingerprint
from jupyter_gpu.fitting.losses import Formula, Term
from jupyter_gpu.fitting.probe import Rule
from jupyter_gpu.fitting.rows import Cut
from jupyter_gpu.fitting.sizing import Plan, Site
from jupyter_gpu.fitting.snapshot import Snapshot
from jupyter_gpu.fitting.thresholds import BRANCHES
from jupyter_gpu.fitting.undo import Undo

_DRAWING = re.compile("rand|normal|bernoulli|multinomial|dropout|gumbel|poisson")


class Planner(Protocol):
    def surroundings(self, call: Call, plan: Plan) -> AbstractContextManager[Any]: ...

    def replan(self, job: Split, error: BaseException) -> Plan | None: ...


class Split(Job):
    """Its outputs are the call's tensors, each stock loss's total and count, then statistics."""

    def __init__(self, call: Call, site: Site, plan: Plan, planner: Planner) -> None:
        assert plan.layout and plan.cuts
        sizes = {plan.cuts[0].rows, *(cut.size for cut in plan.cuts)}
        if plan.layout.thresholds and not plan.layout.thresholds.cover(call, sizes):
            raise CannotSplit(BRANCHES)
        self.call, self.site, self.plan, self.layout = call, site, plan, plan.layout
        self.name, self.eps, self.cuts = call.name, plan.layout.eps, plan.cuts
        self.inputs, self.axes = call.inputs(), list(plan.layout.guess.axes)
        self.weights, self.devices = call.weights, call.devices()
        if plan.layout.leaves is not None:
            self.lasting = plan.layout.leaves | set(map(id, call.weights))
        self.drew = self.is_part = False
        self.setbacks = 0  # OOMs in its replay
        self.head: Piece | None = None  # the first cut, if it has run ahead
        self._planner = planner
        self._statistics = call.running_statistics()
        self._writes: list[bool] | None = None
        self._draws: dict[Cut, Draws] = {}
        self._paths: dict[Cut, reads.Path] = {}
        self._state: dict[tuple[int, str], object] = {}
        self._first: trial.Result | None = None  # without its tensors
        self._watched = [x for x in self.inputs if isinstance(x, Tensor)]
        self._watched += [] if call.renormalizes() else call.weights
        self._versions = list(map(internals.version, self._watched))

    @property
    def is_exact(self) -> bool:
        """Whether other cuts would give the same outputs."""
        return not (self.drew or self.layout.random or self.layout.batchnorm)

    def piece(self, cut: Cut) -> Piece:
        head, self.head = self.head, None
        return head or super().piece(cut)

    def run(self, inputs: list[Any], cut: Cut) -> list[Tensor]:
        call, layout = self.call, self.layout
        call.snapshot.restore()
        before = self._buffers()
        draws = self._draws.setdefault(cut, Draws(call.draws.sources))
        draws.restore()  # also in the first pass: cuDNN reseeds its dropout when the state is set
        eager: AbstractContextManager[Any] = call.uncompiled() if layout.terms else nullcontext()
        with (
            call.settings.applied(),
            eager,
            self._planner.surroundings(call, self.plan),
            self._recording(cut),
            on_a_part(),
        ):
            result = trial.evaluate(call, inputs, layout.guess, id if layout.terms else None)
        self._check_writes(before)
        self.drew = self.drew or draws.moved()
        self._check_state()
        self._check(result)
        outputs = [result.leaves[index] for index in self._kept]
        outputs += [part for term in result.terms for part in (term.total, term.divisor)]
        return outputs + [buffer * (cut.size / cut.rows) for buffer in self._statistics]

    def _recording(self, cut: Cut) -> AbstractContextManager[Any]:
        if cut in self._paths or not self.call.anatomy.is_custom:
            return nullcontext()
        return reads.recorded(self._paths.setdefault(cut, {}))

    def check_branches(self) -> None:
        """After the first pass."""
        if self._paths:
            paths = {cut: self._paths[cut] for cut in self.cuts}
            with on_a_part():
                branches.check(self.call, self.layout, paths, self.site.vouched, self.drop_tail)

    def _check_state(self) -> None:
        """The last cut's state is the one that stays, so all must leave the same."""
        changes = self.call.snapshot.changes()
        if unforeseen := changes.keys() - self.layout.state:
            raise CannotSplit(f"its forward sets {min(unforeseen)[1]!r}")
        for place, value in changes.items():
            parts = tree.Tree(value)
            found = parts.shape, [x for x in parts.leaves if not isinstance(x, Tensor)]
            if not tree.same(self._state.setdefault(place, found), found):
                raise CannotSplit(f"its forward sets {place[1]!r} from the batch")

    def _buffers(self) -> list[tuple[Tensor, int]]:
        custom = self.call.snapshot.buffers_now() if self.call.anatomy.is_custom else ()
        return [(buffer, internals.version(buffer)) for _, buffer in custom]

    def _check_writes(self, before: list[tuple[Tensor, int]]) -> None:
        """Every cut starts from the same buffers, so all must change them in the same way."""
        pairs = zip(self._buffers(), before, strict=False)
        writes = [new is not old or now != then for (new, now), (old, then) in pairs]
        if self._writes not in (None, writes):
            raise CannotSplit("its forward changes a buffer for some rows only")
        self._writes = writes

    def _check(self, result: trial.Result) -> None:
        rules = self.layout.rules
        if self._first is None:
            leaves = [None if isinstance(x, Tensor) else x for x in result.leaves]
            terms = [term._replace(total=None, divisor=None) for term in result.terms]  # type: ignore[arg-type]
            self._first, self._formulas = (
                trial.Result(result.shape, leaves, terms),
                result.formulas(),
            )
            self._kept = [i for i, x in enumerate(leaves) if x is None and not self._formulas[i]]
            kept: list[Any] = [rules[index] for index in self._kept if index < len(rules)]
            extra: list[Rule] = ["total"] * (2 * len(terms) + len(self._statistics))
            self.rules = kept + extra
        if not (
            len(result.terms) == self.layout.terms
            and [isinstance(r, Formula) for r in rules] == list(map(bool, self._formulas))
            and tree.same(result.shape, self._first.shape)
            and tree.same(result.formulas(), self._formulas)
        ):
            raise CannotSplit("what it returns differs in kind between micro-batches")

    @property
    def output_count(self) -> int:
        return len(self._kept)

    def early_seed(self) -> Tensor | float | None:
        """The gradient to expect for a loss's total, or None if it is not to be taken early."""
        if not self.plan.early:
            return None
        seed, self.site.early = self.site.seed, False  # until a backward shows that it was used
        return seed if seed is not None or self.layout.float16 else 1 / self.cuts[0].rows

    def differentiated(self, seeds: dict[int, Tensor]) -> None:
        if self.layout.terms == 1:
            self.note_seeds(seeds, self.output_count)

    def note_seeds(self, seeds: dict[int, Tensor], total: int) -> bool:
        alone = list(seeds) == [total] and not torch.is_grad_enabled()
        if self.site.early is not None:
            self.site.early = alone
        self.site.seed = seeds[total].detach() if alone and self.layout.float16 else None
        return alone

    def commit(self, values: dict[int, Tensor]) -> None:
        """Running statistics advance once, by the mean of what each micro-batch would do."""
        first = self.output_count + 2 * self.layout.terms
        for index, buffer in enumerate(self._statistics, first):
            host.overwrite(buffer, values.pop(index))

    def assemble(self, output: Callable[[int], Tensor]) -> Any:
        """The call's result, around the job's outputs."""
        assert self._first
        leaves, first = list(self._first.leaves), self.output_count
        for index, position in enumerate(self._kept):
            leaves[position] = output(index)
        terms = [
            Term(output(first + 2 * i), output(first + 2 * i + 1), term.mean, term.dtype)
            for i, term in enumerate(self._first.terms)
        ]
        for position, formula in enumerate(self._formulas):
            if formula:
                leaves[position] = formula.evaluate(terms, self.inputs)
        return tree.build(self._first.shape, leaves)

    def outputs_in(self, result: Any) -> list[Tensor] | None:
        """The job's outputs in the result of a whole call, unless that is of another kind."""
        assert self._first
        found = tree.Tree(result)
        if tree.same(found.shape, self._first.shape):
            return [found.leaves[position] for position in self._kept]
        return None

    def pause(self) -> None:
        """After the first cut has run ahead: notes what the others must find unchanged."""
        self._paused = Draws(self.call.draws.sources), callers.Bookmark()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """The other cuts draw on from the first, whatever seed has been set meanwhile."""
        draws, bookmark = self._paused
        with Undo(Draws(draws.sources).restore if draws.moved() else lambda: None):
            if not bookmark.is_adjacent():
                self._check_head()
            draws.restore()
            yield

    def _check_head(self) -> None:
        """Python may have changed anything that the forward reads, so some rows run again."""
        head, cut = self.head, self.cuts[0]
        if head is None or len(self.cuts) == 1:
            return
        few = cut._replace(stop=min(cut.stop, 2)) if self.is_exact else cut
        try:
            with self.call.aside():
                again = super().piece(few).outputs
        except (RuntimeError, CannotSplit) as error:
            if isinstance(error, RuntimeError) and not is_oom(error):
                raise
            clear_frames(error)
            return
        for rule, then, now in zip(
            self.rules[: self.output_count], head.outputs, again, strict=False
        ):
            assert isinstance(rule, int)
            then = rows.take(then, rule, few._replace(rows=cut.size))
            gap = precision.distance(fingerprint(now, rule, few), fingerprint(then, rule, few))
            if then.is_floating_point() and gap > 4 * precision.tolerance(self.eps):
                raise refuse(
                    None,
                    f"something that {self.name} reads was changed between its forward and the "
                    "loss. Compute the loss first.",
                )

    def is_affected_by(self, name: str, operands: list[Tensor]) -> bool:
        """Whether the other cuts must run before an operation that is not in place."""
        if name in ("__set__", "requires_grad_"):
            return True
        if (self.drew or self.layout.random) and _DRAWING.search(name):
            return True
        buffers = [buffer for _, buffer in self.call.snapshot.buffers_now()]
        return any(operand is buffer for buffer in buffers for operand in operands)

    def check_unchanged(self) -> None:
        if list(map(internals.version, self._watched)) != self._versions:
            raise refuse(
                None,
                f"a weight or an input of {self.name} was changed in place between its forward "
                "and the backward, so the forward cannot be run again. Change it after backward().",
            )

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.check_unchanged()
        with self.call.aside():
            yield

    def as_it_is(self) -> Undo:
        self.check_unchanged()
        return Undo(Snapshot(self.call.module, self.call.anatomy).restore)

    def drop_tail(self, for_good: bool = False) -> bool:
        dropped = super().drop_tail()
        self.site.may_keep_tail &= not (dropped and for_good)
        return dropped

    def recover(self, error: BaseException) -> bool:
        plan = self._planner.replan(self, error)
        if plan and plan.cuts:
            self.plan, self.cuts = plan, plan.cuts
        return plan is not None

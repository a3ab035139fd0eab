"""Has a call proven, with the pager at hand, when its site knows no proof that covers it."""

from __future__ import annotations

import functools
from contextlib import nullcontext

from torch import nn

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.planning import memory
from jupyter_gpu.fitting.planning.plans import (
    MicroBatch,
)
from jupyter_gpu.fitting.planning.site import Site
from jupyter_gpu.fitting.utils import self_test
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason, Why
from jupyter_gpu.fitting.utils.journal import Journal
from jupyter_gpu.fitting.verify import (
    Conditions,
    Hollowing,
    Outdated,
    Proof,
    conditions_of,
    digests_now,
    prove,
)


class Prover:
    def __init__(self, exact: bool, splits_batchnorm: bool, pager: Pager, journal: Journal) -> None:
        self._exact = exact
        self._splits_batchnorm = splits_batchnorm
        self._pager = pager
        self._journal = journal

    def find(self, call: Call, site: Site) -> Proof | Why:
        def widen(proof: Proof, positions: list[int]) -> dict[int, Conditions]:
            with self._pager.metered():
                return conditions_of(call, proof, positions, self._in_a_rehearsal(call, site))

        def holds(proof: Proof) -> bool:
            with self._pager.resting(), self._pager.metered():
                return digests_now(call, self._in_a_rehearsal(call, site)) == proof.digests

        return site.proofs.find(call, functools.partial(self._prove, call, site), widen, holds)

    def _prove(self, call: Call, site: Site) -> Proof:
        if fault := self_test.of_backward():
            raise CannotSplit(self_test.unsupported(fault).rstrip("."))
        if isinstance(call.module, nn.DataParallel):
            raise CannotSplit("DataParallel shares the batch out itself")
        single = bool(call.tensors) and call.tensors[0].shape[:1] == (1,)
        if single and call.tensors[0].dim() > 3:  # an image's second dimension holds no samples
            raise CannotSplit(Reason.SINGLE_SAMPLE)
        site.guard_again()
        try:
            with self._pager.resting(), self._pager.metered():
                spec = prove(call, self._in_a_rehearsal(call, site))
        except CannotSplit as refusal:
            if refusal.why.reason is Reason.TOO_LARGE and not site.needs_values:
                site.needs_values = True
                return self._prove(call, site)
            if single and refusal.why.reason is not Reason.CHECK_FAILED:
                raise CannotSplit(Reason.SINGLE_SAMPLE) from None
            raise
        if len(spec.cost.shares) > 1 and not call.anatomy.shares:
            call.anatomy.shares = spec.cost.shares
            site.memory.found_room(site.memory.room and memory.queried_room(call.shares()))
        if spec.batchnorm and not self._splits_batchnorm:
            raise CannotSplit(Reason.BATCHNORM)
        if spec.random and self._exact:
            raise CannotSplit(Reason.EXACT)
        return spec

    def check(self, call: Call, site: Site, plan: MicroBatch) -> None:
        """Has the proof cover the plan's sizes. Raises CannotSplit or Outdated."""
        spec = plan.spec
        if all(chunk.size in spec.checked for chunk in plan.chunks):
            return
        if not site.proofs.is_of_these_shapes(call, spec):
            raise Outdated
        site.guard_again()
        try:
            with self._pager.metered():
                spec.check(call, plan.chunks)
        except CannotSplit:
            if spec.was_hollow and not site.needs_values:  # a kernel's strides may not be meta's
                site.needs_values = True
                site.proofs.forget(call)
                raise Outdated from None
            if spec.serial != call.serial:  # something may have changed since the proof
                raise Outdated from None
            raise

    def rehearse(self, call: Call, site: Site) -> None:
        """For the trial of a call that was paged."""
        with self._pager.metered():
            site.trial.rehearsed(call, digests_now(call, self._in_a_rehearsal(call, site)))

    def _in_a_rehearsal(self, call: Call, site: Site) -> Hollowing:
        note = functools.partial(self._journal.oom, where="forward", model=call.name)
        if site.needs_values:
            self._pager.start()
        return Hollowing(nullcontext if site.needs_values else self._pager.standing_by, note)

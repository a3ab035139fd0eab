"""What has been proven about one model's calls, and when that has to be done again."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from jupyter_gpu.fitting.batching import Cost
from jupyter_gpu.fitting.capture import Call, extent
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason, Why
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify import Conditions, Observation, Proof

_MOST_FINDINGS = 64
_MOST_PROOFS = 256  # of one signature
_MOST_FUTILE = 3  # looks in a row for numbers that a proof is not tied to
_FIRST_USES = 4
_SHARE_OF_TIME = 0.05  # for looking at a no again, after those

Numbers = tuple[object, ...]
Widen = Callable[[Proof, list[int]], dict[int, Conditions]]


@dataclass
class _Proven:
    """A library's code is trusted between two sizes of input at which it was proven."""

    proof: Proof
    numbers: Numbers
    shapes: Hashable
    works: tuple[int, int]
    conditions: dict[int, Conditions] = field(default_factory=dict)  # by the number's position
    is_inherited: bool = False  # from an earlier run of the cell, and not yet confirmed

    def differences(self, numbers: Numbers) -> list[int]:
        pairs = enumerate(zip(self.numbers, numbers, strict=False))
        return [position for position, (then, now) in pairs if then != now]

    def accepts(self, numbers: Numbers) -> bool:
        if self.numbers == numbers or not self.conditions or len(self.numbers) != len(numbers):
            return self.numbers == numbers
        return all(
            position in self.conditions and self.conditions[position].hold_for(numbers[position])
            for position in self.differences(numbers)
        )

    def covers(self, call: Call, numbers: Numbers) -> bool:
        if self.is_for_one_call(call):
            return self.proof.serial == call.serial
        if not self.accepts(numbers) or self.proof.in_dims.samples(call.inputs()) != self.samples:
            return False
        if call.anatomy.has_users_code:
            return self.shapes == _shapes(call)
        return self.works[0] <= call.work() <= self.works[1]

    def is_for_one_call(self, call: Call) -> bool:
        is_unsure = self.proof.is_ragged and call.anatomy.has_users_code
        return is_unsure or self.proof.in_dims.layout is not None

    @property
    def samples(self) -> int:
        return self.proof.whole.following.samples

    @property
    def answers(self) -> tuple[object, ...]:
        return tuple(read.answer for read in self.proof.reads)


@dataclass
class Finding:
    """For calls of one signature: the proofs, the latest first, or why there is none.

    A no is looked at again at uses 2, 4, 8 and so on, since a first call often sets things up.
    The later looks are left out where they would take more than a small share of the time.
    """

    why: Why | None = None
    proven: list[_Proven] = field(default_factory=list)
    uses: int = 0
    futile: int = 0
    not_before: float = 0  # the time of the next look at a no
    call: int = -1  # the last one that was counted
    tried: list[Proof] = field(default_factory=list)  # for that call, and found outdated
    answers: (
        tuple[object, ...] | None
    ) = ()  # that it is known to begin with, or None for a new proof


class Proofs:
    """The findings by signature, and what real calls have shown of side effects."""

    def __init__(self) -> None:
        self.observation = Observation()
        self._findings: dict[Hashable, Finding] = {}
        self._latest: Finding | None = None
        self._inspected = False

    def _finding(self, call: Call) -> Finding:
        if self._latest and self._latest.call == call.serial:
            return self._latest
        if len(self._findings) > _MOST_FINDINGS:
            self._findings.clear()
        finding = self._latest = self._findings.setdefault(call.signature(), Finding())
        if finding.call != call.serial:
            finding.uses, finding.call = finding.uses + 1, call.serial
            finding.tried, finding.answers = [], ()
            is_cheap = finding.uses <= _FIRST_USES or time.monotonic() > finding.not_before
            if finding.uses.bit_count() == 1 and is_cheap:
                finding.why = None
        return finding

    def find(
        self, call: Call, prove: Callable[[], Proof], widen: Widen, holds: Callable[[Proof], bool]
    ) -> Proof | Why:
        if self._inspected:
            return Why(Reason.OUTPUT_INSPECTED)
        if self.observation.effect:
            return Why(Reason.MODEL, self.observation.effect)
        finding, numbers = self._finding(call), call.numbers()
        if finding.why:
            return finding.why
        for known in finding.proven if finding.answers is not None else ():
            fits = known.answers[: len(finding.answers or ())] == finding.answers
            untried = not any(known.proof is proof for proof in finding.tried)
            if fits and untried and known.covers(call, numbers):
                if known.is_inherited and not holds(known.proof):
                    finding.proven = [other for other in finding.proven if not other.is_inherited]
                    break
                known.is_inherited = False
                finding.proven.sort(key=lambda other: other is not known)
                return known.proof
        start = time.monotonic()
        try:
            proof = prove()
        except CannotSplit as refusal:
            log.debug("%s cannot be split, since %s", call.name, refusal.why)
            finding.why = refusal.why
            finding.not_before = start + (time.monotonic() - start) / _SHARE_OF_TIME
            return refusal.why
        log.debug("%s can be split along %s", call.name, proof.in_dims.dims)
        finding.proven = [old for old in finding.proven if not old.is_for_one_call(call)]
        new = _Proven(proof, numbers, _shapes(call), (call.work(), call.work()))
        if not new.is_for_one_call(call) and (moving := _moving(call, finding, numbers)):
            new.conditions = widen(proof, moving)
            finding.futile = 0 if new.conditions else finding.futile + 1
        self._add(finding, new)
        return proof

    def lasting(self) -> dict[Hashable, Finding]:
        """What another run of the cell may start from, if it has the same model."""
        kept = {}
        for signature, finding in self._findings.items():
            proven = [
                replace(known, is_inherited=True)
                for known in finding.proven
                if not (known.proof.is_ragged or len(known.proof.cost.shares) > 1)
            ]
            if proven and not (finding.why or self._inspected):
                kept[signature] = Finding(proven=proven)
        return kept

    def inherit(self, findings: dict[Hashable, Finding]) -> None:
        self._findings = findings
        for known in (known for finding in findings.values() for known in finding.proven):
            known.proof.doubt()

    def is_refuted(self, call: Call) -> bool:
        return bool(self._inspected or self.observation.effect or self._finding(call).why)

    def _add(self, finding: Finding, new: _Proven) -> None:
        for old in finding.proven:
            if (old.numbers, old.answers, old.samples) == (new.numbers, new.answers, new.samples):
                new.works = min(*old.works, *new.works), max(*old.works, *new.works)
        others = [
            old
            for old in finding.proven
            if (old.numbers, old.shapes, old.answers) != (new.numbers, new.shapes, new.answers)
        ]
        finding.proven, finding.answers = [new, *others][:_MOST_PROOFS], new.answers

    def is_of_these_shapes(self, call: Call, proof: Proof) -> bool:
        """Only then can it check another size of micro-batch."""
        proven = self._finding(call).proven
        return any(known.proof is proof and known.shapes == _shapes(call) for known in proven)

    def outdated(self, call: Call, proof: Proof, answers: tuple[object, ...] | None) -> None:
        finding = self._finding(call)
        if proof.serial == call.serial and finding.proven:
            finding.why = Why(
                Reason.MODEL, "its micro-batches do not repeat the whole batch's steps"
            )
        finding.tried.append(proof)
        finding.answers = answers

    def forget(self, call: Call) -> None:
        self._finding(call).proven = []

    def disprove(self, call: Call, why: Why) -> None:
        finding = self._finding(call)
        finding.why, finding.proven = why, []

    def output_is_inspected(self) -> None:
        """Micro-batches would hide from the user how one output leads to another."""
        self._inspected = True

    def costs(self) -> list[Cost]:
        return [found.proven[0].proof.cost for found in self._findings.values() if found.proven]


def _shapes(call: Call) -> Hashable:
    return tuple(map(extent, call.inputs()))


def _moving(call: Call, finding: Finding, numbers: Numbers) -> list[int]:
    """The positions of the numbers that may be counters.

    Only in the user's code, where a micro-batch that reads one is compared in every step.
    """
    if not (finding.proven and call.anatomy.has_users_code and finding.futile < _MOST_FUTILE):
        return []
    last, count = finding.proven[0], len(call.snapshot.number_places())
    positions = {*last.conditions, *last.differences(numbers)}
    return [i for i in sorted(positions) if i < count and type(numbers[i]) in (int, float)]

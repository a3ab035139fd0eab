"""What the probe has said about one model's calls, and when it is asked again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from jupyter_gpu.fitting.batching import Cost
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason, Why
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify import Proof, Vouched

_MOST_FINDINGS = 64
_ALWAYS_PROBED = 32  # changes to a model's numbers
_PROBE_GAP = 64  # the fewest calls between probes for later changes


@dataclass
class Finding:
    """For calls of one signature: how they are split, or why not.

    The probe is a heuristic, so a yes is checked again at uses 2, 4, 8 and so on. A no stands.
    """

    spec: Proof | None = None
    why: Why | None = None
    _uses: int = 0
    _due: int = 1
    _call: int = -1  # the last one that was counted
    _numbers: list[float] = field(default_factory=list)  # on the model, at the last probe
    _changes: int = 0  # calls that found other numbers

    def needs_a_probe(self, call: Call) -> bool:
        """Counts the call as a use, once however often it is tried."""
        if self.why or self._call == call.serial:
            return False
        self._uses, self._call = self._uses + 1, call.serial
        known, numbers = self.spec, call.snapshot.numbers()
        wider = known and call.work() > 1.5 * known.cost.width * known.in_dims.samples(
            call.inputs()
        )
        if (
            self._uses >= self._due
            or wider
            or self._is_outdated_by(numbers)
            or (known and known.counts)
            or (known and known.thresholds and known.thresholds.takes_a_new_branch(call))
        ):
            self._due, self._numbers = 2 * self._uses, numbers
            return True
        return False

    def _is_outdated_by(self, numbers: list[float]) -> bool:
        """A schedule that changes a number at every step must not cause a probe at every step."""
        if numbers == self._numbers:
            return False
        self._changes += 1
        return self._changes <= _ALWAYS_PROBED or self._uses - self._due // 2 >= _PROBE_GAP


class Proofs:
    """The findings by signature, and the branches that have been checked since."""

    def __init__(self) -> None:
        self.vouched = Vouched()
        self._findings: dict[Hashable, Finding] = {}
        self._inspected = False

    def finding(self, call: Call, prove: Callable[[Proof | None], Proof]) -> Finding:
        if self._inspected:
            return Finding(why=Why(Reason.OUTPUT_INSPECTED))
        if len(self._findings) > _MOST_FINDINGS:
            self._findings.clear()
        finding = self._findings.setdefault(call.signature(), Finding())
        if finding.needs_a_probe(call):
            try:
                finding.spec = prove(finding.spec)
                log.debug("%s can be split along %s", call.name, finding.spec.in_dims)
            except CannotSplit as refusal:
                log.debug("%s cannot be split, since %s", call.name, refusal.why)
                # A probe that had no room says nothing against an earlier one.
                if not (finding.spec and refusal.why.reason is Reason.TOO_LARGE):
                    finding.spec, finding.why = None, refusal.why
        return finding

    def disprove(self, call: Call, why: Why) -> None:
        self._findings[call.signature()] = Finding(why=why)

    def output_is_inspected(self) -> None:
        """Micro-batches would hide from the user how one output leads to another."""
        self._inspected = True

    def costs(self) -> list[Cost]:
        return [finding.spec.cost for finding in self._findings.values() if finding.spec]

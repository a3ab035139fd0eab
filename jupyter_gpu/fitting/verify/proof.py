"""Finds the dimensions along which a call can be split, and checks each size of micro-batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import (
    Chunk,
    ChunkSpec,
    Collector,
    InDims,
    OutDim,
    Ragged,
    Result,
    evaluate,
)
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils import errors, pytree, tolerances
from jupyter_gpu.fitting.utils.errors import (
    CannotSplit,
    Reason,
    RunsBackward,
    is_oom,
    reason_of,
    why_it_failed,
)
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify.costs import cost_of
from jupyter_gpu.fitting.verify.following import Dims, Following, Shapes
from jupyter_gpu.fitting.verify.reads import Outdated, Path, Read
from jupyter_gpu.fitting.verify.record import Value
from jupyter_gpu.fitting.verify.rehearsal import Rehearsal, rehearse
from jupyter_gpu.fitting.verify.shards import Kind
from jupyter_gpu.fitting.verify.trace import Hollowing, Trace
from jupyter_gpu.fitting.verify.tracing import Tracing
from jupyter_gpu.fitting.verify.transcript import Departed, Transcript

DIFFERS = "its forward depends on the size of the batch"
_MOST_DEPARTURES = 2


@dataclass
class _Check:
    """What a micro-batch of one size is compared with."""

    digests: frozenset[int]
    transcript: Transcript | None = None
    departures: int = 0  # from a transcript, in a row
    is_due: bool = False  # a comparison, whoever's the code is

    def adopt(self, transcript: Transcript | None) -> None:
        self.is_due = False
        if transcript and transcript.is_complete:
            self.transcript = transcript
        else:
            self.departures = _MOST_DEPARTURES


@dataclass(frozen=True)
class Proof(ChunkSpec):
    """For the shapes, numbers and answers of one call."""

    reads: tuple[Read, ...]
    shares_a_draw: bool  # of torch's host generator, which every micro-batch must then repeat
    serial: int  # of that call
    was_hollow: bool  # some of its tensors had no room, and were only shapes
    digests: frozenset[int] = field(repr=False)  # as `digests_now` gives them
    whole: _Whole = field(repr=False)
    checked: dict[int, _Check] = field(default_factory=dict)  # by size

    @property
    def is_ragged(self) -> bool:
        """Then sizes depend on values, and a branch on a size may go any way in any micro-batch."""
        return bool(self.whole.following.sizes.entries)

    def wants_a_transcript(self, call: Call) -> bool:
        return call.anatomy.has_users_code and not self.is_ragged

    def doubt(self) -> None:
        """Anything may have changed, as between two cells."""
        for size, check in self.checked.items():
            self.checked[size] = _Check(check.digests, None, check.departures, is_due=True)

    def check(self, call: Call, chunks: Iterable[Chunk]) -> None:
        """Rehearses a micro-batch of each size that is new. Raises CannotSplit or Outdated."""
        for chunk in chunks:
            if chunk.size not in self.checked:
                with _as_a_verdict():
                    self.checked[chunk.size] = self._checked(call, chunk)

    def _checked(self, call: Call, chunk: Chunk) -> _Check:
        if self.wants_a_transcript(call):
            # Under a function mode, some of PyTorch's layers leave their fast path.
            with suppress(CannotSplit):
                return self._rehearsed(call, chunk, Transcript())
        return self._rehearsed(call, chunk, None)

    def _rehearsed(self, call: Call, chunk: Chunk, transcript: Transcript | None) -> _Check:
        following = self.whole.following
        inputs = batching.inputs_of(call.inputs(), self.in_dims.dims, chunk)
        part = rehearse(call, inputs, Path(self.reads), None, self.figures, transcript)
        nodes = [n for n in part.trace.nodes if n.digest is not None and not n.is_hidden]
        odd = [node.use.name for node in nodes if not following.allows(node, chunk.size)]
        shapes = tuple(leaf.shape for leaf in part.leaves if isinstance(leaf, Value))
        is_ragged = any(isinstance(dim, Ragged) for dim in self.out_dims)
        if (
            odd
            or {node.digest for node in nodes} != following.forms.keys()
            or not following.agree(
                shapes, self.whole.shapes, self.whole.dims, chunk.size, is_ragged
            )
            or not pytree.same(part.outcome(), self.whole.outcome)
        ):
            log.debug("With %d samples, %s differs in %s", chunk.size, call.name, odd[:3])
            raise CannotSplit(DIFFERS)
        check = _Check(part.trace.digests())
        check.adopt(transcript)
        return check


@dataclass(frozen=True)
class _Whole:
    """What micro-batches are compared with."""

    following: Following
    outcome: Any
    shapes: Shapes  # of the outputs
    dims: Dims


@contextmanager
def _as_a_verdict() -> Iterator[None]:
    """An error in a rehearsal is no error of the user's cell, which may well run whole."""
    try:
        yield
    except (CannotSplit, Outdated, RunsBackward):
        raise
    except Exception as error:
        if is_oom(error) or reason_of(error) or not errors.device_works():
            raise
        raise CannotSplit(why_it_failed(error)) from None


def prove(call: Call, hollowing: Hollowing, only: InDims | None = None) -> Proof:
    """Raises CannotSplit, with the reason of the guess that got furthest."""
    leaves = call.inputs()
    extra = (None,) * (len(leaves) - len(call.leaves))
    ragged = batching.ragged_dims(call.spec, call.leaves)
    regular = (in_dims.dims for in_dims in batching.likely_in_dims(call.leaves))
    guesses = [InDims(dims + extra) for dims in ([only.dims] if only else (*regular, *ragged))]
    if not guesses:
        raise CannotSplit("its arguments have no batch dimension")
    with _as_a_verdict():
        first = _rehearse_whole(call, hollowing)
        digests, reasons = _digests(first), []
        for figures in dict.fromkeys([frozenset[int](), first.scalars]):
            whole = _rehearse_whole(call, hollowing, figures) if figures else first
            for in_dims in guesses:
                following = Following(whole.trace, in_dims, in_dims.samples(leaves))
                try:
                    return _proof(call, whole, following.run(), in_dims, figures, digests)
                except CannotSplit as refusal:
                    log.debug(
                        "%s cannot be split along %s: %s", call.name, in_dims.dims, refusal.why
                    )
                    reasons.append((following.position, refusal.why))
        position, why = max(reasons, key=lambda reason: reason[0])
        raise CannotSplit(why, progress=position / max(len(first.trace.nodes), 1))


def _rehearse_whole(
    call: Call, hollowing: Hollowing, figures: frozenset[int] = frozenset()
) -> Rehearsal:
    leaves = call.inputs()
    inputs = batching.inputs_of(leaves, [None] * len(leaves), Chunk(0, 1, 1))
    try:
        return rehearse(call, inputs, hollowing=hollowing, figures=figures)
    except RuntimeError as error:
        if not is_oom(error):
            raise
        hollowing.on_oom(error)
    raise CannotSplit(Reason.TOO_LARGE)


def _digests(whole: Rehearsal) -> frozenset[int]:
    """With those of its custom Functions' backwards."""
    return frozenset(
        n.digest for n in whole.trace.nodes if n.digest is not None and not n.is_hidden
    )


def digests_now(call: Call, hollowing: Hollowing) -> frozenset[int]:
    """What the call would compute if it were made again now, to compare with `Proof.digests`."""
    try:
        with _as_a_verdict():
            return _digests(_rehearse_whole(call, hollowing))
    except (CannotSplit, RunsBackward):
        return frozenset()


def _proof(
    call: Call,
    whole: Rehearsal,
    following: Following,
    in_dims: InDims,
    figures: frozenset[int],
    digests: frozenset[int],
) -> Proof:
    _check_state(whole, following)
    pairs = list(zip(whole.leaves, whole.formulas, strict=True))
    out_dims = [formula or _out_dim(leaf, following, in_dims) for leaf, formula in pairs]
    tensors = [(x, d) for (x, _), d in zip(pairs, out_dims, strict=True) if isinstance(x, Value)]
    if not whole.terms and not any(isinstance(dim, int | Ragged) for dim in out_dims):
        raise CannotSplit("none of its outputs has a part for each sample that was found")
    if True in following.draws and following.draws_on_host:
        raise CannotSplit("its forward draws one number for the whole batch")
    made = [root.first for root in whole.trace.roots if root.first and root in following.growing]
    forms = {(value.dtype, value.root.device or torch.device("cpu")) for value in made}
    return Proof(
        in_dims,
        tuple(out_dims),
        len(whole.terms),
        whole.terms.index(True) if sum(whole.terms) == 1 else None,
        figures,
        whole.makers,
        any(isinstance(maker, batching.Template) for maker in whole.makers)
        or any("recipe" in node.use.given for node in whole.trace.nodes),
        frozenset(whole.state),
        cost_of(
            call, whole.trace, following, [x for x, dim in tensors if isinstance(dim, int | Ragged)]
        ),
        max((tolerances.epsilon(*form) for form in forms), default=0.0),
        following.uses_batchnorm,
        False in following.draws,
        any(dtype == torch.float16 for dtype, _ in forms),
        whole.lasting,
        not any(node.in_backward for node in whole.trace.nodes),
        tuple(following.reads),
        True in following.draws,
        call.serial,
        any(root.is_hollow for root in whole.trace.roots),
        digests,
        _Whole(
            following.without_the_trace(),
            whole.outcome(),
            tuple(value.shape for value, _ in tensors),
            tuple(dim if isinstance(dim, int) else getattr(dim, "dim", None) for _, dim in tensors),
        ),
    )


def _out_dim(leaf: Any, following: Following, in_dims: InDims) -> OutDim:
    if not isinstance(leaf, Value):
        return "same"
    kind, shards, points_to = following.of(leaf)
    if points_to:
        raise CannotSplit("it returns positions in the batch")
    for dim, span in shards if kind is Kind.SAMPLES else ():
        if in_dims.layout and span in in_dims.layout.sizes:
            return Ragged(dim, span, in_dims.layout)
    once = sorted(
        dim
        for dim, span in shards
        if isinstance(span, int) and leaf.shape[dim] == span * following.samples
    )
    if kind in (Kind.SAMPLES, Kind.NOISE, Kind.SHARED) and once:
        return once[0]
    if kind in (Kind.SHARED, Kind.COUNTER):
        return "same"
    if kind is Kind.SAMPLES:
        raise CannotSplit("its output does not have one part for each sample")
    raise CannotSplit("it returns a figure for the whole batch that is no sum or mean over it")


def _check_state(whole: Rehearsal, following: Following) -> None:
    kept = [(name, x) for (_, name), leaves in whole.state.items() for x in leaves] + whole.buffers
    for name, leaf in kept:
        if isinstance(leaf, Value) and following.of(leaf).kind not in (Kind.SHARED, Kind.COUNTER):
            raise CannotSplit(f"its forward sets {name!r} from the batch")
    if not whole.statistics.issuperset(following.batchnorm):
        raise CannotSplit("its forward updates a buffer from the batch")


def compared(call: Call, inputs: list[Any], path: Path, proof: Proof, size: int) -> Result:
    """Runs a real micro-batch, which must be like its rehearsal or raise Outdated.

    After `Departed`, it is to be taken back and compared once more.
    """
    check = proof.checked[size]
    if transcript := check.transcript:
        try:
            with path.followed():
                collector = Collector(proof.figures) if proof.terms else None
                result = evaluate(call, inputs, collector, transcript.followed(inputs))
        except Departed:
            check.transcript, check.departures = None, check.departures + 1
            raise
        check.departures = 0
        return result
    tracing = Tracing(Trace(inputs, call.snapshot.buffers.covers, strict=True), path, proof.figures)
    is_wanted = proof.wants_a_transcript(call) and check.departures < _MOST_DEPARTURES
    transcript = Transcript() if is_wanted else None
    path.begin()
    with tracing.around():
        result = evaluate(call, inputs, tracing, transcript.written(inputs) if transcript else None)
    path.finish()
    if tracing.trace.effect or tracing.trace.digests() != check.digests:
        raise Outdated
    check.adopt(transcript)
    return result

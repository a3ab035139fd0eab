"""The words for how a call was run."""

from __future__ import annotations

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.planning.plans import (
    Checkpoint,
    MicroBatch,
    Offload,
    Plan,
    Role,
    Strategy,
    Submodules,
    Whole,
    is_stopgap,
    strategy_of,
)
from jupyter_gpu.fitting.planning.site import Site
from jupyter_gpu.fitting.utils.errors import Reason
from jupyter_gpu.fitting.utils.journal import Journal, Method, product

_METHODS: dict[Strategy, Method] = {
    Strategy.NONE: "split",
    Strategy.CHECKPOINT: "recompute",
    Strategy.OFFLOAD: "offload",
}
_COSTS: dict[Method, str] = {
    "split": "",
    "parts": "its submodules are split or checkpointed instead, at about a third more time",
    "recompute": "its blocks are recomputed in the backward, at about a third more time",
    "offload": "activations wait in host memory, at the cost of a copy each way in every step",
}
_SMALLER = "Use smaller inputs, mixed precision or a smaller model."
_ADVICE = {
    Reason.EXACT: "Lower the batch size, or drop --exact to split the batch.",
    Reason.SINGLE_SAMPLE: _SMALLER,
    Reason.TOO_LARGE: _SMALLER,
}


def _method(plan: Plan) -> Method:
    by_submodules = isinstance(plan, Submodules) and not plan.offload
    return "parts" if by_submodules else _METHODS[strategy_of(plan)]


def ran_split(journal: Journal, call: Call, site: Site, plan: MicroBatch, drew: bool) -> None:
    count = len(plan.chunks)
    journal.ran(call.name, call.settings.grad, _method(plan), plan.batch_size, count, plan.size)
    announce(journal, call, site, plan, drew)
    if count > 1 and plan.spec.batchnorm:
        journal.differs("BatchNorm")
    if count > 1 and drew:
        journal.differs("random draws")


def announce(journal: Journal, call: Call, site: Site, plan: MicroBatch, drew: bool) -> None:
    if plan.role is Role.SUBMODULE:
        return
    count, training = len(plan.chunks), call.settings.grad
    head = f"batch {plan.batch_size}" if training else f"evaluation batch {plan.batch_size}"
    head += ", as asked" if plan.size == site.asked else " does not fit"
    how = product(plan.batch_size, count, plan.size)
    if count == 1:
        how = f"{call.name} is recomputed in the backward"
    if cost := _COSTS[_method(plan)]:
        how += f", and {cost}"
    if count == 1 or not plan.spec.batchnorm:
        how += ", same gradient" if training else ", same outputs"
        how += " but for the random draws" if drew and count > 1 else ""
    journal.tell((id(site), plan.strategy), f"{head}: {how}", count)


def ran_whole(
    journal: Journal, call: Call, plan: Submodules | Checkpoint | Offload, role: Role
) -> None:
    method = _method(plan)
    journal.ran(call.name, call.settings.grad, method)
    if is_stopgap(plan):
        return
    if redrawn := call.has_cudnn_dropout():
        journal.differs("random draws")
    if role is not Role.SUBMODULE:
        text = f"{call.name} is not split as a whole, since {plan.why}: {_COSTS[method]}"
        if call.settings.grad and not isinstance(plan, Submodules):
            text += ", same gradient" + " but for the random draws" * redrawn
        journal.tell((call.name, call.settings.grad), text, 4 ** list(_COSTS).index(method))


def exhausted(call: Call, plan: Plan) -> str:
    """Why there is nothing left to try."""
    means = ", even with activations in host memory" if call.settings.grad else ""
    if isinstance(plan, MicroBatch):
        return f"a micro-batch of {plan.size} does not fit in {call.name}{means}. {_SMALLER}"
    assert isinstance(plan, Whole)
    usual = "Lower the batch size, or use --batch-size N with `micro_batch_size` in the cell."
    advice = _ADVICE.get(plan.why.reason, usual)
    return f"{call.name} does not fit{means}, and is not split since {plan.why}. {advice}"

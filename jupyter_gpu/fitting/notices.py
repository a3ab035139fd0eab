"""The words for how a call was run."""

from __future__ import annotations

from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.journal import Journal, Method, product
from jupyter_gpu.fitting.planning import KEEP_BATCHNORM, NO_ROWS
from jupyter_gpu.fitting.probe import TOO_LARGE
from jupyter_gpu.fitting.sizing import Plan, Thrift
from jupyter_gpu.fitting.split import Split

_METHODS: dict[Thrift, Method] = {
    "none": "split",
    "parts": "parts",
    "recompute": "recompute",
    "offload": "offload",
    "parts+offload": "offload",
}
_COSTS = {
    "split": "",
    "parts": "its parts are split or recomputed instead, at about a third more time",
    "recompute": "its blocks are recomputed in the backward, at about a third more time",
    "offload": "activations wait in host memory, at the cost of a copy each way in every step",
}


def ran_split(journal: Journal, job: Split, part: bool) -> None:
    cuts, training = job.cuts, job.call.settings.grad
    size = max(cut.size for cut in cuts)
    journal.ran(job.name, training, _METHODS[job.plan.thrift], cuts[0].rows, len(cuts), size)
    job.is_part = part
    announce(journal, job)
    if len(cuts) > 1 and job.layout.batchnorm:
        journal.differs("BatchNorm")
    if len(cuts) > 1 and job.drew:
        journal.differs("random draws")


def announce(journal: Journal, job: Split) -> None:
    cuts, training = job.plan.cuts or [], job.call.settings.grad
    if job.is_part or not cuts:
        return
    rows, size = cuts[0].rows, max(cut.size for cut in cuts)
    head = f"batch {rows}" if training else f"evaluation batch {rows}"
    head += ", as asked" if size == job.site.asked else " does not fit"
    how = product(rows, len(cuts), size)
    if len(cuts) == 1:
        how = f"{job.name} is recomputed in the backward"
    if cost := _COSTS[_METHODS[job.plan.thrift]]:
        how += f", and {cost}"
    if len(cuts) == 1 or not job.layout.batchnorm:
        how += ", same gradient" if training else ", same outputs"
        how += " but for the random draws" if job.drew and len(cuts) > 1 else ""
    journal.tell((id(job.site), job.plan.thrift), f"{head}: {how}", len(cuts))


def ran_whole(journal: Journal, call: Call, plan: Plan, part: bool) -> None:
    method = _METHODS[plan.thrift]
    journal.ran(call.name, call.settings.grad, method)
    redrawn = bool(plan.reason) and call.has_cudnn_dropout()
    if redrawn:
        journal.differs("random draws")
    if plan.reason and not part:
        text = f"{call.name} is not split as a whole, since {plan.reason}: {_COSTS[method]}"
        same = ", same gradient" if call.settings.grad and "parts" not in plan.thrift else ""
        same += " but for the random draws" if same and redrawn else ""
        journal.tell((call.name, call.settings.grad), text + same, 4 ** list(_COSTS).index(method))


def exhausted(call: Call, plan: Plan) -> str:
    """Why there is nothing left to try."""
    means = ", even with activations in host memory" if call.settings.grad else ""
    if plan.cuts:
        size = max(cut.size for cut in plan.cuts)
        return (
            f"a micro-batch of {size} does not fit in {call.name}{means}. "
            "Use smaller inputs, mixed precision or a smaller model."
        )
    advice = "Lower the batch size, or use --batch-size N with `micro_batch_size` in the cell."
    if plan.reason == KEEP_BATCHNORM:
        advice = "Lower the batch size, or drop --exact to split the batch."
    elif plan.reason in (NO_ROWS, TOO_LARGE):
        advice = "Use smaller inputs, mixed precision or a smaller model."
    return f"{call.name} does not fit{means}, and is not split since {plan.reason}. {advice}"

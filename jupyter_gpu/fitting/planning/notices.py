"""The words for how a call was run."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.planning.plans import (
    Checkpoint,
    MicroBatch,
    Offload,
    Paged,
    Plan,
    Strategy,
    Tiled,
    Whole,
    strategy_of,
)
from jupyter_gpu.fitting.planning.site import Site
from jupyter_gpu.fitting.utils import host
from jupyter_gpu.fitting.utils.errors import Reason, has_tag, operator_in
from jupyter_gpu.fitting.utils.journal import Journal, unchanged
from jupyter_gpu.fitting.utils.report import Method
from jupyter_gpu.units import format_bytes

_METHODS: dict[Strategy, Method] = {
    Strategy.NONE: "split",
    Strategy.CHECKPOINT: "recompute",
    Strategy.OFFLOAD: "offload",
}
_COSTS: dict[Method, str] = {
    "split": "",
    "recompute": "its blocks run once more in the backward",
    "offload": "its activations wait in host memory",
}
SPLIT_BATCHNORM = (
    "Or pass --micro-batch N, without --exact, to let BatchNorm see micro-batches, which changes "
    "the result."
)
_ADVICE = {
    Reason.EXACT: "Lower the batch size, or drop --exact to split the batch.",
    Reason.BATCHNORM: f"Lower the batch size. {SPLIT_BATCHNORM}",
    Reason.FEW_FOR_BATCHNORM: "Pass a smaller --micro-batch, or use smaller inputs.",
}


def _method(plan: Plan) -> Method:
    if isinstance(plan, Paged) or (isinstance(plan, Checkpoint) and plan.trial):
        return "offload"
    return "recompute" if isinstance(plan, Tiled) else _METHODS[strategy_of(plan)]


def ran_split(journal: Journal, call: Call, site: Site, plan: MicroBatch, drew: bool) -> None:
    count = len(plan.chunks)
    journal.ran(call.name, call.settings.grad, _method(plan), plan.batch_size, count, plan.size)
    announce(journal, call, site, plan)
    if count > 1 and plan.spec.batchnorm:
        journal.differs("BatchNorm")
    if count > 1 and drew:
        journal.differs("random draws")


def announce(journal: Journal, call: Call, site: Site, plan: MicroBatch) -> None:
    if call.within:
        return _announce_parts(journal, call.within)
    count, training = len(plan.chunks), call.settings.grad
    batch = f"{'A' if training else 'An evaluation'} batch of {plan.batch_size}"
    too_large = f"{batch} does not fit in {memory_of(call.devices())}"
    chunks = micro_batches(plan.batch_size, count, plan.size)
    if count == 1:
        text = f"{too_large}, so {call.name} is recomputed in the backward"
    elif call.part_of:
        text = (
            f"{call.part_of} is not split, but its {call.name} is: {batch.lower()} runs as {chunks}"
        )
    elif plan.size == site.asked:
        text = f"{batch} runs as {chunks}, as asked"
    else:
        text = f"{too_large}, so it runs as {chunks}"
    if cost := _COSTS[_method(plan)]:
        text += f", and {cost}"
    return journal.tell((id(site), plan.strategy), f"{text}.", count, unchanged(training))


def micro_batches(batch: int, count: int, size: int) -> str:
    return f"{count} micro-batches of {'' if count * size == batch else 'at most '}{size}"


def memory_of(devices: Iterable[torch.device]) -> str:
    return "GPU memory" if any(device.type != "cpu" for device in devices) else "memory"


def _announce_parts(journal: Journal, model: str) -> None:
    journal.tell(
        model,
        f"{model} has hooks or an iterator, and must run once for each batch. To save memory, its "
        "parts are split where they can be, and the rest waits in host memory.",
    )


def ran_whole(journal: Journal, call: Call, plan: Paged | Tiled | Checkpoint | Offload) -> None:
    method, training = _method(plan), call.settings.grad
    journal.ran(call.name, training, method)
    head = f"{call.name} is not split into micro-batches, since {plan.why}."
    memory = memory_of(call.devices())
    if call.within:
        _announce_parts(journal, call.within)
    if isinstance(plan, Tiled):
        return journal.tell(
            (call.name, "tiles"),
            f"The logits of {call.name} do not fit in {memory}, so they are computed a few tokens "
            "at a time.",
            assurance=unchanged(training),
        )
    if isinstance(plan, Checkpoint) and plan.trial:
        return None
    if isinstance(plan, Paged):
        if not call.within and plan.why.reason is not Reason.ON_TRIAL:
            journal.will_page((call.name, training), head)
        return None
    cost = _COSTS[method]
    if isinstance(plan, Checkpoint) and plan.by_call:
        cost = "each call runs once more in the backward"
    if isinstance(plan, Checkpoint) and call.has_cudnn_dropout():
        journal.differs("random draws")
    text = f"{head} To fit in {memory}, {cost}."
    weight = 4 ** list(_COSTS).index(method)
    return journal.tell((call.name, training), text, weight, unchanged(True))


def obstacle(error: BaseException) -> str | None:
    """Why paging did not overcome this OOM, if it was tried."""
    if has_tag(error, "host"):
        free, reserve = format_bytes(host.available()), format_bytes(host.reserve())
        return f"host memory has no room to page to ({free} is free, and {reserve} must stay so)"
    if operator := operator_in(error):
        return f"one operator, {operator}, does not fit by itself"
    return None


def with_advice(what: str, error: BaseException, cure: str = "Lower the batch size.") -> str:
    return f"{what}: {why}. {cure}" if (why := obstacle(error)) else f"{what}. {cure}"


def exhausted(call: Call, plan: Plan, error: BaseException) -> str:
    """Why there is nothing left to try."""
    if isinstance(plan, MicroBatch):
        what = f"a micro-batch of {plan.size} does not fit in {call.name}"
        is_floor = plan.spec.batchnorm and plan.size > 2
        return with_advice(
            what, error, _ADVICE[Reason.FEW_FOR_BATCHNORM] if is_floor else _smaller(call)
        )
    assert isinstance(plan, Whole)
    what = f"{call.name} is not split, since {plan.why}, and does not fit whole"
    if plan.why.reason is Reason.SINGLE_SAMPLE:
        return with_advice(what, error, _smaller(call))
    return with_advice(what, error, _ADVICE.get(plan.why.reason, "Lower the batch size."))


def _smaller(call: Call) -> str:
    """The advice where one sample is too much."""
    if call.settings.autocast or not host.are_mostly_wide(call.weights):
        return "Use smaller inputs or a smaller model."
    return "Use smaller inputs, mixed precision or a smaller model."

"""What paging has to know about optimizers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from jupyter_gpu.fitting.utils import cards, host, pytree

# The least number of tensors of state for each weight. On CUDA, the step of each of these also
# makes a temporary for every weight of a group at once.
_STATE = {
    **dict.fromkeys((optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.Adadelta), 2),
    **dict.fromkeys((optim.RMSprop, optim.Adagrad), 1),
}
USUAL_OPTIMIZERS = {*_STATE, optim.SGD}


def state_of(optimizer: Optimizer) -> list[Tensor]:
    tensors = pytree.tensors_in(list(getattr(optimizer, "state", {}).values()))
    return [tensor for tensor in tensors if type(tensor) is Tensor and host.is_array(tensor)]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def step_will_run_out(optimizer: Optimizer) -> bool:
    """True only where that is certain, so that a step that fits stays the plain one."""
    if type(optimizer) not in _STATE:
        return False
    new_state: Counter[torch.device] = Counter()
    temporaries: Counter[tuple[torch.device, int, torch.dtype]] = Counter()
    for index, group in enumerate(optimizer.param_groups):
        for weight in group["params"]:
            if weight.grad is None or not (weight.is_cuda and host.is_dense(weight)):
                continue
            if not optimizer.state.get(weight):
                new_state[weight.device] += _STATE[type(optimizer)] * weight.nbytes
            if _is_left_to_choose(group):
                temporaries[weight.device, index, weight.dtype] += weight.nbytes
    return any(
        new_state[card] + size > cards.unallocated(card) for (card, *_), size in temporaries.items()
    )


def _is_left_to_choose(group: dict[str, object]) -> bool:
    return group.get("foreach", False) is None and not group.get("fused")


def one_weight_at_a_time(optimizer: Optimizer) -> Callable[[], None]:
    """Left to choose, an optimizer on CUDA sweeps its state many times, with large temporaries.

    Returns what leaves it the choice again.
    """
    free = list(filter(_is_left_to_choose, optimizer.param_groups))

    def choose(foreach: bool | None) -> None:
        for group in free:
            group["foreach"] = foreach

    choose(False)
    return functools.partial(choose, None)

"""Works out from a trace what memory a sample takes, forward and backward."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

import torch

from jupyter_gpu.fitting.batching import Cost
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.verify.following import Following
from jupyter_gpu.fitting.verify.record import Root, Value
from jupyter_gpu.fitting.verify.trace import Trace


def cost_of(call: Call, trace: Trace, following: Following, outputs: list[Value]) -> Cost:
    """A saved tensor lives until the backward is back at its node.

    A tensor's gradient lives from its last use back to its birth. So at each node the forward
    holds the saved tensors and those that Python has, and the backward the saved ones and those
    gradients, with one more for the formulas' own temporaries.
    """
    end, work = len(trace.nodes) + 1, call.work()
    forward = {index for index, node in enumerate(trace.nodes) if not node.in_backward}
    made = [root for root in trace.roots if root.born in forward and root.is_counted]
    growing = [root for root in made if root in following.growing]
    returned = {value.root for value in outputs}
    sizes = [w.numel() * w.element_size() for w in call.weights if w.requires_grad] or [0]
    each = [value.dtype.itemsize * torch.Size(value.shape).numel() for value in outputs]
    cards: Counter[torch.device] = Counter()
    for root in growing:
        if root.device and root.device.type != "cpu" and root.nbytes:
            cards[root.device] += root.nbytes
    shared = _peak([root for root in made if root not in following.growing], returned, end, False)
    return Cost(
        shared + call.settings.grad * (sum(sizes) + max(sizes)),
        max(sizes),
        max(_peak(growing, returned, end, call.settings.grad), 1) / work,
        sum(root.nbytes for root in growing if root.saved is not None) / work,
        max((root.nbytes for root in growing), default=0) / work,
        sum(each) / work,
        max(each, default=0) / work,
        work / following.samples,
        {card: size / cards.total() for card, size in cards.items()},
    )


def _peak(roots: list[Root], returned: set[Root], end: int, trained: bool) -> int:
    forward, backward = [0] * (end + 2), [0] * (end + 2)

    def hold(changes: list[int], root: Root, start: int, stop: int) -> None:
        changes[start] += root.nbytes
        changes[stop] -= root.nbytes

    for root in roots:
        lasts = root.saved is not None or root.died is None or root in returned
        hold(forward, root, root.born, end if lasts else max(root.died or 0, root.born + 1))
        if trained and (root.saved is not None or root in returned):
            hold(backward, root, 0 if root in returned else root.born, end)
        if trained and root.is_trained:
            hold(backward, root, root.born, end if root in returned else root.last_use + 1)
    return max(*accumulate(forward), *accumulate(backward))

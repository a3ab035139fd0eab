"""1,000 steps hold no more memory than 100."""

import gc
import sys
from collections import Counter

import pytest
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import Job, Net
from tests.fitting.processes import in_a_process

pytestmark = pytest.mark.card_too

# Python keeps up to 4,096 attribute names that C code has looked up.
clear_caches = getattr(sys, "_clear_internal_caches", sys._clear_type_cache)
WAYS = {
    "unsplit": (None, F.cross_entropy),
    "one_pass": (2, F.cross_entropy),
    "replay": (2, harness.contrastive),
}


def growth(way):
    """From step 100 to step 1,000. The collector is off, since a GPU cannot wait for it."""
    (micro_batch, loss), capped = WAYS[way], harness.allocator()
    job = Job(lambda: Net(depth=1), loss, rows=4, length=2)

    def after(steps):
        for _ in range(steps):
            job.step()
            del job.gradients[:], job.losses[:]
        tensors = capped.live()
        gc.collect()
        clear_caches()
        return tensors, sys.getallocatedblocks(), Counter(map(type, gc.get_objects()))

    gc.disable()
    with jupyter_gpu.fitbatch(micro_batch=micro_batch) as fit:
        early, late = after(100), after(900)
    objects = {kind.__name__: count for kind, count in (late[2] - early[2]).items()}
    return late[0] - early[0], late[1] - early[1], objects, fit.report


@pytest.mark.parametrize("way", WAYS)
def test_a_long_run_does_not_grow(way):
    tensor_bytes, blocks, objects, report = in_a_process(growth, way)
    assert report.steps == 1000 and bool(report.sizes) == (way != "unsplit")
    assert tensor_bytes <= 0
    assert sum(objects.values()) < 100, objects
    assert blocks < 800, "about one Python allocation for each step"

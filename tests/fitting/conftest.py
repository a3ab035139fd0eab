import gc

import pytest


@pytest.fixture(scope="module")
def thaw():
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def frozen_heap(thaw):
    """Earlier tests' garbage must not free memory now, and a whole collection takes long."""
    from jupyter_gpu import fitting

    gc.collect()
    fitting.keep_weights()  # as after each cell, so that no earlier test's model keeps the pager on
    gc.freeze()


@pytest.fixture
def capped():
    """The capped allocator. It is process-wide, so its cap is always lifted afterwards."""
    from tests.fitting.harness import allocator

    device = allocator()
    gc.freeze()  # what the allocator's first use has imported
    yield device
    device.cap(None)
    device.fail_after(None)


@pytest.fixture(autouse=True)
def one_thread():
    """On tiny tensors more threads only wait for each other, and for long on a busy machine."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("float64", marks=pytest.mark.card_too),
        pytest.param("float32", marks=pytest.mark.card_too),
        pytest.param("float16", marks=pytest.mark.card),
    ],
)
def each_precision(request):
    from tests.fitting.harness import PRECISIONS

    return PRECISIONS[request.param]


@pytest.fixture
def precision(each_precision, monkeypatch):
    """Runs a test once in each precision, which every `Job` then has."""
    from tests.fitting.harness import Job

    monkeypatch.setattr(Job, "precision", each_precision)
    return each_precision

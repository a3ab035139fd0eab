import gc

import pytest


@pytest.fixture
def capped():
    """The capped allocator. It is process-wide, so its cap is always lifted afterwards."""
    from tests.fitting.harness import allocator

    device = allocator()
    gc.freeze()  # earlier tests' garbage must not free memory now, and collections get quick
    yield device
    device.cap(None)
    device.fail_after(None)
    gc.unfreeze()


@pytest.fixture(autouse=True)
def one_thread():
    """On tiny tensors more threads only wait for each other, and for long on a busy machine."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)

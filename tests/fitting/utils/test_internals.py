import torch

from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.utils import internals


def test_a_saved_number_is_still_readable_after_packing_under_a_mode():
    x, pager = torch.ones(3, requires_grad=True), Pager()
    y = x * 0.5
    pager.start()
    try:
        internals.replace_saved(y.grad_fn, lambda _: None, lambda _: None)
    finally:
        pager.stop()
    assert [tensor.item() for tensor in internals.peek_saved(y.grad_fn)] == [0.5]


def test_a_tensor_that_cannot_be_packed_stays_saved():
    def fail(_):
        raise torch.OutOfMemoryError

    x = torch.full([3], 2.0, requires_grad=True)
    y = x.sin()
    internals.replace_saved(y.grad_fn, fail, fail)
    y.sum().backward()
    assert torch.equal(x.grad, x.detach().cos())

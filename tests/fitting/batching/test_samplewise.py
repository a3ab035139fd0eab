"""The rules for operations between an output and its loss, against the operations themselves."""

import pytest
import torch
from torch import Tensor
from torch.nn import functional as F

from jupyter_gpu.fitting.batching import Spread, Symbol, added, even_chunks, follow, take

torch.manual_seed(0)
OUT = torch.randn(7, 4, 5, dtype=torch.float64)
LABELS = torch.randint(5, (7, 4)).masked_fill(torch.arange(7)[:, None] < 3, -100)
CHUNKS = even_chunks(7, 3)  # the first has no label at all

APART = {
    "flatten": (Tensor.flatten, 0, 1),
    "transpose": (Tensor.transpose, 0, 1),
    "last_token": (Tensor.__getitem__, (slice(None), -1)),
    "mask": (Tensor.__getitem__, LABELS >= 0),
    "weights_by_sample": (Tensor.mul, torch.rand(7, 1, 1)),
    "weights_by_class": (Tensor.mul, torch.rand(5)),
    "softmax": (Tensor.softmax, -1),
    "sum_of_classes": (Tensor.sum, 2),
}
ACROSS = {
    "softmax": (Tensor.softmax, 0),
    "mean": (Tensor.mean, 0),
    "some_samples": (Tensor.__getitem__, slice(1, None)),
    "regrouped": (Tensor.view, 2, 70),
    "no_rule": (Tensor.cumsum, 1),
}


def symbol(whole=OUT):
    spread = Spread(0, tuple(range(len(whole) + 1)))
    return Symbol(whole.to("meta"), spread, whole.device, lambda _, chunk: take(whole, 0, chunk))


@pytest.mark.parametrize("name", APART)
def test_chunks_of_an_operation_join_to_its_result(name):
    function, *args = APART[name]
    step, expected = follow(function, (symbol(), *args), {}), function(OUT, *args)
    joined = torch.full_like(step.like, torch.nan, device="cpu")
    for chunk in CHUNKS:
        step.spread.place(joined, step.on_chunk(None, chunk), chunk)
    torch.testing.assert_close(joined, expected)


@pytest.mark.parametrize("name", ACROSS)
def test_an_operation_that_may_mix_samples_is_not_followed(name):
    function, *args = ACROSS[name]
    assert follow(function, (symbol(), *args), {}) is None


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "sum"}, {"weight": torch.rand(5).double(), "label_smoothing": 0.1}],
    ids=["mean", "sum", "weighted"],
)
def test_the_terms_of_uneven_chunks_add_up_to_the_batchs_loss(options):
    step = follow(F.cross_entropy, (symbol(OUT.mT), LABELS), options)
    loss = added([step.on_chunk(None, chunk) for chunk in CHUNKS]).value()
    torch.testing.assert_close(loss, F.cross_entropy(OUT.mT, LABELS, **options))

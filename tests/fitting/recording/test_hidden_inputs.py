"""What an operator reads beside its operands: a sparse tensor's parts, and global settings."""

import pytest
import torch

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, Net


class WithAMatrix(Net):
    def __init__(self, layout, change):
        super().__init__()
        self.matrix, self.change = torch.eye(32).double().to_sparse(layout=layout), change

    def forward(self, x):
        out = super().forward(x)
        with torch.no_grad():
            scale = self.change(self.matrix, out)
        return (self.matrix @ out.detach()) * out * scale


def write_the_values(matrix, out):
    matrix.values().mul_(out.abs().mean(1))
    return 1


def write_the_matrix(matrix, out):
    scale = out * matrix.values()[:, None]
    matrix.neg_()
    return scale


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("change", [write_the_values, write_the_matrix])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_and_its_values_see_each_others_writes(layout, change):
    plain, job = (Job(lambda: WithAMatrix(layout, change)) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=8):
        job.run(2)
    assert job.distance(plain.run(2)) < ROUNDING


@pytest.mark.card_too
def test_an_operator_runs_under_the_settings_of_its_call():
    class Dividing(Net):
        def forward(self, x):
            out = super().forward(x)
            torch.set_default_dtype(torch.float64)
            sevenths = (1000 * out).long() / 7
            torch.set_default_dtype(torch.float32)
            return out * sevenths

    plain, job = Job(Dividing), Job(Dividing)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert harness.forwards_of(job) == [8] * 4
    assert job.distance(plain.run(1)) < ROUNDING and torch.get_default_dtype() is torch.float32


@pytest.mark.card_too
def test_dropout_has_the_plain_mask_where_a_kernel_chooses_its_own_strides(capped):
    """GroupNorm keeps channels last, unlike its kernel for fake tensors."""

    class Normalized(torch.nn.GroupNorm):
        def forward(self, x):
            image = x.unflatten(1, (8, 8)).permute(0, 3, 1, 2)
            return torch.dropout(super().forward(image), 0.5, True).flatten(2).mT

    plain, job = (Job(lambda: Net(lambda: Normalized(2, harness.WIDTH))) for _ in range(2))
    torch.manual_seed(1)
    need = harness.peak_of(capped, plain.run)
    torch.manual_seed(1)
    with harness.room(capped, 0.5 * need), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.sizes[-1].method == "split" and job.distance(plain) < ROUNDING

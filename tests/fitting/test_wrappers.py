"""nn.DataParallel and DeepSpeed, through stand-ins where they would need a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, Net


class OnCpus(nn.DataParallel):
    """DataParallel's own forward over some "devices" that are all the CPU."""

    def __init__(self, module, count):
        nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, 0, list(range(count))
        self.output_device, self.src_device_obj = 0, torch.device("cpu")

    def scatter(self, inputs, kwargs, device_ids):
        shares = list(zip(*(tensor.chunk(len(device_ids)) for tensor in inputs), strict=True))
        return shares, [{} for _ in shares]

    def replicate(self, module, device_ids):
        return [self._replica(module) for _ in device_ids]

    def _replica(self, module):
        """As in torch: its weights are plain attributes, computed from the original's."""
        replica = module._replicate_for_data_parallel()
        replica._former_parameters = {}
        for name, child in module.named_children():
            setattr(replica, name, self._replica(child))
        for name, weight in module.named_parameters(recurse=False):
            replica._former_parameters[name] = weight.clone()
            setattr(replica, name, replica._former_parameters[name])
        return replica

    def parallel_apply(self, replicas, inputs, kwargs):
        grad = torch.is_grad_enabled()

        def apply(replica, args):
            with torch.set_grad_enabled(grad):
                return replica(*args)

        with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as threads:
            return list(threads.map(apply, replicas, inputs))

    def gather(self, outputs, output_device):
        return torch.cat([torch.atleast_1d(output) for output in outputs])


class OwnLoss(Net):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y.masked_fill(y == 0, -100))


class OwnLossJob(Job):
    def forward(self, x, y):
        return self.model(x, y).mean()  # of one loss for each device, as Trainer does


def without_a_gpu(module):
    if torch.cuda.is_available():
        pytest.skip("the real one would move the model to a GPU")
    return nn.DataParallel(module)


WRAPPERS = {
    "no_device": without_a_gpu,
    "one_device": lambda module: OnCpus(module, 1),
    "two_devices": lambda module: OnCpus(module, 2),
    "uneven_shares": lambda module: OnCpus(module, 3),
}


@pytest.mark.parametrize("share", [0.35, 0.95])
@pytest.mark.parametrize(
    ("kind", "build"), [(Job, Net), (OwnLossJob, OwnLoss)], ids=["out", "loss"]
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_data_parallel_keeps_its_gradient(capped, wrapper, kind, build, share):
    plain, job = (kind(lambda: WRAPPERS[wrapper](build())) for _ in range(2))
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, share * need), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert job.distance(plain) < ROUNDING
    assert fit.report.ooms and fit.report.exact
    assert "parallel_apply" not in vars(job.model)


class DeepSpeedEngine(nn.Module):
    """Has the real one's name and its way of running a step."""

    def __init__(self):
        super().__init__()
        self.module, self.forwards = Net(), []

    def forward(self, x):
        self.forwards.append(len(x))
        return self.module(x)


def test_deepspeed_is_untouched_while_it_fits():
    plain, job = Job(DeepSpeedEngine).run(), Job(DeepSpeedEngine)
    with jupyter_gpu.fitbatch(micro_batch=4) as fit:
        job.run()
    assert job.distance(plain) == 0
    assert job.model.forwards == plain.model.forwards
    assert not fit.report.sizes


@pytest.mark.parametrize("share", [0.35, 0.95], ids=["forward", "backward"])
def test_deepspeed_is_refused_on_an_oom(capped, share):
    need, job = harness.peak_of(capped, Job(DeepSpeedEngine).run), Job(DeepSpeedEngine)
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.room(capped, share * need),
        jupyter_gpu.fitbatch() as fit,
    ):
        job.run()
    assert fit.report.refusal.startswith(CANNOT) and "DeepSpeed" in fit.report.refusal
    assert job.model.forwards == [32]

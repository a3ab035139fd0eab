"""Real processes on gloo over loopback. They meet through a file, so that no store listens."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, Net, apart
from tests.fitting.processes import PATIENCE_S, ROOT, in_a_process, in_processes

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (dist.is_available() and dist.is_gloo_available()),
    reason="needs gloo on Linux",
)

STEPS = 5
LAUNCH_ENV = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


class Buffered(Net):
    """Its output depends on a buffer that each forward moves, and that the wrapper broadcasts."""

    def __init__(self, spare=False):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.spare = nn.Linear(2, 2) if spare else None

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + 0.1 * self.calls)


@dataclass(frozen=True)
class Squeeze:
    """From this step on, a rank has a share of what it needs, or nothing more for its backward."""

    step: int = 1
    share: float | None = None


@dataclass(frozen=True)
class Setup:
    unused: bool = False
    small_buckets: bool = False
    accumulate: bool = False
    hooked: bool = True  # or else the reducer calls its collectives from C++
    loss: object = torch.nn.functional.cross_entropy


def join(rank, store):
    os.environ.update(LAUNCH_ENV)
    patience = timedelta(seconds=2 * PATIENCE_S)  # a hang must show, and not end by a timeout
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=rank)


def replica(rank, setup):
    job = Job(lambda: Buffered(setup.unused), setup.loss, seed=rank)
    job.model.scale += rank
    job.model = nn.parallel.DistributedDataParallel(
        job.model,
        find_unused_parameters=setup.unused,
        bucket_cap_mb=0.001 if setup.small_buckets else None,
    )
    job.reduced = []  # the step of each all-reduce

    def count(group, bucket):
        job.reduced.append(len(job.gradients))
        return allreduce_hook(group, bucket)

    if setup.hooked:
        job.model.register_comm_hook(None, count)
    return job


def train(job, setup, before_forward=lambda step: None, before_backward=lambda step: None):
    for step in range(1, STEPS + 1):
        before_forward(step)
        job.optimizer.zero_grad()
        for last in (False, True) if setup.accumulate else (True,):
            with nullcontext() if last else job.model.no_sync():
                loss = job.forward(job.x, job.y if last else job.y.flip(0))
                before_backward(step)
                loss.backward()
        job.losses.append(loss.item())
        job.gradients.append(harness.flat(p.grad for p in job.model.parameters()))
        job.optimizer.step()


def rank_main(rank, store, squeeze, setup):
    join(rank, store)
    capped = harness.allocator()
    plain, job = replica(rank, setup), replica(rank, setup)
    need = harness.peak_of(capped, lambda: train(plain, setup))
    base = capped.live()

    def before_forward(step):
        if squeeze and squeeze.share and step == squeeze.step:
            capped.cap(base + int(squeeze.share * need))

    def before_backward(step):
        if squeeze and not squeeze.share and step == squeeze.step and not capped.failures():
            capped.cap(capped.live() + 30_000)  # enough for the head's gradient only

    starved = squeeze and (squeeze.share or 1) < 0.01
    host = harness.full_host() if starved else nullcontext()
    with (
        host,
        harness.always_watched(),
        harness.kernels("gelu") as rows,
        jupyter_gpu.fitbatch() as fit,
    ):
        train(job, setup, before_forward, before_backward)
    capped.cap(None)
    dist.barrier()
    dist.destroy_process_group()
    return {
        "distance": job.distance(plain),
        "buffers": apart(*(harness.flat(j.model.buffers()) for j in (job, plain))),
        "forwards": sum(rows) / (32 * len(job.model.module.blocks)),
        "weights": job.weights().tolist(),
        "reduced": job.reduced,
        "plainly reduced": plain.reduced,
        "ooms": [[oom.step, oom.where] for oom in fit.report.ooms],
        "sizes": sorted({size.micro_batch for size in fit.report.sizes if size.micro_batch}),
    }


def two_ranks(tmp_path, squeezes, setup):
    return in_processes(rank_main, *((r, tmp_path / "store", squeezes[r], setup) for r in (0, 1)))


def assert_like_uncapped(ranks):
    assert ranks[0]["weights"] == ranks[1]["weights"]
    for rank in ranks:
        assert rank["distance"] < ROUNDING
        assert rank["buffers"] == 0
        assert rank["reduced"] == rank["plainly reduced"]


def finished(ended):
    assert [rank.code for rank in ended] == [0, 0], "\n".join(rank.stderr for rank in ended)
    return [rank.value for rank in ended]


SETUPS = {
    "plain": Setup(),
    "contrastive": Setup(loss=harness.contrastive),
    "find_unused_parameters": Setup(unused=True),
    "small_buckets": Setup(small_buckets=True),
    "no_sync": Setup(accumulate=True),
    "own_reducer": Setup(unused=True, small_buckets=True, hooked=False),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_ranks_with_different_caps_end_like_uncapped_ranks(tmp_path, setup):
    ranks = finished(two_ranks(tmp_path, (Squeeze(1, 0.25), Squeeze(3, 0.6)), SETUPS[setup]))
    assert_like_uncapped(ranks)
    assert [rank["ooms"][0] for rank in ranks] == [
        [1, "forward"],
        [5 if setup == "no_sync" else 3, "forward"],
    ]
    assert max(ranks[0]["sizes"]) < max(ranks[1]["sizes"])
    if not SETUPS[setup].small_buckets:
        assert ranks[0]["reduced"] == list(range(STEPS)), "one all-reduce for each synced backward"


@pytest.mark.parametrize("setup", SETUPS)
def test_ooms_in_the_backward_at_different_steps(tmp_path, setup):
    ranks = finished(two_ranks(tmp_path, (Squeeze(1), Squeeze(4)), SETUPS[setup]))
    assert_like_uncapped(ranks)
    assert [rank["ooms"][0][1] for rank in ranks] == ["backward", "backward"]


def test_many_buckets_are_reduced_after_one_pass(tmp_path):
    ranks = finished(two_ranks(tmp_path, (Squeeze(1, 0.5), None), SETUPS["own_reducer"]))
    assert_like_uncapped(ranks)
    assert ranks[0]["sizes"] and ranks[0]["forwards"] == STEPS


def test_a_rank_with_room_is_not_split(tmp_path):
    ranks = finished(two_ranks(tmp_path, (None, Squeeze(2, 0.4)), Setup()))
    assert_like_uncapped(ranks)
    assert not ranks[0]["ooms"] and not ranks[0]["sizes"]
    assert ranks[1]["sizes"]


def test_a_rank_that_gives_up_ends_the_job(tmp_path):
    other, starved = two_ranks(tmp_path, (None, Squeeze(3, 0.004)), Setup())
    assert starved.code and other.code
    assert CANNOT in starved.stderr
    assert "OutOfMemoryError" in starved.stderr
    assert CANNOT not in other.stderr


def launched(folder, shares):
    """A rank under a launcher."""
    rank = int(os.environ["RANK"])
    result = rank_main(rank, Path(folder, "store"), Squeeze(1 + rank, shares[rank]), Setup())
    Path(folder, f"{rank}.json").write_text(json.dumps(result))


def assert_launched_ranks_are_right(folder):
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert_like_uncapped(ranks)
    assert all(rank["sizes"] for rank in ranks)


def test_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"from {__name__} import launched\nlaunched({str(tmp_path)!r}, (0.3, 0.6))")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint={tmp_path / 'rendezvous'}", str(script)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | LAUNCH_ENV | {"PYTHONPATH": path}
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
    assert run.returncode == 0, run.stderr
    assert_launched_ranks_are_right(tmp_path)


def launch_from_a_notebook(folder, shares):
    from accelerate import notebook_launcher

    os.environ.update(LAUNCH_ENV)
    meeting = {"rdzv_endpoint": str(folder / "rendezvous"), "rdzv_conf": {"store_type": "file"}}
    notebook_launcher(launched, (folder, shares), num_processes=2, rdzv_backend="c10d", **meeting)


def test_notebook_launcher(tmp_path):
    in_a_process(launch_from_a_notebook, tmp_path, (0.3, 0.6))
    assert_launched_ranks_are_right(tmp_path)


def test_a_rank_that_gives_up_ends_a_launched_job(tmp_path):
    (launcher,) = in_processes(launch_from_a_notebook, (tmp_path, (0.6, 0.004)))
    assert launcher.code
    assert CANNOT in launcher.stderr


def sharded_main(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join(rank, store)
    capped, mesh = harness.allocator(), init_device_mesh("cpu", (2,))

    def sharded():
        job = Job(seed=rank)
        for module in (*job.model.blocks, job.model):
            fully_shard(module, mesh=mesh)
        return job.model, torch.optim.SGD(job.model.parameters(), lr=0.1), job

    def run(model, optimizer, job):
        for _ in range(2):
            optimizer.zero_grad()
            job.forward(job.x, job.y).backward()
            optimizer.step()
        return harness.flat(weight.to_local() for weight in model.parameters()).tolist()

    try:
        expected = run(*sharded())
    except (RuntimeError, AttributeError, AssertionError):
        return None
    with jupyter_gpu.fitbatch() as roomy:
        got = run(*sharded())
    starved = sharded()
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.room(capped, 700_000),
        jupyter_gpu.fitbatch() as tight,
    ):
        run(*starved)
    dist.barrier()
    dist.destroy_process_group()
    return got == expected, roomy.report, tight.report, capped.failures()


def test_fsdp_is_untouched_while_it_fits_and_refused_on_an_oom(tmp_path):
    ranks = finished(in_processes(sharded_main, *((r, tmp_path / "store") for r in (0, 1))))
    if None in ranks:
        pytest.skip("this torch does not run FSDP2 on gloo")
    for identical, roomy, tight, failures in ranks:
        assert identical and not roomy.sizes
        assert tight.refusal.startswith(CANNOT) and "FSDP" in tight.refusal
        assert failures == 1, "a sharded step must not be tried again"

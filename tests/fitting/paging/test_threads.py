"""Any thread may be handed a tensor that is away, and none keeps the pager's mode."""

import io
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import jupyter_gpu
from jupyter_gpu.fitting.paging import errands
from tests.fitting import harness
from tests.fitting.harness import DEVICE, flat

pytestmark = pytest.mark.card_too

modes = torch._C._len_torch_dispatch_stack


def more_than_fits():
    return [torch.full((2**14,), n, dtype=torch.float64, device=DEVICE) for n in range(1, 13)]


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return flat([torch.load(io.BytesIO(file.getvalue()))])[0]


READERS = {
    "method": lambda tensor: tensor.mean().item(),
    "function": lambda tensor: torch.amax(tensor).item(),
    "copy": lambda tensor: flat([tensor.to("cpu", copy=True)])[-1],
    "view": lambda tensor: tensor[5].item(),
    "file": saved,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("is_old", [True, False], ids=["old", "new"])
def test_a_thread_gets_the_data_and_does_not_keep_the_mode(capped, reader, is_old):
    with ThreadPoolExecutor(1) as pool:
        if is_old:
            pool.submit(modes).result()
        with harness.room(capped, 2**20), jupyter_gpu.fitbatch() as fit:
            made = more_than_fits()
            assert pool.submit(READERS[reader], made[0]).result() == 1
            del made
        assert fit.report.ooms and pool.submit(modes).result() == 0


def test_a_thread_that_never_waits_gets_the_data_too(capped):
    def poll():
        while not made:
            pass
        found.append(made[0].mean().item())

    made, found, thread = [], [], threading.Thread(target=poll, daemon=True)
    thread.start()
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made += more_than_fits()
        thread.join()
        made.clear()
    assert found == [1]


def test_an_old_thread_pays_nothing_while_memory_suffices(capped):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(modes).result()
        with jupyter_gpu.fitbatch():
            assert modes() == 1 and pool.submit(modes).result() == 0


def test_nothing_piles_up_for_a_thread_that_sleeps_through_many_cells(capped):
    wake = threading.Lock()
    wake.acquire()
    thread = threading.Thread(target=wake.acquire, daemon=True)
    thread.start()
    for _ in range(3):
        with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
            more_than_fits()
    assert not errands._errands[thread]
    wake.release()
    thread.join()


def test_a_kernel_may_wait_for_a_thread_of_its_own(capped):
    def copy(x):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: x.data_ptr() and x.sum().isfinite()).result(timeout=20)
        return x.clone()

    with torch.library._scoped_library("helped", "DEF") as library:
        library.define("copy(Tensor x) -> Tensor")
        library.impl("copy", copy, "CompositeExplicitAutograd")
        job = harness.Job()
        with torch.no_grad():
            expected = flat([job.model(job.x)])
            with jupyter_gpu.fitbatch(micro_batch=8):
                got = flat([torch.ops.helped.copy(job.model(job.x))])
    assert harness.apart(got, expected) < harness.ROUNDING


def test_a_thread_that_goes_from_a_builtin_straight_to_an_operator_gets_the_data(capped):
    def double():
        found.append(inbox.get() * 2)

    inbox, found, thread = queue.SimpleQueue(), [], threading.Thread(target=double, daemon=True)
    thread.start()
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = more_than_fits()
        inbox.put(made[0])
        thread.join()
        made.clear()
    assert found[0].mean() == 2

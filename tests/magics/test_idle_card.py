"""Which second card `%%fitbatch` may borrow, by the real `pynvml` on the stand-in."""

import pytest
from filelock import FileLock

from jupyter_gpu.advice import choosing
from tests.support import card

pytestmark = pytest.mark.card

SETUP = """
from tests.fitting.harness import Job
from tests.support import cuda
plain, job = (Job(rows=64, length=1024, device="cuda") for _ in range(2))
cuda.leave(0.6 * cuda.peak_of(plain.step))
"""
OTHER = {"pid": 1, "type": "C", "used_mib": 300}


@pytest.fixture
def two_cards(start_cuda_kernel, nvml, tmp_path, monkeypatch):
    def start(display=False, **env):
        def load(*machine, real=nvml.load):  # a display is asked for once, as the kernel starts
            real(*machine).set(1, used_mib=0, processes=[], display_active=display)

        monkeypatch.setattr(nvml, "load", load)
        kernel = start_cuda_kernel(CARD_COUNT="2", TMPDIR=str(tmp_path), **env)
        kernel.run(SETUP)
        return kernel

    return start


def is_borrowed(kernel):
    text = kernel.run("%%fitbatch\njob.step()").text
    assert kernel.value("job.distance(plain)") < 1e-9
    has_a_context = kernel.value("torch._C._cuda_hasPrimaryContext(1)")
    assert ("the idle cuda:1" in text) == has_a_context, text
    return has_a_context


def test_an_idle_card_is_named_used_before_the_host_and_given_back(two_cards):
    kernel = two_cards()
    assert "Nobody uses cuda:1" in kernel.run("job.step()", check=False).text
    assert is_borrowed(kernel)
    assert kernel.value("(card.counters()['registered'], torch.cuda.memory_reserved(1))") == (0, 0)


def test_a_card_that_is_not_free_to_take_is_left_alone(two_cards, nvml, tmp_path, monkeypatch):
    kernel = two_cards()
    idle = {"used_mib": 0, "processes": []}
    for change in (
        {"processes": [OTHER], "used_mib": 300},
        {"used_mib": 300},  # by a process in another container
    ):
        nvml.set(1, **idle | change)
        assert not is_borrowed(kernel), change
        kernel.run(SETUP.replace("plain, job", "cuda.leave(2**32); plain, job"))
    nvml.set(1, **idle)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with FileLock(choosing._claims_folder() / f"{card.uuid(1)}.0.lock"):
        assert "Nobody uses" not in kernel.run("job.step()", check=False).text
        assert not is_borrowed(kernel)


def test_a_hidden_card_is_left_alone(two_cards):
    kernel = two_cards(CUDA_VISIBLE_DEVICES="0")
    assert "idle" not in kernel.run("%%fitbatch\njob.step()").text
    assert kernel.value("(job.distance(plain) < 1e-9, card.counters()['contexts'])") == (True, 1)


@pytest.mark.parametrize("display", [True, None])
def test_so_is_one_that_may_drive_a_display(two_cards, display):
    assert not is_borrowed(two_cards(display))

"""Notes, the report and advice say only what is true of this run."""

import pytest
import torch
from torch import nn

import jupyter_gpu
from jupyter_gpu.fitting.report.report import Oom, Report
from jupyter_gpu.views.report import answer
from tests.fitting import harness
from tests.fitting.harness import DEVICE, Job, Net
from tests.fitting.processes import in_a_process, notebook
from tests.fitting.test_diagnosis import refused

pytestmark = pytest.mark.card_too


@pytest.mark.parametrize("order", [1, -1])
def test_no_note_promises_the_same_gradient_beside_one_that_says_it_differs(capped, capsys, order):
    jobs = [Job(), Job(harness.with_other_draws)][::order]
    need = harness.peak_of(capped, jobs[0].step)
    with harness.room(capped, 0.4 * need), jupyter_gpu.fitbatch() as fit:
        for job in jobs * 3:
            job.step()
    assert fit.report.differences and "same gradient" not in capsys.readouterr().err


def test_a_difference_that_could_not_be_foreseen_takes_the_promise_back(capsys):
    with jupyter_gpu.fitbatch(micro_batch=8):
        Job().run(2)
        Job(harness.with_other_draws).run(1)
    assert "from step 3 on, in place of what was said above" in capsys.readouterr().err


def test_a_cell_that_failed_is_not_exact_and_did_not_fit():
    with pytest.raises(ZeroDivisionError), jupyter_gpu.fitbatch() as fit:
        Job().step(before_backward=lambda: 1 / 0)
    assert not fit.report.exact and fit.report.error == "ZeroDivisionError"
    for text in (str(fit.report), answer(fit.report)._repr_html_()):
        assert "failed with ZeroDivisionError" in text
        assert "exact" not in text and "Everything fit" not in text


def test_a_cell_that_was_refused_is_not_exact(capped, capsys):
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.room(capped, 2**12),
        harness.full_host(),
        jupyter_gpu.fitbatch() as fit,
    ):
        Job(rows=1, length=2048).run()
    assert not fit.report.exact and "does not change the result" not in capsys.readouterr().err


def test_an_interrupt_is_no_failure():
    with pytest.raises(KeyboardInterrupt), jupyter_gpu.fitbatch() as fit:
        Job().run()
        raise KeyboardInterrupt
    assert fit.report.exact and "exact, until it was interrupted" in str(fit.report)


def test_the_cells_own_accumulation_changes_batchnorm():
    job = Job(harness.with_batchnorm)
    for attempt in jupyter_gpu.fitbatch(batch_size=32, micro_batch=16):
        with attempt:
            for part in job.x.split(attempt.micro_batch_size):
                job.model(part).mean().backward()
    assert attempt.report.differences == ("BatchNorm",)


def test_ooms_are_grouped_by_their_place():
    ooms = [Oom(step, "forward", "Net") for step in range(1, 58)] + [Oom(3, "optimizer", None)]
    assert str(Report(60, tuple(ooms), (), (), None)).splitlines()[1:] == [
        "  57 OOMs from step 1 to 57, in the forward of Net",
        "  OOM at step 3, in the optimizer",
    ]


def refusal_for(dtype, share):
    """A language model's proportions, on 2 × 8 tokens."""
    capped = harness.allocator()
    layers = nn.Embedding(4096, 128), nn.Linear(128, 4096, bias=False)
    model, x = nn.Sequential(*layers).to(DEVICE, dtype), torch.randint(4096, (2, 8)).to(DEVICE)
    model[1].weight = model[0].weight  # so its gradient is a sum of two
    optimizer = torch.optim.SGD(model.parameters())

    def run():
        model(x)[..., :2].sum().backward()
        optimizer.step()

    return refused(capped, share * model[0].weight.nbytes, run)[0]


@pytest.mark.parametrize("share", [0.5, 1.6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_advice_is_about_the_weights_and_is_not_what_has_been_done(dtype, share):
    text = in_a_process(refusal_for, dtype, share)
    assert ("bfloat16" in text) == (dtype == torch.float32)
    assert "LoRA" in text and "batch size" not in text and "smaller inputs" not in text


def test_a_16_bit_model_is_not_told_to_use_mixed_precision(capped):
    text, _ = refused(capped, 4_000, Job(rows=4, length=4096, dtype=torch.bfloat16).run)
    assert "smaller inputs" in text and "precision" not in text


@pytest.mark.parametrize("micro_batch", [None, 8])
def test_an_evaluation_counts_its_input_and_what_it_holds_at_once(capped, micro_batch):
    job = Job(Net, length=1024)
    with torch.no_grad():
        need = harness.peak_of(capped, lambda: job.model(job.x)) + job.x.nbytes
        with jupyter_gpu.fitbatch(micro_batch=micro_batch) as fit:
            job.model(job.x).sum().item()
    # A record knows what the operators need, and not what variables keep beyond that.
    assert (0.5 if micro_batch else 0.7) * need < fit.report.memory.activations < 1.3 * need


def test_a_finder_of_batch_sizes_is_told_of(capped, capsys):
    accelerate = pytest.importorskip("accelerate")

    @accelerate.find_executable_batch_size(starting_batch_size=32)
    def train(size):
        Job(rows=size).run(2)

    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        train()
    assert capsys.readouterr().err.count("accelerate's batch size finder") == 1


def test_lightnings_tuner_is_told_of(capped, capsys, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.batch_size = Net(), 32

        def training_step(self, batch, _):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            return torch.utils.data.DataLoader(list(torch.ones(64, 64, 4)), self.batch_size)

    trainer = lightning.Trainer(
        accelerator=DEVICE, logger=False, enable_progress_bar=False, default_root_dir=tmp_path
    )
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        lightning.tuner.Tuner(trainer).scale_batch_size(Module(), init_val=32, steps_per_trial=1)
    assert capsys.readouterr().err.count("Lightning's batch size finder") == 1


@pytest.mark.parametrize("options", [{"max_memory": 6}, {"max_memory": "6B"}, {"exact": "no"}])
def test_a_senseless_option_gets_one_line(options):
    with pytest.raises(ValueError, match=r"^[^\n]*(write '6GB'|True or False)[^\n]*$"):
        jupyter_gpu.fitbatch(**options)


def test_an_earlier_cells_graph_outlives_an_oom_on_a_full_host():
    *_, trained, later = notebook(
        "job, other = Job(), Job()\nkept = other.forward(other.x, other.y)",
        "1 / 0",
        "capped.cap(capped.live() + 2**20)",
        "%%fitbatch\nwith full_host():\n    job.run()",
        "capped.cap(None)\nkept.backward()\n"
        "apart(flat(w.grad for w in other.model.parameters()), Job().run(1).gradients[0])",
    )
    assert trained.error is None and later.value == 0

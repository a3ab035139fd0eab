"""A refusal raises the original error, names the cause and the next thing to try, and cleans up."""

import gc
import re
import textwrap
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, Net
from tests.fitting.processes import ROOT, in_a_process, notebook

pytestmark = pytest.mark.card_too

FIGURE = r"\d[\d.]* (B|[KMG]iB)"
SLACK = 64 * 1024


def refused(capped, size, run, host=harness.full_host):
    """The refusal's text, and the bytes left while the error and its traceback are still held."""
    gc.collect()
    base, failures = capped.live(), capped.failures()
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory") as caught,
        harness.room(capped, size),
        host(),
        harness.always_watched() if harness.DEVICE == "cpu" else nullcontext(),
        jupyter_gpu.fitbatch() as fit,
    ):
        run()
    left = capped.live() - base
    assert caught.value.__traceback__
    assert fit.report.refusal.startswith(CANNOT)
    assert str(fit.report).endswith(fit.report.refusal)
    assert fit.report.ooms and "Result: refused." in str(fit.report)
    assert capped.failures() - failures <= 40
    return fit.report.refusal, left


def wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 5))


def adam_job():
    job = Job(wide, rows=4)
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    return job, job.weights().nbytes


def weights_too_large(share):
    capped = harness.allocator()
    job, size = adam_job()
    return refused(capped, share * size, job.run)[0]


def test_weights_and_gradients_alone_do_not_fit():
    text = in_a_process(weights_too_large, 0.5)  # the cap must count no other test's tensors
    assert "the weights (2.0 MiB) and their gradients (2.0 MiB) alone do not fit" in text
    assert "LoRA" in text and "batch size" not in text


def test_optimizer_state_that_fits_neither_on_the_device_nor_on_the_host():
    text = in_a_process(weights_too_large, 2.0)
    assert "weights take 2.0 MiB" in text and "state 4.1 MiB" in text
    assert "host memory has no room" in text and "both the model and the optimizer" in text


def test_an_earlier_model_is_named_and_deleting_it_helps():
    setup = """
        def large():
            return nn.Sequential(nn.Flatten(), nn.Linear(256, 1024), nn.Linear(1024, 5))

        first = large().to(DEVICE, torch.float64)
        first_optimizer = torch.optim.SGD(first.parameters())
        job = Job(large, rows=4)
        capped.cap(capped.live() + 2**18)
    """
    cell = "%%fitbatch\nwith full_host(), full_disk():\n    job.run()"
    *_, failed = notebook(textwrap.dedent(setup), cell)
    assert failed.error == "OutOfMemoryError" and "`first` holds 2.0 MiB" in failed.stderr
    assert "`job`" not in failed.stderr and "batch size" not in failed.stderr
    advice = re.search(r"`(del .*?)`", failed.stderr)[1]
    assert advice == "del first, first_optimizer"
    assert notebook(textwrap.dedent(setup), cell, advice, cell)[-1].error is None


def test_a_script_has_its_variables_named_too(capped):
    job, table = Job(wide, rows=4), torch.zeros(2**26, dtype=torch.uint8, device=harness.DEVICE)
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.room(capped, 2**18),
        harness.full_host(),
        jupyter_gpu.fitbatch() as fit,
    ):
        job.run()
    assert "`table` holds 64.0 MiB" in fit.report.refusal and len(table)


def test_a_model_that_is_too_large_to_move():
    if harness.DEVICE == "cpu":
        pytest.skip("there is nowhere to move it")
    setup = "model = nn.Linear(1024, 1024)\ncapped.cap(3 * 2**20)"
    _, failed, halved = notebook(
        setup,
        "%%fitbatch\nwith full_host(), full_disk():\n    model.to(DEVICE)",
        "%%fitbatch\nmodel.bfloat16().to(DEVICE)",
    )
    assert "the weights of Linear (4.0 MiB) found no room" in failed.stderr
    assert "bfloat16" in failed.stderr and "data set" not in failed.stderr
    assert halved.error is None


def test_data_that_is_too_large_to_move(capped):
    if harness.DEVICE == "cpu":
        pytest.skip("there is nowhere to move it")
    job, data = Job(), torch.zeros(2**20, dtype=torch.float64)

    def run():
        job.step()
        data.to(harness.DEVICE)

    text, left = refused(capped, 6 * 2**20, run, nullcontext)
    assert "moving data" in text and "8.0 MiB" in text
    assert left < SLACK


def evaluating_trainer(folder, **options):
    """Its evaluation has 30 MiB of logits, in batches of 1 MiB."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=2048, n_embd=8, n_layer=1, n_head=1)
    ids = torch.randint(2048, (120, 32))
    steps = options.pop("eval_accumulation_steps", None)
    return transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(
            folder, per_device_eval_batch_size=4, eval_accumulation_steps=steps, disable_tqdm=True
        ),
        eval_dataset=[{"input_ids": row, "labels": row} for row in ids],
        compute_metrics=lambda found: {"rows": len(found.predictions)},
        **options,
    )


def test_trainer_keeps_all_logits(capped, capsys, tmp_path):
    if harness.DEVICE == "cpu":
        pytest.skip("the capped CPU counts the logits wherever Trainer puts them")
    text, _ = refused(capped, 8 * 2**20, evaluating_trainer(tmp_path).evaluate)
    assert "Trainer keeps the logits" in text and "preprocess_logits_for_metrics" in text
    assert "batch size" not in text

    def notices_of(host, **options):
        trainer = evaluating_trainer(tmp_path, **options)
        capsys.readouterr()
        with harness.room(capped, 8 * 2**20), host(), jupyter_gpu.fitbatch():
            assert trainer.evaluate()["eval_rows"] == 120
        return " ".join(harness.notices(capsys.readouterr().err))

    assert "eval_accumulation_steps=1" in notices_of(nullcontext), "paging gets it through"
    assert not notices_of(nullcontext, eval_accumulation_steps=1)
    assert not notices_of(
        harness.full_host, preprocess_logits_for_metrics=lambda x, _: x.argmax(-1)
    )


def test_a_model_with_hooks_counts_as_a_model(capped):
    job = Job()
    for module in job.model.modules():
        module.register_forward_hook(lambda *_: None)
    text, _ = refused(capped, 2**14, job.run)
    assert "no PyTorch model" not in text and "Lower the batch size" in text


def test_memory_that_grows_because_a_graph_is_kept(capped):
    job = Job(rows=8)

    def run():
        total = 0
        for _ in range(300):
            job.optimizer.zero_grad()
            out = job.model(job.x.clone())
            job.loss(out, job.y).backward()
            total += (out.repeat(1, 400) ** 2).mean()  # no backward frees what this saves

    text, left = refused(capped, 2**20, run)
    assert "a graph is kept" in text and ".item()" in text and re.search(r"\d+ forwards", text)
    assert left < SLACK


def test_a_kept_graph_is_named_while_paging_still_carries_it(capped, capsys):
    job, kept = Job(rows=8), []
    with (
        harness.room(capped, 2**20),
        harness.only_paged(),
        harness.always_watched(),
        jupyter_gpu.fitbatch(),
    ):
        for _ in range(40):
            out = job.model(job.x.clone())
            job.loss(out, job.y).backward()
            kept.append((out.repeat(1, 400) ** 2).mean())
        kept.clear()
    assert capsys.readouterr().err.count("because a graph is kept") == 1


def test_evaluation_without_no_grad_keeps_its_outputs(capped, capsys):
    """Its graphs are never computed, since there is no room for them."""
    job = Job(rows=8)
    with harness.room(capped, 2**20), harness.full_host(), jupyter_gpu.fitbatch():
        kept = [job.model.eval()(job.x.clone()) for _ in range(20)]
    assert harness.apart(harness.flat(kept), harness.flat([job.model(job.x)] * 20)) < ROUNDING
    with pytest.raises(RuntimeError, match="freed this graph's activations"):
        kept[-1].sum().backward()


def test_evaluation_without_no_grad_is_named_while_paging_carries_it(capped, capsys):
    job = Job(rows=8)
    with harness.room(capped, 2**20), harness.only_paged(), jupyter_gpu.fitbatch():
        kept = [job.model.eval()(job.x.clone()) for _ in range(20)]
        kept.clear()
    assert capsys.readouterr().err.count("valuation runs without no_grad") == 1


def test_another_process_holds_the_memory(capped):
    class Crowded(Net):
        def forward(self, x):
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of "
                "16.00 GiB of which 10.00 MiB is free. Process 7 has 15.00 GiB memory in use. "
                "Including non-PyTorch memory, this process has 1014.00 MiB memory in use."
            )

    text, _ = refused(capped, 2**30, Job(Crowded).run)
    assert "another process holds 15.0 GiB" in text and "16.0 GiB" in text and "%gpu ps" in text


def test_no_model_was_called(capped):
    def run():
        points = torch.randn(1024, 64, device=harness.DEVICE)
        return points @ points.T

    text, left = refused(capped, 2**20, run)
    assert "no PyTorch model" in text and "--batch-size" in text
    assert left < SLACK


def test_a_single_row_that_does_not_fit_leaves_the_job_usable(capped):
    job = Job(rows=4, length=2048)
    weights = job.weights()
    text, left = refused(capped, 20_000, job.run)
    assert "Net" in text and "smaller" in text
    assert left < SLACK
    assert (job.weights() == weights).all()
    assert job.run().distance(Job(rows=4, length=2048).run()) < ROUNDING


def test_a_loss_that_does_not_fit_frees_the_graph_that_the_user_still_holds(capped):
    job, held = Job(), []

    def run():
        held.append(job.model(job.x))
        held[0].repeat(1000, 100).exp().sum().backward()

    text, left = refused(capped, 4 * 2**20, run)
    assert re.search(FIGURE, text) and "batch size" in text
    assert left < SLACK


@pytest.mark.kernel
def test_a_refusal_in_a_kernel_needs_no_restart(start_kernel):
    kernel = start_kernel()
    kernel.run(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom tests.fitting.harness import *\n"
        "capped, job, plain = allocator(), Job(), Job().run()\n"
        "def train():\n"
        "    scratch = job.x.new_ones(2**17)\n"
        "    out = job.model(job.x)\n"
        "    out.repeat(1000, 100).exp().sum().backward()\n"
        "base = capped.live()\ncapped.cap(base + 5 * 2**20)\n"
        "no_host = full_host()\nno_host.__enter__()"
    )
    run = kernel.run("%%fitbatch\ntrain()", check=False)
    assert run.reply["ename"] == "OutOfMemoryError"
    assert "out.repeat(1000, 100)" in run.traceback
    assert run.stderr.count(CANNOT) == 1
    assert kernel.value("capped.live() - base") < SLACK
    assert CANNOT in kernel.run("%fitbatch").text
    run = kernel.run("%%fitbatch\ncapped.cap(base + 2**20)\njob.run().distance(plain)")
    assert float(run.result) < ROUNDING
    assert "batch of 32 does not fit" in run.text

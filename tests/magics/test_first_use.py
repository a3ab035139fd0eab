"""A plain cell runs out of memory, the user adds %%fitbatch, and it trains. In a real kernel."""

import re

import pytest

from tests.support.kernel import Run

pytestmark = pytest.mark.card

HINT = "jupyter_gpu: Put `%%fitbatch` on the cell's first line"
MICRO_BATCHES = r"batch \d+ as (\d+) ×"

RESNET = """
import torchvision
from torch.nn import functional as F
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler(init_scale=256)
batches = [(torch.randn(96, 3, 96, 96), torch.randint(10, (96,))) for _ in range(2)]
card.resize(260 << 20)
""", """
losses = []
for x, y in batches:
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(x.cuda()), y.cuda())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
"""  # fmt: skip
TRAINER = """
import transformers
torch.manual_seed(0)
config = transformers.BertConfig(
    vocab_size=999, hidden_size=48, num_hidden_layers=3, intermediate_size=1024
)
model = transformers.BertForSequenceClassification(config)
data = [{"input_ids": torch.randint(999, (64,)), "labels": index % 2} for index in range(256)]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=128, max_steps=2, logging_steps=1, save_strategy="no",
    fp16=True, report_to=[], disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=data)
card.resize(120 << 20)
""", """
torch.manual_seed(1)  # the cell that failed has drawn dropout masks
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history[:2]]
"""  # fmt: skip
# Each of its activations takes 8 MiB.
MLP = """
from torch import nn
torch.manual_seed(0)
layers = [layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.GELU())]
model, x = nn.Sequential(*layers).cuda(), torch.randn(64, 1024, 32)
"""
# Its loss does not fit, and `out` still has the whole graph when that fails.
LOOP = """
for _ in range(2):
    model.zero_grad()
    out = model(x.cuda())
    (out * out.sin() * out.cos()).mean().backward()
"""


def fitted(kernel, cell):
    kernel.run("%%fitbatch" + cell)
    return kernel.run("%fitbatch").text.partition("  Memory: ")[0]


@pytest.mark.parametrize(("setup", "cell"), [RESNET, TRAINER], ids=["resnet", "trainer"])
def test_after_the_hint_it_trains_as_in_a_fresh_kernel(start_cuda_kernel, setup, cell):
    kernel, fresh = start_cuda_kernel(), start_cuda_kernel()
    preparing = fresh.start(setup)
    kernel.run(setup)
    assert fresh.finish(preparing).ok
    training = fresh.start("%%fitbatch" + cell)

    failed = kernel.run(cell, check=False)
    assert failed.reply["ename"] == "OutOfMemoryError"
    kinds = [message["msg_type"] for message in failed.messages]
    after = Run(failed.id, failed.messages[kinds.index("error") :])
    (note,) = after.displays
    text = note["text/plain"]
    assert text.startswith(HINT) and "%gpu free" in text and "jupyter_gpu" not in failed.stderr
    assert re.search(r"Tensors hold \d+ MiB on cuda:0 \([\d.]+ MiB in the failed step", text)
    assert "<code>%%fitbatch</code>" in note["text/html"]

    report = fitted(kernel, cell)
    assert fresh.finish(training).ok, training.stderr
    assert re.search(f"{MICRO_BATCHES}|paged to host memory", report)
    assert fresh.run("%fitbatch").text.startswith(report)
    assert kernel.value("losses") == pytest.approx(fresh.value("losses"), rel=1e-3)


def test_the_hint_is_for_unexplained_ooms_on_the_gpu_and_can_be_turned_off(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run("kept = torch.empty(2**24, device='cuda')")
    oom = "torch.empty(2**40, device='cuda')"
    assert "64.0 MiB on cuda:0 (64.0 MiB in `kept`)." in kernel.run(oom, check=False).text
    assert kernel.run(f"%%gpu --view text\n{oom}", check=False).text.count(HINT) == 1
    for cell in ("1 / 0", "kept + torch.ones(2)", "torch.empty(2**50)", f"%%fitbatch\n{oom}"):
        run = kernel.run(cell, check=False)
        assert not run.ok and HINT not in run.text
    kernel.run("%config JupyterGPU.oom_hint = False")
    assert "jupyter_gpu" not in kernel.run(oom, check=False).text


def test_the_hint_for_weights_that_do_not_fit_says_that_they_can_be_streamed(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run("from torch import nn\ncard.resize(32 << 20)")
    for cell in ("nn.Linear(4096, 4096).cuda()", "nn.Linear(4096, 4096, device='cuda')"):
        (note,) = kernel.run(cell, check=False).displays
        assert "weights" in note["text/plain"] and "%%fitbatch" in note["text/plain"]


def test_weights_that_are_away_outlast_the_extension_and_then_leave_nothing(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(
        """
        from torch import nn
        card.resize(96 << 20)
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32))).requires_grad_(False)
        x = torch.randn(2, 1024)
        expected = model(x)
        """
    )
    kernel.run("%%fitbatch\nmodel = model.cuda()")
    kernel.run("%unload_ext jupyter_gpu")
    assert kernel.value("torch.allclose(model(x.cuda()).cpu(), expected, atol=1e-6)")
    kernel.run("del model")
    assert kernel.value("torch._C._len_torch_dispatch_stack()") == 0
    assert "_outlast" not in kernel.value("repr(get_ipython().events.callbacks)")


@pytest.mark.parametrize("typo", [False, True], ids=["at_once", "after_a_typo"])
def test_the_graph_that_the_failed_loop_left_in_its_variables_is_freed(start_cuda_kernel, typo):
    kernel = start_cuda_kernel()
    kernel.run(MLP + "card.resize(170 << 20)")
    assert HINT in kernel.run(LOOP, check=False).text
    assert kernel.value("torch.cuda.memory_allocated()") > 128 << 20
    if typo:
        assert not kernel.run("%%fitbatch --exakt" + LOOP, check=False).ok
    report = fitted(kernel, "\ntorch.empty(2**24, device='cuda')" * typo + LOOP)
    assert max(map(int, re.findall(MICRO_BATCHES, report))) <= 4, report


def test_the_gradients_of_a_backward_that_failed_half_way_are_not_added_to(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(
        MLP + "x = x[:4].cuda()\nexpected = torch.autograd.grad(model(x).sum(), model[-2].bias)"
    )
    kernel.run("hook = model[4].weight.register_hook(lambda g: g.new_empty(2**40))")
    cell = "model(x).sum().backward()"
    assert kernel.run(cell, check=False).reply["ename"] == "OutOfMemoryError"
    assert kernel.value("model[0].bias.grad is None and model[-2].bias.grad is not None")
    kernel.run("hook.remove(); typo", check=False)
    assert "have been cleared" in kernel.run(f"%%fitbatch\n{cell}").text
    assert kernel.value("model[-2].bias.grad.equal(expected[0])")
    assert "%%fitbatch" not in kernel.run(f"%%fitbatch\n{cell}").text
    assert kernel.value("model[-2].bias.grad.equal(2 * expected[0])")


def test_a_cell_that_fits_once_the_failed_step_is_gone_is_not_split(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(MLP + "card.resize(170 << 20)")
    kernel.run(LOOP, check=False)
    assert "nothing was split" in fitted(kernel, LOOP.replace("x.cuda()", "x[:32].cuda()"))


def test_a_cell_may_go_on_from_a_graph_that_was_made_before_the_error(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(MLP + "expected = torch.autograd.grad(model(x[:2].cuda()).sum(), model[0].bias)")
    kernel.run("kept = model(x[:2].cuda())\ncard.resize(170 << 20)")
    kernel.run(LOOP, check=False)
    assert re.search(
        MICRO_BATCHES, fitted(kernel, LOOP + "model.zero_grad()\nkept.sum().backward()")
    )
    assert kernel.value("model[0].bias.grad.equal(expected[0])")


@pytest.mark.parametrize("taken", [150, 178], ids=["split", "paged"])
def test_no_size_is_remembered_from_a_run_that_lacked_the_memory(start_cuda_kernel, taken):
    kernel = start_cuda_kernel()
    cell = "\nfor _ in range(2):\n    model(x).mean().backward()\n    torch.empty(2**23).cuda()"
    kernel.run(MLP + f"x = x.cuda()\ncard.resize(240 << 20)\ncard.take({taken + 20} << 20)")
    first = kernel.run("%%fitbatch" + cell, check=False)
    assert "%%fitbatch" in first.text
    kernel.run("card.take(0)")
    assert "nothing was split" in fitted(kernel, cell)


def test_a_cell_can_still_choose_its_card_and_gets_the_limit_there(start_cuda_kernel):
    kernel = start_cuda_kernel(CARD_COUNT="2")
    run = kernel.run(
        "%%fitbatch --max-memory 25%\nimport os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\n"
        "cuda = torch.cuda\n"
        "str(cuda.get_device_properties(0).uuid), cuda.get_per_process_memory_fraction()"
    )
    assert re.fullmatch(r"\('a1a1[-a1]+', 0.25\)", run.result)
    assert kernel.value("torch.cuda.get_per_process_memory_fraction()") == 1


def test_a_limit_ends_with_its_cell_even_if_cuda_starts_later(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run("%%fitbatch --max-memory 25%\npass")
    assert kernel.value("card.counters()['contexts']") == 0
    assert kernel.value("torch.cuda.get_per_process_memory_fraction()") == 1


def test_max_memory_under_cuda_malloc_async(start_cuda_kernel):
    kernel = start_cuda_kernel(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    kernel.run(MLP)
    assert kernel.value("torch.cuda.get_allocator_backend()") == "cudaMallocAsync"
    run = kernel.run(
        "%%fitbatch --max-memory 80MB\nfor _ in range(2):\n    model(x.cuda()).mean().backward()"
    )
    assert "batch of 64 does not fit in GPU memory" in run.text
    kernel.run("torch.empty(2**28, device='cuda');")


def test_always_on_takes_a_plain_cell_through_and_tells_where_the_memory_went(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(MLP + "optimizer = torch.optim.Adam(model.parameters(), 0)")
    kernel.run(LOOP + "expected = model[0].weight.grad.cpu(); del out")
    kernel.run("data = torch.empty(2**21, device='cuda'); torch.cuda.empty_cache()")
    kernel.run("card.resize(100 << 20)\n%fitbatch on")
    run = kernel.run(LOOP + "    optimizer.step()")
    assert "A batch of 64 does not fit in GPU memory" in run.text and not run.stderr
    assert (
        kernel.value("float((model[0].weight.grad.cpu() - expected).norm() / expected.norm())")
        < 1e-4
    )
    text = kernel.run("%fitbatch").text
    assert "Weights 33.0 KiB · Gradients 33.0 KiB · Optimizer state 66.1 KiB" in text
    activations, rest = re.search(r"Activations (\d+) MiB · The rest ([\d.]+) MiB", text).groups()
    assert 128 <= int(activations) <= 176 and 8 <= float(rest) <= 40


def test_always_on_may_wake_within_inference_mode(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(MLP + "card.resize(100 << 20)\n%fitbatch on")
    kernel.run("with torch.inference_mode():\n    model(x[:2].cuda())" + LOOP)
    assert re.search(MICRO_BATCHES, kernel.run("%fitbatch").text)


HOARD = """
import numpy, pandas, types, sys
def mib(size): return torch.empty(size * 2**18, device="cuda")
class Cache:
    table = mib(32)
frame = pandas.DataFrame({"embedding": pandas.Series([None, None], dtype=object)})
frame.at[0, "embedding"], frame.at[1, "embedding"] = [mib(8)], [mib(8)]
arrays = {"a": numpy.empty(1, object)}
arrays["a"][0] = mib(4)
sys.hidden = mib(2)
def step(size):
    activation = mib(size)
    mib(2**22)
"""


def test_vars_accounts_for_all_that_torch_counts(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(HOARD + "%config JupyterGPU.oom_hint = False")
    for size in (64, 20):
        assert not kernel.run(f"step({size})", check=False).ok
    text = kernel.run("%gpu vars").text
    held = dict(re.findall(r"^(\w+|\(.*\)) .*cuda:0 +([\d.]+) MiB", text, re.MULTILINE))
    assert {name: float(size) for name, size in held.items()} == {
        "Cache": 32,
        "frame": 16,
        "arrays": 4,
        "(last traceback)": 20,
        "(earlier tracebacks)": 64,
        "(other Python objects)": 2,
    }
    assert kernel.value("torch.cuda.memory_allocated()") == 138 * 2**20
    assert "hold 138 MiB on cuda:0" in text and "torch counts 138 MiB of tensors.\n" in text + "\n"
    kernel.run("%gpu free")
    assert kernel.value("torch.cuda.memory_allocated()") == 54 * 2**20


def test_a_selective_checkpoint_and_a_compiled_function_get_through(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run(MLP + "x = x.cuda()\nexpected = torch.autograd.grad(model(x).mean(), model[0].bias)")
    kernel.run("torch.cuda.empty_cache(); card.resize(90 << 20)\n%fitbatch on")
    run = kernel.run(
        "from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts\n"
        "saving = lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])\n"
        "for _ in range(3):\n"
        "    model.zero_grad()\n"
        "    checkpoint(model, x, use_reentrant=False, context_fn=saving).mean().backward()"
    )
    assert "micro-batches" in run.text
    assert kernel.value("torch.allclose(model[0].bias.grad, expected[0])")
    compiled = "torch.compile(lambda: model(x).mean(), backend='aot_eager')"
    kernel.run(f"model.zero_grad()\n{compiled}().backward()")
    assert kernel.value("torch.allclose(model[0].bias.grad, expected[0])")

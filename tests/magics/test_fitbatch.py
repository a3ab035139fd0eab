"""What a notebook's user sees of `%%fitbatch`, and `%fitbatch on`."""

import re

import pytest

from tests.support.kernel import Kernel

pytestmark = pytest.mark.kernel

MODEL = """
import torch, time
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
x, optimizer = torch.randn(32, 128, 8), torch.optim.SGD(model.parameters(), 0, momentum=0.9)
def step():
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""
SPLIT = "A batch of 32 runs as 4 micro-batches of 8, as asked."
IS_PLAIN = "not any(hasattr(f, '__wrapped__') for f in (nn.Module.__call__, nn.Module._call_impl))"


@pytest.fixture
def fresh(start_kernel):
    return start_kernel({"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), {"CUDA_VISIBLE_DEVICES": ""})
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("%reload_ext jupyter_gpu\n%config JupyterGPU.fitbatch = False")
    return shared_kernel


def test_a_note_is_calm_and_the_report_is_a_table_with_a_bar(kernel):
    kernel.run(MODEL)
    run = kernel.run("%%fitbatch --max-memory 2MB\nfor _ in range(3): step()")
    (note,) = run.displays
    assert run.stderr == run.stdout == ""
    assert re.fullmatch(
        r"%%fitbatch: A batch of 32 does not fit in memory, so it runs as \d micro-batches of "
        r"(at most )?\d+\. You get the same gradient as with enough memory\.",
        note["text/plain"],
    )
    (report,) = kernel.run("%fitbatch").displays
    assert "<table" in report["text/html"] and "micro-batches of" in report["text/html"]
    for part in ("Weights 18.8 KiB", "Gradients 18.8 KiB", "Optimizer state 18.8 KiB"):
        assert part in report["text/html"]
    assert "Activations 4.1 MiB" in report["text/html"]
    kernel.run("%%fitbatch\nstep()")
    assert "Activations 4.1 MiB" in kernel.run("%fitbatch").text
    kernel.run("%%capture got\n%fitbatch")
    assert kernel.value("got.stdout").startswith("1 step, 0 out-of-memory errors")

    script = "import jupyter_gpu\nwith jupyter_gpu.fitbatch(micro_batch=8): step()"
    assert SPLIT in kernel.run(script).stderr


@pytest.mark.parametrize(
    "body",
    [
        "for n in range(3): step(); print(n); clear_output(wait=True)",
        "for n in range(3): clear_output(wait=True); step(); print(n)",
        "print(2); clear_output(wait=True); step()",
    ],
)
def test_a_note_outlives_clear_output_and_erases_nothing(kernel, body):
    kernel.run(MODEL + "from IPython.display import clear_output")
    shown = kernel.run(f"%%fitbatch --micro-batch 8\n{body}").screen
    assert len(shown) == 2 and "2\n" in shown and SPLIT in "".join(shown)


def test_a_frame_that_a_dataclass_of_ours_has_generated_is_hidden(kernel):
    """An interrupt may land in one."""
    cell = """
from jupyter_gpu.fitting.recording.record import Node
from jupyter_gpu.magics.tracebacks import hide_our_frames
class Failing(Node):
    def __setattr__(self, *_): raise KeyboardInterrupt
try: Failing(None, [], None)
except KeyboardInterrupt as error:
    hide_our_frames(error)
    after_the_cell = error.__traceback__.tb_next.tb_frame.f_code.co_name
"""
    kernel.run(cell)
    assert kernel.value("after_the_cell") == "__setattr__"


def test_tracebacks_have_none_of_our_frames(kernel):
    kernel.run(MODEL)
    for line in ("model(x[..., :3])", "(model(x) @ x).sum().backward()"):
        plain = kernel.run(line, check=False).traceback
        for head in ("%%fitbatch", "%%fitbatch --micro-batch 8", "%%time\n%%fitbatch"):
            text = kernel.run(f"{head}\n{line}", check=False).traceback
            assert "RuntimeError" in text and "jupyter_gpu" not in text, text
            assert "%%time" in head or text.count("\nFile ") == plain.count("\nFile "), text
    kernel.run("%%fitbatch --micro-batch 8\nstep()")
    for _ in range(5):
        run = kernel.start(
            "%%fitbatch --micro-batch 8\nstep(); print('go', flush=True)\nwhile True: step()"
        )
        kernel.read_until(run, lambda run: run.stdout)
        kernel.listen(0.3)
        kernel.interrupt()
        text = kernel.finish(run).traceback
        assert "KeyboardInterrupt" in text and "jupyter_gpu" not in text
        assert "1 %%fitbatch --micro-batch 8\n" in text


def test_on_leaves_other_cells_alone_and_imports_no_torch(fresh):
    kernel = fresh
    kernel.run("%fitbatch on --max-memory 1GB")
    run = kernel.run("import asyncio, sys\nprint('out')\nawait asyncio.sleep(0, 42)")
    assert (run.stdout, run.result, run.displays, run.stderr) == ("out\n", "42", [], "")
    assert "----> 1 1 / 0" in kernel.run("1 / 0", check=False).traceback
    assert kernel.value("'torch' in sys.modules or 'jupyter_gpu.fitting' in sys.modules") is False
    kernel.run("%fitbatch off")
    assert "Standby" not in kernel.run("sys.meta_path").result


def test_on_protects_a_cell_that_imports_torch_itself_until_off(fresh):
    kernel = fresh
    kernel.run("%fitbatch on --micro-batch 8")
    assert SPLIT in kernel.run(MODEL + "step(); split = model[0].weight.grad").text
    assert "batch 32 as 4 × 8" in kernel.run("%fitbatch").text
    assert SPLIT in kernel.run("%%time\nstep()").text
    assert "2 micro-batches of 16" in kernel.run("%%fitbatch --micro-batch 16\nstep()").text
    own = "import jupyter_gpu\nwith jupyter_gpu.fitbatch(micro_batch=4): step()"
    assert kernel.run(own).text.count("micro-batches of") == 1
    assert "micro-batches" not in kernel.run("%gpu scale model(x[:, :2])").text
    kernel.run("%fitbatch off")
    assert kernel.run(f"step(); assert {IS_PLAIN}").text == ""
    assert kernel.value("torch.allclose(split, model[0].weight.grad, atol=1e-7)")


def test_config_turns_it_on_and_bad_options_change_nothing(kernel):
    kernel.run(MODEL)
    kernel.run("%config JupyterGPU.fitbatch = '--micro-batch 8'")
    for line in ("%fitbatch on --exakt", "%config JupyterGPU.fitbatch = '--exakt'"):
        assert "'--exakt' is not an option" in kernel.run(line, check=False).text
    assert "use on or off" in kernel.run("%fitbatch --exact", check=False).stderr
    assert SPLIT in kernel.run("step()").text
    kernel.run("%reload_ext jupyter_gpu")
    kernel.run("%config JupyterGPU.fitbatch = False")
    assert kernel.run("step()").text == ""


def test_reload_ext_keeps_on_and_off(kernel):
    kernel.run(MODEL + "%fitbatch on --micro-batch 8")
    kernel.run("%reload_ext jupyter_gpu")
    assert SPLIT in kernel.run("step()").text
    kernel.run("%config JupyterGPU.fitbatch = '--micro-batch 8'\n%fitbatch off")
    kernel.run("%reload_ext jupyter_gpu")
    assert kernel.run("step()").text == ""


@pytest.mark.parametrize("option", ["--max-memory {}GB", "--max-memory {}%", "--micro-batch {}"])
@pytest.mark.parametrize("digits", [30, 400, 5000])
def test_an_absurd_number_gets_one_short_line(kernel, option, digits):
    run = kernel.run(f"%%fitbatch {option.format('9' * digits)}\nprint('ran')", check=False)
    assert re.fullmatch(r"UsageError: %%fitbatch: --\S+ '9.{20,100}\n", run.text)


@pytest.mark.parametrize("method", ["__init__", "__enter__"])
@pytest.mark.parametrize("head", ["%%fitbatch\n", ""], ids=["magic", "on"])
def test_an_option_that_the_engine_refuses_gets_one_line(kernel, method, head):
    kernel.run(
        MODEL + "from unittest import mock\n"
        f"refusal = mock.patch('jupyter_gpu.fitting.Engine.{method}', side_effect=ValueError('no'))"
        "\nrefusal.start()\n%fitbatch on"
    )
    try:
        run = kernel.run(f"{head}step(); print('ran')", check=False)
    finally:
        kernel.run("refusal.stop()")
    assert (run.text, run.traceback) == ("UsageError: %%fitbatch: no\n", "")
    assert kernel.value(IS_PLAIN)
    assert kernel.run("%%fitbatch\nint('x')", check=False).reply["ename"] == "ValueError"


def test_a_batch_size_that_the_cell_does_not_name_gets_a_note(kernel):
    kernel.run("def sizes(): return micro_batch_size, accumulation_steps")
    run = kernel.run("%%fitbatch --batch-size 64\nsizes()")
    assert (run.result, run.text.count("names neither")) == ("(64, 1)", 1)
    assert kernel.run("%%fitbatch --batch-size 64\nmicro_batch_size").text == "64"


def test_on_with_a_batch_size_is_for_the_cells_that_use_its_names(kernel):
    kernel.run("%fitbatch on --batch-size 32 --micro-batch 8")
    assert kernel.run("micro_batch_size, accumulation_steps").result == "(8, 4)"
    assert SPLIT in kernel.run(MODEL + "step()").text


def test_a_config_file_turns_it_on(start_kernel, tmp_path):
    profile = tmp_path / "profile_default"
    profile.mkdir()
    (profile / "ipython_config.py").write_text("c.JupyterGPU.fitbatch = '--micro-batch 8'")
    assert SPLIT in start_kernel({"IPYTHONDIR": str(tmp_path)}).run(MODEL + "step()").text


# Each makes the cell's first model call in an odd place.
FIRST_CALLS = [
    "with torch.device('meta'): nn.Linear(2, 2)(torch.ones(2, 2))\nassert torch.ones(1).is_cpu",
    "frozen = nn.Linear(8, 2).requires_grad_(False); torch.jit.trace(lambda a: frozen(a) * 2, x)",
    "with torch._subclasses.FakeTensorMode(): nn.Linear(3, 3)(torch.ones(2, 3))",
    "def broken(a):\n    out = model(a); torch._dynamo.graph_break(); return out.sum()\n"
    "torch.compile(broken, backend='aot_eager')(x).backward()",
    "pending.backward(retain_graph=True)",
    "torch.autograd.grad(pending, model[0].bias, retain_graph=True)",
]


@pytest.mark.parametrize("head", ["", "%%fitbatch --micro-batch 8\n"], ids=["on", "magic"])
def test_a_cell_trains_wherever_its_first_model_call_is(kernel, head):
    kernel.run(MODEL + "step(); expected = model[0].weight.grad")
    kernel.run("pending = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum()")
    kernel.run("%fitbatch on --micro-batch 8")
    for first in FIRST_CALLS:
        assert SPLIT in kernel.run(f"{head}{first}\nstep()").text, first
        assert kernel.value("torch.allclose(expected, model[0].weight.grad, atol=1e-7)")
        assert kernel.value(f"{IS_PLAIN} and not torch._C._len_torch_function_stack()")
    kernel.run("torch.no_grad()(model)(x[:1, :2]);")
    assert "batch 32 as 4 × 8" in kernel.run("%fitbatch").text

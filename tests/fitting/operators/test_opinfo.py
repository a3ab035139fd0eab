"""Running in pieces must equal running whole, on the samples with which PyTorch tests itself."""

import warnings

import torch

from jupyter_gpu.fitting import operators
from jupyter_gpu.fitting.operators import table
from tests.fitting.operators.checking import Checking
from tests.fitting.operators.test_axes import ON_THE_CPU, USES
from tests.fitting.processes import in_a_process

# Rules that no sample reaches on the CPU.
DRAWING = """bernoulli empty_like exponential native_dropout normal rand_like randint_like
    randn_like random uniform"""  # or without values for another reason
OF_CUDA = """_cudnn_rnn _fused_rms_norm _fused_rms_norm_backward _thnn_fused_gru_cell
    _thnn_fused_lstm_cell cudnn_batch_norm cudnn_batch_norm_backward cudnn_grid_sampler
    cudnn_grid_sampler_backward miopen_batch_norm"""
OURS = "jupyter_gpu::by_sample jupyter_gpu::by_sample_backward"  # see recording/test_layers.py


def run_with_backward(info, sample):
    results = operators.results_in(info(sample.input, *sample.args, **sample.kwargs))
    results = [x for x in results if x.requires_grad and x.layout is torch.strided]
    if results:
        torch.autograd.backward(results, [torch.randn_like(x) for x in results])


def check_the_database():
    """In a process of its own, since importing the database changes torch's global settings."""
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    mode, count = Checking(), 0
    for info in op_db:
        dtypes = info.supported_dtypes("cpu")
        dtype = next(
            (d for d in (torch.float64, torch.int64, torch.complex128) if d in dtypes), None
        )
        if dtype is None or info.name.startswith("jiterator"):  # which compiles for CUDA
            continue
        needs_grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        for sample in info.sample_inputs("cpu", dtype, requires_grad=needs_grad):
            count += 1
            with mode:
                run_with_backward(info, sample)
    return mode.faults, mode.checked, count


def test_every_rule_holds_for_every_sample():
    faults, checked, count = in_a_process(check_the_database)
    assert not faults, "\n".join(f"{name} {fault}" for name, fault in faults.items())
    elsewhere = {*f"{DRAWING} {OF_CUDA} {OURS}".split(), *USES, *ON_THE_CPU}
    own = {name for name in table._RULES if not name.startswith("bitsandbytes::")}  # see lib_qlora
    assert own - checked - elsewhere == set()
    assert count > 10_000

"""The line under a plain cell's out-of-memory error names what no variable holds."""

import pytest

pytestmark = pytest.mark.card

FAILING = """
def fail():
    activations = torch.empty(2**24, device="cuda")
    raise ValueError

fail()
"""


def test_an_earlier_traceback_is_named(start_cuda_kernel):
    kernel = start_cuda_kernel()
    assert not kernel.run(FAILING, check=False).ok
    kernel.run("import sys; sys.cache = sys.last_traceback")  # as a formatter or a logger may
    hint = kernel.run("torch.empty(2**40, device='cuda')", check=False).text
    assert "(64.0 MiB in earlier tracebacks)" in hint

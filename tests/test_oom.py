"""What the monitor counts as running out of memory, in any library."""

import pytest

from jupyter_gpu.oom import is_out_of_memory


@pytest.mark.parametrize("text", ["Out of memory", "Can't allocate memory", "blas_alloc_failed"])
def test_another_librarys_wording_counts_in_a_runtime_error_only(text):
    assert is_out_of_memory(RuntimeError(text))
    assert not is_out_of_memory(ValueError(text))

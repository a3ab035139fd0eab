"""How a batch is shared out, and where its samples lie."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jupyter_gpu.fitting.batching import Chunk, chunks_of, even_chunks, likely_in_dims, take


@settings(derandomize=True, database=None)
@given(st.integers(2, 200), st.integers(1, 64), st.integers(1, 2))
def test_chunks_cover_the_batch_once_in_at_most_two_sizes(count, size, least):
    for share_out in (even_chunks, chunks_of):
        chunks = share_out(count, size, least)
        assert [i for chunk in chunks for i in range(chunk.start, chunk.stop)] == [*range(count)]
        sizes = {chunk.size for chunk in chunks}
        assert len(sizes) <= 2 and least <= min(sizes) and max(sizes) <= max(size, 2 * least - 1)


def test_an_asked_size_is_kept_and_a_found_one_is_evened_out():
    assert [chunk.size for chunk in chunks_of(10, 4)] == [4, 4, 2]
    assert [chunk.size for chunk in even_chunks(10, 4)] == [4, 3, 3]


def test_a_sample_may_span_several_entries_of_any_dimension():
    table = torch.arange(16).view(2, 8)
    assert take(table, 1, Chunk(1, 2, 4)).tolist() == [[2, 3], [10, 11]]
    assert take(table, None, Chunk(1, 2, 4)) is table


def test_the_likeliest_batch_dimension_is_the_first_and_a_shared_input_has_none():
    leaves = [torch.empty(8, 5, 3), torch.empty(2, 8, 3), torch.empty(5, 5)]
    candidates = [in_dims.dims for in_dims in likely_in_dims(leaves)]
    assert candidates[0] == (0, 1, None)
    assert (1, None, 0) in candidates

import torch

from jupyter_gpu.fitting.utils.storages import LiveBytes


def test_a_storage_counts_once_until_its_last_view_is_gone():
    live, tensor = LiveBytes(), torch.empty(100, dtype=torch.uint8)
    view = tensor[:1]
    live.add(tensor.untyped_storage())
    live.add(view.untyped_storage())
    del tensor
    assert live.now == 100
    del view
    assert (live.now, live.peak) == (0, 100)

from __future__ import annotations

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from jupyter_gpu.advice.stacks import place_of


class Where(nn.Module):
    def forward(self):
        return place_of(sys._getframe())


def test_a_transform_inside_a_loader_is_the_loaders_time():
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return Where()()

    assert list(DataLoader(Data(), batch_size=None)) == ["loader"]
    assert Where()() == "model"
    assert place_of(sys._getframe()) == "other"

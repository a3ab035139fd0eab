"""A small training job to run with and without `fitbatch`, and the means to compare the two."""

from __future__ import annotations

import functools
import gc
import shutil
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu  # noqa: F401  for notebooks that import all of this
from jupyter_gpu import ram
from jupyter_gpu.fitting.paging import PagingMode, weights
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.steps import Safety, Shortage
from jupyter_gpu.fitting.utils import host, self_test
from tests.support import card
from tests.support.capped import CappedCpu

FEATURES, WIDTH, CLASSES = 4, 16, 5
ROUNDING = 1e-9  # in float64
DEVICE = "cuda" if card.inherited() else "cpu"
CANNOT = "%%fitbatch cannot"


class Precision(NamedTuple):
    dtype: torch.dtype
    autocast: bool  # to float16, with a scaled loss
    rounding: float  # the relative error that another order of the same sums may give


PRECISIONS = {
    "float64": Precision(torch.float64, False, ROUNDING),
    "float32": Precision(torch.float32, False, 1e-4),
    "float16": Precision(torch.float32, True, 0.02),
}
LOSS_SCALE = 64.0  # low enough for the losses that are sums


@functools.cache
def allocator():
    """The simulated card where this process has it, and otherwise the capped CPU."""
    self_test.fault()  # once in a process, and uncapped
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much
    return card.inherited() or CappedCpu()


@contextmanager
def room(device, size: float):
    """Leaves this many bytes free."""
    gc.collect()
    device.cap(device.live() + int(size))
    try:
        yield
    finally:
        device.cap(None)


@contextmanager
def full_host():
    """The host has no room to page to, beyond its reserve."""
    with (
        mock.patch.object(ram, "available", lambda: 0),
        mock.patch.object(host, "_WORTH_CHECKING", 0),
    ):
        yield


def full_disk():
    return mock.patch.object(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))


def weights_stay():
    """As those do that are small. Otherwise the plain job's would be idle, and make room."""
    return mock.patch.object(weights, "_WORTH_STREAMING", 2**60)


def only_paged():
    """No step is recorded for being short of memory, so each is paged."""
    return mock.patch.object(Shortage, "is_worth_recording", lambda *_: False)


@contextmanager
def always_watched():
    """As in the run after a surprise. Nothing foretells a cap on the CPU, or a chosen failure."""
    with (
        mock.patch.object(Safety, "step_will_fit", False),
        mock.patch.object(Session, "_update_will_fit", lambda *_: False),
    ):
        yield


@contextmanager
def kernels(name):
    """Gives a list of the rows that each run of that operator has under the mode."""
    rows, real = [], PagingMode.run

    def run(self, func, operator, args, kwargs):
        if operator.name == name:
            rows.append(len(args[0]))
        return real(self, func, operator, args, kwargs)

    no_room = lambda *_: nullcontext(False)  # noqa: E731  so that programs go through the pager
    with mock.patch.multiple(PagingMode, run=run, holding=no_room):
        yield rows


def forwards_of(job, **options):
    """The rows of each run that a step's operators give the blocks of a `Net`."""
    with kernels("gelu") as rows:
        job.step(**options)
    return rows[:: len(job.model.blocks)]


def peak_of(device, run) -> int:
    gc.collect()
    base = device.live()
    device.reset_peak()
    run()
    return device.peak() - base


def flat(tensors) -> np.ndarray:
    """A copy in NumPy's memory, which is outside the cap."""
    tensors = [tensor.detach() for tensor in tensors if tensor is not None]
    copies = [
        np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch.")) for tensor in tensors
    ]
    for copy, tensor in zip(copies, tensors, strict=True):  # a view of it could not be paged
        torch.from_numpy(copy).copy_(tensor)
    return np.concatenate([copy.ravel() for copy in copies])


def apart(got, expected) -> float:
    got, expected = np.asarray(got, dtype=float), np.asarray(expected, dtype=float)
    assert got.shape == expected.shape
    return float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1))


def notices(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.startswith("%%fitbatch: ")]


class Net(nn.Module):
    """Takes (rows, length, FEATURES). Its activations are far larger than its weights."""

    def __init__(self, extra=nn.Identity, depth=4):
        super().__init__()
        self.first = nn.Linear(FEATURES, WIDTH)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), extra(), nn.GELU()) for _ in range(depth))
        )
        self.head = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("scale", torch.rand(FEATURES) + 0.5)

    def forward(self, x):
        return self.head(self.blocks(self.first(x * self.scale)).mean(1))


class BatchNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def with_batchnorm():
    return Net(BatchNorm, depth=9)


def with_dropout():
    return Net(lambda: nn.Dropout(0.2))


def contrastive(out, y):
    """Every row's loss depends on every other row, so accumulation would get it wrong."""
    return (out @ out.T).logsumexp(1).mean() + F.cross_entropy(out, y)


class Job:
    """Two jobs that are made alike have the same weights and data."""

    precision = PRECISIONS["float64"]  # the `precision` fixture changes it

    def __init__(
        self,
        build=Net,
        loss=F.cross_entropy,
        *,
        rows=32,
        length=64,
        seed=0,
        dtype=None,
        device=DEVICE,
    ):
        dtype = dtype or self.precision.dtype
        torch.manual_seed(0)
        self.model, self.loss = build().to(device, dtype), loss
        torch.manual_seed(seed)
        self.x = torch.randn(rows, length, FEATURES, dtype=dtype).to(device)
        self.y = torch.randint(CLASSES, (rows,)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.gradients, self.losses = [], []

    def forward(self, x, y):
        return self.loss(self.model(x), y)

    def step(self, length=None, before_backward=lambda: None):
        self.optimizer.zero_grad()
        autocast = self.precision.autocast
        with torch.autocast(self.x.device.type, torch.float16) if autocast else nullcontext():
            loss = self.forward(self.x[:, :length], self.y)
        scaled = loss * LOSS_SCALE if autocast else loss
        before_backward()
        scaled.backward()
        for weight in self.model.parameters() if autocast else ():
            if weight.grad is not None:
                weight.grad /= LOSS_SCALE
        self.losses.append(loss.item())
        self.gradients.append(flat(p.grad for p in self.model.parameters()))
        self.optimizer.step()

    def run(self, steps=3):
        for _ in range(steps):
            self.step()
        return self

    def weights(self):
        return flat(self.model.parameters())

    def distance(self, plain: Job) -> float:
        """The largest relative error of a step's gradient, the losses and the weights."""
        pairs = [*zip(self.gradients, plain.gradients, strict=True)]
        pairs += [(self.losses, plain.losses), (self.weights(), plain.weights())]
        return float(np.max([apart(*pair) for pair in pairs]))


def torch_state() -> dict[str, object]:
    """Everything global that the engine changes while it works."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            packing = False
    except RuntimeError:
        packing = True
    return {
        "Module": dict(vars(nn.Module)),
        "attention": F.scaled_dot_product_attention,
        "batch_norm": torch.batch_norm,
        "lstm": torch._VF.lstm,
        "Tensor": {**vars(torch.Tensor), "__slotnames__": None},  # which pickle adds
        "tensor": torch.tensor,
        "Thread.start": threading.Thread.start,
        "compile": torch.compile,
        "backward": torch.autograd.backward,
        "grad": torch.autograd.grad,
        "ctx": dict(vars(torch.autograd.function.BackwardCFunction)),
        "function modes": torch._C._len_torch_function_stack(),
        "torch functions": torch._C._is_torch_function_enabled(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "saved-tensor hooks": packing,
        "grad mode": torch.is_grad_enabled(),
        "multithreading": torch._C._is_multithreading_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
    }


def changes(before: dict, after: dict) -> list[str]:
    return sorted(key for key in before.keys() | after.keys() if before.get(key) != after.get(key))


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.rnn = nn.LSTM(FEATURES, WIDTH, 2, batch_first=True, dropout=dropout)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.rnn(x)[0].mean(1))


def with_other_draws():
    """Its dropout is one whose masks change once it is split."""
    return Recurrent(0.2)


def with_no_way_to_cut():
    """Each block sorts all of its entries, so whole activations have to fit."""
    return Net(Sorting)


class Sorting(nn.Module):
    def forward(self, x):
        return x.flatten().sort().values.view_as(x)

"""Runs a small seeded training job, plain or under fitbatch, and records all that it can see."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import jupyter_gpu
from tests.fitting.harness import LOSS_SCALE, flat

B, T, D, C, WIDE = 24, 5, 6, 7, 96  # rows, time steps, features, classes, hidden units
SCENARIOS = {"micro": None, "tight": 0.35, "edge": 0.92, "late": 0.55}


class Kind(NamedTuple):
    run: Callable[[Job], None]
    tolerance: float
    scenario: str  # the one that runs by default


KINDS: dict[str, Kind] = {}


def kind(function=None, *, name=None, tolerance=1e-8, scenario="micro"):
    """Registers a job. It must match its plain run."""

    def register(function):
        key = name or function.__name__
        assert key not in KINDS
        assert scenario in SCENARIOS, f"{key} would never run"
        KINDS[key] = Kind(function, tolerance, scenario)
        return function

    return register(function) if function else register


@contextmanager
def by_default(device, dtype):
    """Where tensors are made, without the function mode that `torch.set_default_device` is."""

    def choose(kind):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is deprecated
            torch.set_default_tensor_type(kind)

    before, home = torch.empty(0).type(), torch.cuda if device == "cuda" else torch
    choose(home.DoubleTensor if dtype == torch.float64 else home.FloatTensor)
    try:
        yield
    finally:
        choose(before)


def mlp(inputs=D, outputs=C):
    """Its activations are far larger than its weights, inputs and outputs."""
    layers = [nn.Linear(inputs, WIDE), *(nn.Tanh() if i % 2 else nn.SiLU() for i in range(10))]
    return nn.Sequential(*layers, nn.Linear(WIDE, outputs))


class Net(nn.Module):
    """An `mlp` as `self.body`, with any forward and any further attributes."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.body, self.function = mlp(), forward
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def batch():
    return torch.randn(B, T, D), torch.randint(C, (B, T))


def padding():
    """True for real tokens. The first nine rows have none, so some micro-batches are empty."""
    lengths = torch.randint(1, T + 1, (B,))
    lengths[:9] = 0
    return torch.arange(T) < lengths[:, None]


class Job:
    def __init__(self, device, autocast=False, scenario=None, need=0):
        """With `autocast`, all but `learn`'s backward runs in float16, and that is scaled."""
        self._device, self._autocast = device, autocast
        self._scenario, self._need = scenario, need
        self._stack = ExitStack()
        self._models = ()
        self._step = self._base = 0
        self.seen: list[tuple[str, np.ndarray]] = []
        self.need = 0
        self.fit = None

    def run(self, function):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        with self._stack:
            function(self)
        self.need = self._device.peak() - self._base
        for model in self._models:
            self.see(**model.state_dict())

    def start(self, *models):
        """The cell begins here, and lasts until the job returns."""
        self._models = models
        self._base = self._device.live()
        self._device.reset_peak()
        if self._scenario:
            options = {"micro_batch": 7} if self._scenario == "micro" else {}
            self.fit = self._stack.enter_context(jupyter_gpu.fitbatch(**options))
            self._stack.callback(self._device.cap, None)
        if self._autocast:
            self._stack.enter_context(torch.autocast(self._device.name, torch.float16))
        self.begin_step(0)

    def begin_step(self, step):
        self._step = step
        share = SCENARIOS.get(self._scenario)
        if share and step == (2 if self._scenario == "late" else 0):
            self._device.cap(self._base + int(share * self._need))

    def steps(self, *models, count=4):
        self.start(*models)
        for step in range(count):
            if step:
                self.begin_step(step)
            yield step

    def see(self, **values):
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                value = value.detach()
                value = value.to_dense() if value.is_sparse else value
                value = value.float() if value.dtype == torch.bfloat16 else value
                value = flat([value]).reshape(value.shape)
            self.seen.append((f"step {self._step}: {name}", np.array(value, dtype=np.float64)))

    def see_gradients(self, *models):
        for model in models or self._models:
            for name, weight in model.named_parameters():
                self.see(**{f"{name}.grad": [] if weight.grad is None else weight.grad})

    def update(self, *models):
        """Records the gradients, takes a step of gradient descent and clears them."""
        self.see_gradients(*models)
        for model in models or self._models:
            with torch.no_grad():
                for weight in model.parameters():
                    if weight.grad is not None:
                        weight.add_(weight.grad, alpha=-0.01)
            model.zero_grad()
        torch.clear_autocast_cache()  # as leaving a step's `with autocast` does

    def learn(self, loss):
        if self._autocast:
            with torch.autocast(self._device.name, enabled=False):
                (loss * LOSS_SCALE).backward()
            for weight in nn.ModuleList(self._models).parameters():
                if weight.grad is not None:
                    weight.grad /= LOSS_SCALE
        else:
            loss.backward()
        self.see(loss=loss)
        self.update()


def first_difference(got, expected, tolerance):
    """Among the values that both runs have seen."""
    for (name, value), (other, wanted) in zip(got, expected, strict=False):
        if name != other or value.shape != wanted.shape:
            return f"{name} {value.shape} in place of {other} {wanted.shape}"
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
        if not np.allclose(value, wanted, rtol=0, atol=tolerance * scale, equal_nan=True):
            return f"{name} is off by {np.abs(value - wanted).max() / scale:.2g}"
    return None

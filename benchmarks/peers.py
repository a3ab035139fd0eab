"""One job under a memory cap, with `fitbatch` and with the tools that people use today.

Every tool is used as its manual shows, and compared with its own run without a cap.
"""

from __future__ import annotations

import copy
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from io import StringIO
from typing import NamedTuple

import lightning
import toma
import torch
import torch.nn.functional as F
import transformers
from accelerate import find_executable_batch_size
from lightning.pytorch.tuner import Tuner
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, Dataset

from benchmarks import tables
from benchmarks.devices import allocator, capped, clock, freeze_heap, settled
from benchmarks.training import Settings
from jupyter_gpu import fitbatch

BATCH, BATCHES, LONG_BATCH = 32, 16, 10
SHORT, LONG = 16, 48  # tokens in a sequence
RATE = 0.05
ROUNDS = 3


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
        body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.layers = nn.Sequential(nn.Embedding(64, 64), body, nn.Linear(64, 64))

    def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.layers(tokens).flatten(0, 1), labels.flatten())}


class Job(Dataset):
    """One epoch, in order. Reading the first sample marks a new start."""

    def __init__(self, settings: Settings, long_batch: bool) -> None:
        torch.manual_seed(0)
        self.device, self.batch = settings.device, int(BATCH * settings.scale)
        self.model = LanguageModel().to(self.device)
        self._initial = copy.deepcopy(self.model.state_dict())
        self._samples = [
            torch.randint(64, (LONG if long_batch and batch == LONG_BATCH else SHORT,))
            for batch in range(BATCHES)
            for _ in range(self.batch)
        ]
        self.steps = self.steps_before_last_start = 0

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Tensor:
        if index == 0:
            self.steps_before_last_start = self.steps
        return self._samples[index]

    def count_step(self, *_: object) -> None:
        self.steps += 1

    @staticmethod
    def collate(samples: list[Tensor]) -> dict[str, Tensor]:
        tokens = pad_sequence(samples, batch_first=True)
        return {"tokens": tokens, "labels": tokens.roll(-1, 1)}

    def loader(self, size: int) -> DataLoader:
        return DataLoader(self, size, collate_fn=self.collate)

    def reset(self) -> torch.optim.Optimizer:
        self.model.to(self.device).load_state_dict(self._initial)
        self.model.zero_grad()
        return torch.optim.SGD(self.model.parameters(), RATE)

    def weights(self) -> Tensor:
        return parameters_to_vector(self.model.parameters()).detach().cpu()

    def train(self, size: int, micro_batch: int | None = None) -> int:
        """Trains from the initial weights. Like each tool below, it returns the batch size."""
        optimizer = self.reset()
        for batch in self.loader(size):
            optimizer.zero_grad()
            parts = (value.to(self.device).split(micro_batch or size) for value in batch.values())
            for tokens, labels in zip(*parts, strict=True):
                share = len(tokens) / len(batch["tokens"])
                (self.model(tokens, labels)["loss"] * share).backward()
            optimizer.step()
        return size


def with_fitbatch(job: Job, is_capped: bool) -> int:
    if not is_capped:
        return job.train(job.batch)
    with fitbatch():
        return job.train(job.batch)


def with_accelerate(job: Job, _: bool) -> int:
    return find_executable_batch_size(lambda size: job.train(size), job.batch)()


def with_accelerate_and_accumulation(job: Job, _: bool) -> int:
    return find_executable_batch_size(lambda size: job.train(job.batch, size), job.batch)()


def with_toma(job: Job, _: bool) -> int:
    return toma.simple.batch(job.train, job.batch)


def with_trainer(job: Job, _: bool) -> int:
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: object) -> torch.utils.data.Sampler:
            return torch.utils.data.SequentialSampler(job)

    job.reset()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=job.batch, auto_find_batch_size=True,
            num_train_epochs=1, optim="sgd", learning_rate=RATE, lr_scheduler_type="constant",
            max_grad_norm=0, save_strategy="no", logging_strategy="no", report_to=[],
            disable_tqdm=True, remove_unused_columns=False, use_cpu=job.device == "cpu",
        )  # fmt: skip
        trainer = InOrder(job.model, arguments, job.collate, job)
        trainer.train()
    return trainer._train_batch_size


def with_lightning(job: Job, is_capped: bool) -> int:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.batch_size = job.model, job.batch

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch)["loss"]

        def train_dataloader(self) -> DataLoader:
            return job.loader(self.batch_size)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), RATE)

    job.reset()
    module = Module()
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator=job.device, devices=1, max_epochs=1, default_root_dir=folder, logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        if is_capped:
            Tuner(trainer).scale_batch_size(module, max_val=job.batch)
        trainer.fit(module)
    return module.batch_size


Tool = Callable[[Job, bool], int]
TOOLS: dict[str, Tool] = {
    "fitbatch": with_fitbatch,
    "accelerate `find_executable_batch_size`": with_accelerate,
    "The same, with accumulation by hand": with_accelerate_and_accumulation,
    "Trainer `auto_find_batch_size`": with_trainer,
    "Lightning `Tuner`": with_lightning,
    "toma": with_toma,
}


class Outcome(NamedTuple):
    batch: int | None  # None: it stopped with an OOM
    ooms: int
    repeated: int
    seconds: float
    weights: Tensor


def _run(tool: Tool, job: Job, room: int | None) -> Outcome:
    device = job.device
    job.reset()
    job.steps = 0
    capacity, failures = room and settled(device) + room, allocator(device).failures()
    quiet = StringIO()
    with (
        capped(device, capacity),
        register_optimizer_step_post_hook(job.count_step),
        redirect_stdout(quiet),
        redirect_stderr(quiet),
    ):
        start = clock(device)
        try:
            batch = tool(job, room is not None)
        except torch.OutOfMemoryError:
            batch = None
        seconds = clock(device) - start
    ooms = allocator(device).failures() - failures
    return Outcome(batch, ooms, job.steps_before_last_start, seconds, job.weights())


def _compare(title: str, job: Job, room: int) -> None:
    columns = "Batch", "OOMs", "Steps repeated", "Uncapped", "Capped", "Distance"
    tables.header(title, "Tool", *columns)
    job.reset()
    initial = job.weights()
    rounds = [
        [(_run(tool, job, None), _run(tool, job, room)) for tool in TOOLS.values()]
        for _ in range(ROUNDS)
    ]
    for name, pairs in zip(TOOLS, zip(*rounds, strict=True), strict=True):
        free, tight = pairs[-1]
        medians = (statistics.median(pair[side].seconds for pair in pairs) for side in (0, 1))
        times = [f"{seconds:.2f} s" for seconds in medians]
        if tight.batch is None:
            tables.row(name, "stopped by an OOM", tight.ooms, tight.repeated, times[0], "–", "–")
            continue
        distance = (tight.weights - free.weights).norm() / (free.weights - initial).norm()
        tables.row(name, tight.batch, tight.ooms, tight.repeated, *times, f"{distance:.2g}")


def compare(settings: Settings) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    device = settings.device
    allocator(device)
    for tool in TOOLS.values():  # what a tool imports on first use is not part of its time
        _run(tool, Job(settings, long_batch=False), None)
    freeze_heap()
    job = Job(settings, long_batch=False)
    before = settled(device)
    job.train(job.batch)
    need = allocator(device).peak() - before
    versions = (
        f"{name} {version(name)}" for name in ("accelerate", "transformers", "lightning", "toma")
    )
    print(f"\nPeers: {', '.join(versions)}")
    _compare("A cap from the start, at 40% of what a step needs", job, int(0.4 * need))
    _compare(
        f"Batch {LONG_BATCH + 1} of {BATCHES} is {LONG // SHORT} times as long, "
        "under a cap at 150% of what the others need",
        Job(settings, long_batch=True),
        int(1.5 * need),
    )

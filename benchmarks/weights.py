"""A model that is larger than its card, beside accelerate's and diffusers' offloading.

Each tool has a process of its own, and the same limit on the card's memory. On a GPU the wall time
counts. On the simulated card, the bytes that are copied, the waits and the host's share do.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support import card

CARD = card.inherited()  # before torch is imported

import torch

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import capped, freeze_heap

TOOLS = "enough memory", "fitbatch", "accelerate", "diffusers"
ROOM = 0.6  # of the weights
CALLS, SETTLED = 8, 4
TOKENS = {"card": (1, 8), "gpu": (4, 512)}
SIZES = {  # 1.0 GiB in float32, and 6.0 GiB in bfloat16
    "card": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 20},
    "gpu": {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28},
}


def compare(device: str) -> None:
    where = "gpu" if device == "cuda" else "card"
    if where == "card" and (reason := card.why_unavailable()):
        print(f"\nNo figures for weights: {reason}")
        return
    env = os.environ | ({} if where == "gpu" else {card.INHERITED: "1"})
    columns = ["Time"] if where == "gpu" else ["Copied", "Of the shortfall", "Waits", "Host time"]
    tables.header(f"A call with room for {ROOM:.0%} of the weights", "Tool", *columns, "Host RAM")
    with tempfile.TemporaryDirectory() as folder:
        for tool in ("save", *TOOLS):
            command = [sys.executable, "-W", "ignore", "-m", "benchmarks.weights", tool, folder]
            ended = subprocess.run(command, env=env, capture_output=True, text=True)
            if tool != "save":
                failure = [(ended.stderr.strip().splitlines() or ["failed"])[-1][:100]]
                tables.row(tool, *(failure if ended.returncode else json.loads(ended.stdout)))


def _save(folder: str) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = SIZES["card" if CARD else "gpu"]
    config = LlamaConfig(vocab_size=4000, num_attention_heads=16, use_cache=False, **sizes)
    with torch.device("cpu" if CARD else "cuda"):
        model = LlamaForCausalLM(config)
    (model if CARD else model.bfloat16()).save_pretrained(folder)


def _load(tool: str, folder: str, limit: int) -> Any:
    from transformers import LlamaForCausalLM

    if tool == "accelerate":
        # It knows nothing of the allocator's gaps or of activations, so it is told of less.
        memory = {0: int(0.9 * limit), "cpu": 2**40}
        return LlamaForCausalLM.from_pretrained(folder, device_map="auto", max_memory=memory)
    model = LlamaForCausalLM.from_pretrained(folder)
    if tool != "diffusers":
        return model.to("cuda")
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(model, torch.device("cuda"), offload_type="leaf_level", use_stream=True)
    return model


def _now() -> list[float]:
    if not CARD:
        torch.cuda.synchronize()
        return [time.perf_counter()]
    counts = CARD.counters()
    return [time.process_time() - counts["kernel_ns"] / 1e9, counts["copied"], counts["syncs"]]


def _ram() -> int:
    """What the system cannot drop, as it can a mapped file. Without the simulated card's own."""
    if CARD:
        return CARD.small_host(0).total()
    lines = Path("/proc/self/status").read_text().splitlines()
    return sum(1024 * int(x.split()[1]) for x in lines if x.startswith(("RssAnon", "RssShmem")))


def _measure(tool: str, folder: str) -> list[str]:
    from transformers import LlamaForCausalLM  # noqa: F401  ahead of the first reading

    weights = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
    limit = int(ROOM * weights)
    x = torch.randint(4000, TOKENS["card" if CARD else "gpu"]).cuda()
    if tool == "diffusers":
        import diffusers.hooks  # noqa: F401
    freeze_heap()
    marks, ram = [], _ram()
    with (
        contextlib.redirect_stdout(io.StringIO()),
        capped("cuda", None if tool == TOOLS[0] else limit),
        jupyter_gpu.fitbatch() if tool == "fitbatch" else contextlib.nullcontext(),
        torch.no_grad(),
    ):
        model = _load(tool, folder, limit)
        for _ in range(CALLS):
            start = _now()
            model(x).logits[0, -1].argmax().item()
            marks.append([b - a for a, b in zip(start, _now(), strict=True)])
        ram = _ram() - ram
    seconds, *counts = (statistics.median(each) for each in zip(*marks[-SETTLED:], strict=True))
    needed = Path(folder, "needed")  # the allocator's gaps included
    if tool == TOOLS[0]:
        needed.write_text(str(torch.cuda.max_memory_reserved()))
    shortfall = int(needed.read_text()) - limit
    cells = [f"{1000 * seconds:.0f} ms", tables.mebibytes(max(ram, 0))]
    if CARD:
        copied, waits = counts
        cells[:0] = (
            tables.mebibytes(int(copied)),
            f"{copied / shortfall:.2f}×",
            f"{waits:g}",
        )
    return cells


if __name__ == "__main__":
    tool, folder = sys.argv[1:]
    _save(folder) if tool == "save" else print(json.dumps(_measure(tool, folder)))

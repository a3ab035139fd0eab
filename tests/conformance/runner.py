"""Runs training notebooks with and without %%fitbatch on a capped device and compares the results.

    python -m tests.conformance.runner [CASE.py ...] [--card | --gpu] [--scenarios edge] [--show]

README.md beside this file describes the cases and the scenarios.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import gc
import importlib
import io
import json
import multiprocessing
import os
import pickle
import pkgutil
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support import card

CARD = card.plug_in() if "--card" in sys.argv else card.inherited()  # before torch is imported

import numpy as np
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch.optim.optimizer import register_optimizer_step_post_hook
from traitlets.config import Config

from tests.support.capped import CappedCpu, CappedGpu

CASES = Path(__file__).with_name("cases")
TIME_LIMIT_S = 120
SLACK_BYTES = 64 * 1024  # random-number states and the like, which a GPU run keeps on the host
MOST_OOMS = 30
LEAST_COSINE = 0.25  # with the plain run's, under other random draws; the cases have 0.5 or more
LEAST_SHARE = 0.1  # of all the weights' change; one that moves less may be led by the noise
LIBRARIES = (
    *("transformers", "lightning", "accelerate", "trl", "peft", "datasets", "torchvision"),
    *("sentence_transformers", "fastai", "monai", "torch_geometric", "keras", "opacus"),
    *("bitsandbytes", "timm"),
)
LEAVING_CUDA_ALONE = ("transformers", "torchvision", "datasets")  # as they are imported
PRELOADED = ("torch._dynamo", "jupyter_gpu.fitting")


@dataclass(frozen=True)
class Scenario:
    share: float  # of the memory that the plain cell needs
    from_step: int = 0  # optimizer steps that pass before the cap applies
    negated: bool = False  # every gradient is, on purpose


SCENARIOS = {
    "snug": Scenario(1.0),
    "tight": Scenario(0.35),
    "half": Scenario(0.6),
    "edge": Scenario(0.92),
    "late": Scenario(0.55, from_step=2),
}
CONTROLS = {"negated": Scenario(0.6, negated=True)}


@dataclass
class Run:
    error: str = ""
    printed: str = ""
    shown: str = ""
    patched: bool = False
    overdrawn: bool = False
    in_float64: bool = True  # all its weights
    ooms: int = 0
    base: int = 0
    peak: int = 0
    left: int = 0
    gradients: list[np.ndarray] = field(default_factory=list)  # one per optimizer step
    copied: list[int] = field(default_factory=list)  # between host and card, up to each step
    frozen: list[str] = field(default_factory=list)  # the weights that take no gradient
    buffers: dict[str, np.ndarray] = field(default_factory=dict)
    before: dict[str, np.ndarray] = field(default_factory=dict)
    after: dict[str, np.ndarray] = field(default_factory=dict)
    observed: dict[str, np.ndarray] = field(default_factory=dict)


class Verdict(NamedTuple):
    scenario: str
    verdict: str  # right, STOPPED or WRONG
    detail: str
    shown: str
    paged: bool = False


def cells(case: Path) -> list[tuple[str, str]]:
    parts = re.split(r"^# %% (\w+).*\n", case.read_text(), flags=re.MULTILINE)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def flat(value: object) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        # A copy by torch would count against the cap, and a view for NumPy could not be paged.
        return np.array(value.tolist(), dtype=float).ravel()
    if isinstance(value, list | tuple):
        return np.concatenate([flat(item) for item in value] or [np.zeros(0)])
    return np.asarray(value, dtype=float).ravel()


def named(namespace: dict[str, object], kind: str) -> dict[str, torch.Tensor]:
    return {
        f"{name}.{key}": tensor
        for name, value in namespace.items()
        if isinstance(value, torch.nn.Module) and not name.startswith("_")
        for key, tensor in getattr(value, f"named_{kind}")()
    }


def tensors(namespace: dict[str, object], kind: str) -> dict[str, np.ndarray]:
    return {key: flat(tensor) for key, tensor in named(namespace, kind).items()}


def negate_gradients(weights: Iterable[torch.Tensor]) -> None:
    for weight in set(weights):  # a weight may have several names
        if weight.requires_grad:
            weight.register_hook(torch.neg)


def patch_points() -> tuple[object, ...]:
    return (
        torch.nn.Module.__call__,
        torch.Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        set(vars(torch.Tensor)) - {"__slotnames__"},
    )


def held(device) -> int:
    """What tensors have asked for. CUDA's allocator may hand out a larger block that it has."""
    if device.name == "cuda":
        return torch.cuda.memory_stats()["requested_bytes.all.current"]
    return device.live()


def execute(case: Path, device, magic: str, capacity: int | None, scenario: Scenario) -> Run:
    run, from_step = Run(), scenario.from_step
    shell = InteractiveShell.instance()
    shell.user_ns["device"] = device.name
    if isinstance(device, CappedGpu):
        device.start()
        torch.backends.cudnn.allow_tf32 = False  # its rounding differs with the batch's size
    if CARD:
        CARD.adopt("torchvision")
    torch.set_default_dtype(torch.float32 if case.name.startswith("amp_") else torch.float64)

    def note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        run.gradients.append(flat([p.grad for p in parameters if p.grad is not None]))
        run.copied += [CARD.counters()["copied"]] if CARD else []
        if len(run.gradients) == from_step:
            device.cap(capacity)

    def run_cell(source: str) -> None:
        result = shell.run_cell(source, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        if error and not run.error:
            run.error = f"{type(error).__name__}: {error}"

    if magic:
        run_cell("%load_ext jupyter_gpu")
    for kind, source in cells(case):
        if kind != "train":
            run_cell(source)
            continue
        untouched = patch_points()
        weights = named(shell.user_ns, "parameters")
        run.in_float64 = all(weight.dtype == torch.float64 for weight in weights.values())
        run.frozen = [key for key, weight in weights.items() if not weight.requires_grad]
        if scenario.negated:
            negate_gradients(weights.values())
        del weights  # the cell may replace its model
        run.before, run.base = tensors(shell.user_ns, "parameters"), device.live()
        device.reset_peak()
        device.cap(None if from_step else capacity)
        out, err = io.StringIO(), io.StringIO()
        with (
            register_optimizer_step_post_hook(note_step),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            run_cell(magic + source)
        run.printed, run.shown = out.getvalue(), out.getvalue() + err.getvalue()
        run.overdrawn = bool(CARD and capacity and not from_step and CARD.has_held_over(capacity))
        device.cap(None)
        gc.collect()
        run.peak, run.left, run.ooms = device.peak(), held(device), device.failures()
        run.after, run.buffers = (tensors(shell.user_ns, k) for k in ("parameters", "buffers"))
        run.patched = patch_points() != untouched
    if not run.error:
        run.observed = {key: flat(item) for key, item in shell.user_ns["observed"].items()}
    return run


def isolated(
    case: Path,
    device,
    magic: str = "",
    capacity: int | None = None,
    scenario: Scenario = SCENARIOS["snug"],
) -> Run:
    """Executes the case in a forked process and a scratch folder, so that runs share no state."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "run.pickle")

        def work() -> None:
            os.chdir(folder)
            os.environ |= {"IPYTHONDIR": folder, "XDG_CACHE_HOME": folder}
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            run = execute(case, device, magic, capacity, scenario)
            answer.write_bytes(pickle.dumps(vars(run)))

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join(TIME_LIMIT_S)
        child.kill()
        child.join()
        if not answer.exists():
            return Run(error=f"no result (exit code {child.exitcode})")
        return Run(**pickle.loads(answer.read_bytes()))


def movement(run: Run) -> np.ndarray:
    return flat([end - run.before.get(key, 0) for key, end in run.after.items()])


def learnt(run: Run) -> dict[str, np.ndarray]:
    """The change of each trained weight. Keras's running statistics would outweigh them all."""
    return {
        key: end - run.before.get(key, 0) for key, end in run.after.items() if key not in run.frozen
    }


def apart(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1))


def printed_lines(run: Run) -> Counter[str]:
    lines = (re.sub(r"[-+\d.e\s]+", "#", line) for line in run.printed.splitlines())
    return Counter(line for line in lines if line)


def differences(plain: Run, fitted: Run, tolerance: float) -> Iterator[str]:
    pairs = {
        "gradients": (flat(fitted.gradients), flat(plain.gradients)),
        "weights": (movement(fitted), movement(plain)),
        "buffers": (flat([*fitted.buffers.values()]), flat([*plain.buffers.values()])),
    } | {key: (fitted.observed[key], value) for key, value in plain.observed.items()}
    for name, pair in pairs.items():
        if not apart(*pair) <= tolerance:
            yield f"{name} off by {apart(*pair):.1e}"


def cosine(got: np.ndarray, expected: np.ndarray) -> float:
    if got.shape != expected.shape:
        return -1.0
    return float(got @ expected / (np.linalg.norm(got) * np.linalg.norm(expected) or 1))


def directions(plain: Run, fitted: Run) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each step and each weight by itself, so that right ones cannot outweigh a wrong one."""
    for step, pair in enumerate(zip(fitted.gradients, plain.gradients, strict=False)):
        yield f"the gradient of step {step}", *pair
    got, expected = learnt(fitted), learnt(plain)
    whole = np.linalg.norm(flat([*expected.values()]))
    for key, change in expected.items():
        if np.linalg.norm(change) > LEAST_SHARE * whole:
            yield f"the change of {key}", got[key], change


def loose_differences(plain: Run, fitted: Run) -> Iterator[str]:
    """For a run with other random draws, which must still go the same way and about as far."""
    for name, got, expected in (
        ("gradients", flat(fitted.gradients), flat(plain.gradients)),
        ("weights", flat([*learnt(fitted).values()]), flat([*learnt(plain).values()])),
    ):
        if expected.any() and not 2 / 3 < np.linalg.norm(got) / np.linalg.norm(expected) < 1.5:
            yield f"{name} are the wrong size"
    for name, got, expected in directions(plain, fitted):
        if expected.any() and not cosine(got, expected) > LEAST_COSINE:
            yield f"{name} points another way (cosine {cosine(got, expected):.2f})"
    for key, expected in plain.observed.items():
        limit = 1e-9 if key.startswith("always_") else sys.float_info.max
        if not apart(fitted.observed[key], expected) <= limit:
            yield f"{key} off by {apart(fitted.observed[key], expected):.1e}"
    counters = [key for key in plain.buffers if key.endswith("num_batches_tracked")]
    if any(fitted.buffers[key] != plain.buffers[key] for key in counters):
        yield "BatchNorm counted micro-batches as batches"


def tolerance_of(kind: str, plain: Run) -> float:
    if kind == "amp":
        return 0.05
    has_32_bits = kind == "lib" or (kind in ("bn", "random") and not plain.in_float64)
    return 1e-5 if has_32_bits else 1e-8


def faults(kind: str, scenario: Scenario, plain: Run, fitted: Run) -> Iterator[str]:
    if len(fitted.gradients) != len(plain.gradients):
        yield f"{len(fitted.gradients)} optimizer steps, expected {len(plain.gradients)}"
    if scenario.share == 1:
        yield from differences(plain, fitted, 0)
    elif kind == "random" and "random draws" in fitted.shown:
        yield from loose_differences(plain, fitted)
    else:
        yield from differences(plain, fitted, tolerance_of(kind, plain))
    lines = printed_lines(fitted)
    if any(lines[line] != count for line, count in printed_lines(plain).items()):
        yield "the cell's own output was lost or repeated"
    if fitted.overdrawn:
        yield "it held more than the capacity"
    if fitted.ooms > MOST_OOMS:
        yield f"{fitted.ooms} OOMs"
    if fitted.left > plain.left + SLACK_BYTES:
        yield f"{fitted.left - plain.left} bytes left behind"


def judge(case: Path, scenario: Scenario, plain: Run, fitted: Run) -> tuple[str, str]:
    kind = case.name.split("_")[0]
    if fitted.patched:
        return "WRONG", "PyTorch is still patched after the cell"
    if fitted.error:
        return "STOPPED", fitted.error
    found = "; ".join(faults(kind, scenario, plain, fitted))
    return ("WRONG", found) if found else ("right", f"{fitted.ooms} OOMs")


def was_paged(plain: Run, fitted: Run) -> bool:
    """Whether the last step sent much more to the host and back than the plain one did."""
    if len(plain.copied) < 2:  # only the simulated card counts, at steps of PyTorch's optimizers
        return "to host memory" in fitted.shown
    extra = np.diff(fitted.copied[-2:]).sum() - np.diff(plain.copied[-2:]).sum()
    return bool(extra > 0.1 * (plain.peak - plain.base))


class Runner:
    """Pays once, before forking, for what every run would otherwise import or build."""

    def __init__(self, folder: str, on_a_gpu: bool = False) -> None:
        count = int(os.environ.get("CARD_COUNT", 1)) if CARD or on_a_gpu else 0
        os.environ.update(IPYTHONDIR=folder, CUDA_VISIBLE_DEVICES=",".join(map(str, range(count))))
        if on_a_gpu:  # a fork can use CUDA only if this process has never asked it anything
            os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1")
        os.environ.update(KERAS_BACKEND="torch", KERAS_HOME=folder)
        if CARD:
            torch.cuda.init()
            torch.cuda._is_in_bad_fork = lambda: False  # unlike a real card, it survives a fork
        torch.set_num_threads(1)
        config = Config(HistoryManager={"enabled": False}, InteractiveShell={"xmode": "Plain"})
        InteractiveShell.instance(config=config).run_cell("pass")
        for name in PRELOADED:
            importlib.import_module(name)
        package = importlib.import_module("jupyter_gpu.magics")
        for module in pkgutil.iter_modules(package.__path__, "jupyter_gpu.magics."):
            importlib.import_module(module.name)
        if on_a_gpu:
            self._device = CappedGpu()
            return
        weight = torch.ones(1, requires_grad=True)
        weight.grad = torch.ones(1)  # after a backward here, autograd might refuse to run in a fork
        torch.optim.Adam([weight]).step()
        self._device = CARD or CappedCpu()

    def verdicts(self, case: Path, scenarios: Iterable[str]) -> Iterator[Verdict]:
        libraries = LEAVING_CUDA_ALONE if isinstance(self._device, CappedGpu) else LIBRARIES
        for node in ast.parse(case.read_text()).body:
            is_import = isinstance(node, ast.Import | ast.ImportFrom)
            if is_import and (line := ast.unparse(node)).split()[1].startswith(libraries):
                exec(line, {})
        gc.freeze()  # or each collection in a fork would walk, and so copy, the whole heap
        plain = isolated(case, self._device)
        if plain.error:
            yield Verdict("plain", "STOPPED", f"fails without %%fitbatch: {plain.error}", "")
            return
        magic = "%%fitbatch --exact\n" if case.name.startswith("exact_") else "%%fitbatch\n"
        for name in scenarios:
            scenario = (SCENARIOS | CONTROLS)[name]
            if scenario.from_step and scenario.from_step >= len(plain.gradients):
                continue
            capacity = plain.base + int(scenario.share * (plain.peak - plain.base)) + SLACK_BYTES
            fitted = isolated(case, self._device, magic, capacity, scenario)
            yield Verdict(
                name, *judge(case, scenario, plain, fitted), fitted.shown, was_paged(plain, fitted)
            )


def serve(runner: Runner) -> int:
    """Answers each line of scenarios and a path on standard input with one line of JSON."""
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for line in sys.stdin:
            scenarios, path = line.strip().split(" ", 1)
            verdicts = runner.verdicts(Path(path), scenarios.split(","))
            print(json.dumps([v._asdict() for v in verdicts]), file=answers, flush=True)
    return 0


def tabulate(runner: Runner, cases: list[Path], scenarios: list[str], show: bool) -> int:
    tally = Counter(dict.fromkeys(("right", "STOPPED", "WRONG"), 0))
    for case in cases:
        for name, verdict, detail, shown, paged in runner.verdicts(case, scenarios):
            tally[verdict] += 1
            detail = " ".join(detail.split())[:110] + ", paged" * paged
            print(f"{case.stem:28} {name:6} {verdict:8} {detail}", flush=True)
            if verdict != "right" and show:
                print(shown)
    print(", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    return int(bool(tally["STOPPED"] or tally["WRONG"] or not tally["right"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", type=Path, help="default: all of cases/")
    parser.add_argument("--card", action="store_true", help="run on the simulated CUDA card")
    parser.add_argument("--gpu", action="store_true", help="run on a real GPU")
    parser.add_argument("--scenarios", default=",".join(SCENARIOS), help="comma-separated")
    parser.add_argument("--show", action="store_true", help="print what a failing cell displayed")
    parser.add_argument("--serve", action="store_true", help="take cases from standard input")
    options = parser.parse_args()
    cases = [case.resolve() for case in options.cases] or sorted(CASES.glob("*.py"))
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(folder, options.gpu)
        if options.serve:
            return serve(runner)
        return tabulate(runner, cases, options.scenarios.split(","), options.show)


if __name__ == "__main__":
    sys.exit(main())

"""Which errors mean "out of memory", what their text tells, and how the engine gives up."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch

Action = Literal["retry", "probe", "ambiguous", "never", "host", "loader"]
# That an OOM is in the journal, or struck in joining outputs, in a replay, or in a whole redo,
# or that a later cell has looked for what it left.
Fact = Literal["counted", "outputs", "replay", "whole", "seen"]

_LOADER = re.compile(r"Caught \w+ in (DataLoader worker|pin memory thread)")
_PATTERNS: dict[Action, re.Pattern[str]] = {
    "retry": re.compile(
        r"(CUDA|HIP|XPU|MPS backend) out of memory|would exceed allowed memory"
        r"|can NOT allocate memory block|Invalid buffer size|OutOfMemoryError"
        r"|DefaultCPUAllocator: (not enough|can't allocate) memory|posix_memalign failed"
    ),
    "probe": re.compile(
        r"(error|\[CUDA\]|\[HIP\]): out of memory|OUT_OF_DEVICE_MEMORY|_ALLOC(ATION)?_FAILED"
        r"|NVML_SUCCESS == .* INTERNAL ASSERT FAILED .*CUDACachingAllocator"
    ),
    "ambiguous": re.compile(
        r"could not create a primitive$|CUDNN_STATUS_NOT_SUPPORTED|valid cuDNN algorithm"
        r"|unable to find an engine|CUFFT_INTERNAL_ERROR|CUSOLVER_STATUS_INTERNAL_ERROR"
        r"|UR_RESULT_ERROR_OUT_OF_RESOURCES|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_NOT_INITIALIZED"
    ),
    "host": re.compile(r"std::bad_alloc"),
}
_UNITS = {"bytes": 0, "KiB": 1, "KB": 1, "MiB": 2, "MB": 2, "GiB": 3, "GB": 3, "TiB": 4}
_AMOUNT = rf"([\d.]+) ({'|'.join(_UNITS)})"
_FACTS = "_fitbatch_facts"
_REASON = "_fitbatch_reason"


class FitbatchError(RuntimeError):
    """The step cannot be finished with the right gradient."""


class CannotSplit(Exception):
    """The call's rows cannot be run apart. The text says why."""


class RunsBackward(Exception):
    """The module's forward calls backward(), so it is a training step and not a model."""


@contextmanager
def on_a_part() -> Iterator[None]:
    """An error on a part of the batch may be the part's fault. The whole batch's run will tell."""
    try:
        yield
    except (CannotSplit, RunsBackward, FitbatchError):
        raise
    except Exception as error:
        if classify(error) != "never" or reason_of(error) or not device_works():
            raise
        clear_frames(error)
        raise CannotSplit(failure_text(error)) from None


def failure_text(error: BaseException) -> str:
    text = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return f"it fails on a part of the batch ({text})"


def classify(error: BaseException) -> Action:
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError) or isinstance(error, FitbatchError):
        return "never"
    text = str(error)
    found: Action = "retry" if isinstance(error, torch.OutOfMemoryError) else "never"
    if found == "never":
        found = next((action for action, p in _PATTERNS.items() if p.search(text)), found)
    if found != "never" and _LOADER.match(text):
        return "loader"
    wrapped = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    if found == "never" and wrapped and error.__context__:
        return classify(error.__context__)
    return found


def is_oom(error: BaseException) -> bool:
    """Whether a smaller batch may help, and nobody has given up on this error yet."""
    action = classify(error)
    if action in ("never", "host", "loader") or reason_of(error):
        return False
    return action == "retry" or device_works()


def device_works() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


@dataclass(frozen=True)
class Figures:
    """The bytes that an error's text names."""

    requested: int | None
    free: int | None  # for this process
    capacity: int | None  # what this process may have
    total: int | None
    ours: int | None  # held by this process
    limit: int | None  # the allocator's, where one is set
    free_on_card: int | None  # whatever that limit

    @classmethod
    def of(cls, error: BaseException) -> Figures:
        def find(*patterns: str) -> int | None:
            for pattern in patterns:
                if match := re.search(pattern.replace("#", _AMOUNT), str(error)):
                    return int(float(match[1]) * 1024 ** _UNITS[match[2]])
            return None

        reserved = find("# reserved in total", "Currently allocated *: #")
        if reserved is None and (allocated := find("# is allocated by PyTorch")) is not None:
            reserved = allocated + (find("# is reserved by PyTorch") or 0)
        total = find("capaci?ty of #", "# total capacity", "Device limit *: #")
        limit = find("# allowed", r"memory fraction\)\s*: #")
        limit = limit if limit is not None and limit < (total or limit + 1) else None
        free = on_card = find("# is free", "# free", r"according to CUDA\): #")
        if limit is not None and reserved is not None and free is not None:
            free = min(free, max(0, limit - reserved))
        return cls(
            find("[Tt]ried to allocate #", "Requested *: #"),
            free,
            limit or total or find("max allowed: #"),
            total,
            find("this process has #") or reserved,
            limit,
            on_card,
        )


def refuse(error: BaseException | None, reason: str) -> BaseException:
    """The error to raise: the original one where there is one, marked with the reason."""
    error = error or FitbatchError(f"%%fitbatch cannot go on: {reason}")
    if not reason_of(error):
        setattr(error, _REASON, reason)
    return error


def reason_of(error: BaseException) -> str | None:
    return getattr(error, _REASON, None)


def tag(error: BaseException, fact: Fact) -> None:
    vars(error).setdefault(_FACTS, set()).add(fact)


def has_tag(error: BaseException, fact: Fact) -> bool:
    return fact in vars(error).get(_FACTS, ())


def chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def forget(error: BaseException | None) -> None:
    """For an error that is kept or overcome: its traceback would keep every caller's variables."""
    if error is not None:
        error.__traceback__ = error.__context__ = None


def clear_frames(error: BaseException) -> None:
    """Lets go of the variables of every finished frame that the error passed through."""
    for link in chain(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            try:
                frame.clear()
            except RuntimeError:  # still running; a copy of its variables would hold the error
                continue
            _ = frame.f_locals  # before Python 3.13 a copy lingers until it is read again

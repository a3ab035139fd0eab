"""What an OOM's text tells, why a call is not split, and how the engine gives up."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from jupyter_gpu.fitting.utils import pytree
from jupyter_gpu.fitting.utils.logs import log, log_fault
from jupyter_gpu.oom import classify, clear_frames

Fact = Literal[
    "counted",  # it is in the journal
    "outputs",  # it struck in joining the outputs
    "replay",  # in a replay
    "host",  # paging found no room on the host
    "operator",  # one operator needs more than paging can free
    "seen",  # a later cell has looked for what it left
    "model",  # the user's code or an operator of it raised it
    "check",  # the engine's own code did
]
_UNITS = {"bytes": 0, "KiB": 1, "KB": 1, "MiB": 2, "MB": 2, "GiB": 3, "GB": 3, "TiB": 4}
_AMOUNT = rf"([\d.]+) ({'|'.join(_UNITS)})"
_FACTS = "_fitbatch_facts"
_OPERATOR = "_fitbatch_operator"
_REASON = "_fitbatch_reason"
HALF_A_STEP = (
    "optimizer.step() may have updated only some of the weights, and only a part of its own state. "
    "So load both the model and the optimizer from a checkpoint, or build both anew, and with them "
    "any scheduler or GradScaler."
)


class FitbatchError(RuntimeError):
    """The step cannot be finished with the right gradient."""


class Reason(enum.Enum):
    """Why a call is run on the whole batch. The value is what a notice says."""

    MODEL = ""  # something that its forward does, which the detail names
    SINGLE_SAMPLE = "its batch has a single sample"
    TOO_LARGE = "the whole batch's forward does not fit, not even to be checked"
    EXACT = "--exact keeps random draws on the whole batch"
    BATCHNORM = "its BatchNorm needs the statistics of the whole batch"
    FEW_FOR_BATCHNORM = "BatchNorm would see too few samples"
    OUTPUT_INSPECTED = "the gradient at one of its outputs is looked at"
    LOGITS = "only its logits do not fit"
    ON_TRIAL = "it is still being checked"
    CHECK_FAILED = "a fault in jupyter_gpu stopped its check"  # says nothing about the model


class Why(NamedTuple):
    """A reason to decide by, and the particulars for the user."""

    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        words = self.reason.value
        return f"{words} ({self.detail})" if words and self.detail else words or self.detail


class CannotSplit(Exception):
    """The call's samples cannot be run apart. A text stands for `Reason.MODEL`."""

    def __init__(self, why: Why | Reason | str, progress: float = 0) -> None:
        self.progress = progress  # the share of the forward that was found to keep them apart
        why = Why(Reason.MODEL, why) if isinstance(why, str) else why
        self.why = why if isinstance(why, Why) else Why(why)
        super().__init__(str(self.why))


class RunsBackward(Exception):
    """The module's forward calls backward(), so it is a training step and not a model."""


@contextmanager
def on_a_chunk(*signals: type[Exception]) -> Iterator[None]:
    """An error on a part of the batch may be the part's fault. The whole batch's run will tell."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (CannotSplit, RunsBackward, FitbatchError, *signals)):
            raise
        if classify(error) != "never" or reason_of(error) or not device_works():
            raise
        why = why_it_failed(error)
        clear_frames(error)
        raise CannotSplit(why) from None


class blamed_on:
    """Says whose code runs within it. For an error, the innermost of these holds."""

    def __init__(self, culprit: Literal["model", "check"]) -> None:
        self._culprit = culprit

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, Exception) and not (
            has_tag(error, "model") or has_tag(error, "check")
        ):
            tag(error, self._culprit)


def why_it_failed(error: BaseException) -> Why:
    """Of an error in a check or a micro-batch. It is ours unless the model's code raised it."""
    text = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    if has_tag(error, "model"):
        log_fault("The model failed on a part of the batch", error)
        return Why(Reason.MODEL, f"it fails on a part of the batch ({text})")
    log_fault("A check failed", error)
    return Why(Reason.CHECK_FAILED, text)


def is_oom(error: BaseException) -> bool:
    """Whether a smaller batch may help, and nobody has given up on this error yet."""
    action = classify(error)
    if action in ("never", "host", "loader") or reason_of(error):
        return False
    return action == "retry" or device_works()


def is_the_drivers(error: BaseException) -> bool:
    """For an OOM: whether CUDA or one of its libraries lacked memory, and not torch's allocator."""
    return classify(error) in ("probe", "ambiguous")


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


def mark_unrecoverable(error: BaseException | None, reason: str) -> BaseException:
    """The error to raise: the original one where there is one, marked with the reason."""
    error = error or FitbatchError(f"%%fitbatch cannot go on: {reason}")
    if not reason_of(error):
        log.debug("Giving up: %s", reason)
        setattr(error, _REASON, reason)
    return error


def too_large(error: BaseException, operator: Any, operands: Any, host: bool) -> BaseException:
    """Notes on an OOM why paging did not overcome it. A smaller micro-batch still may."""
    shapes = ", ".join(str(list(tensor.shape)) for tensor in pytree.tensors_in(operands))
    tag(error, "host" if host else "operator")
    vars(error)[_OPERATOR] = f"{operator.__name__.partition('.')[0]}({shapes})"
    return error


def foreseen(size: int) -> BaseException:
    """An OOM that is raised in place of a real one, and is left out of the report."""
    error = torch.OutOfMemoryError(f"Out of memory. Tried to allocate {size} bytes.")
    tag(error, "counted")
    return error


def operator_in(error: BaseException) -> str | None:
    """The operator that `too_large` has named, with its operands' shapes."""
    return vars(error).get(_OPERATOR)


def reason_of(error: BaseException) -> str | None:
    return getattr(error, _REASON, None)


def tag(error: BaseException, fact: Fact) -> None:
    vars(error).setdefault(_FACTS, set()).add(fact)


def has_tag(error: BaseException, fact: Fact) -> bool:
    return fact in vars(error).get(_FACTS, ())


def forget(error: BaseException | None) -> None:
    """For an error that is kept or overcome: its traceback would keep every caller's variables."""
    if error is not None:
        error.__traceback__ = error.__context__ = None

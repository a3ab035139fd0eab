"""What an OOM's text tells, and how the engine gives up."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

from jupyter_gpu.fitting.utils import pytree
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.oom import classify

Fact = Literal[
    "counted",  # it is in the journal
    "foreseen",  # no allocation has failed yet
    "half",  # the operator may have written to its operands
    "host",  # paging found no room on the host
    "noted",  # the gradients that it cut short are known
    "operator",  # one operator needs more than paging can free
    "ours",  # the operator would have worked in place without the mode
    "seen",  # a later cell has looked for what it left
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
    """Notes on an OOM why paging did not overcome it. Recording the step still may."""
    shapes = ", ".join(str(list(tensor.shape)) for tensor in pytree.tensors_in(operands))
    tag(error, "host" if host else "operator")
    vars(error)[_OPERATOR] = f"{operator.__name__.partition('.')[0]}({shapes})"
    return error


def half_done(error: BaseException, operator: str) -> BaseException:
    """For an operator that has failed after it may have written. The user has to hear of that."""
    tag(error, "half")
    return mark_unrecoverable(error, f"{operator} may be half done, with its operands changed.")


def foreseen(size: int) -> BaseException:
    """An OOM that is raised in place of a real one, and is left out of the report."""
    error = torch.OutOfMemoryError(f"Out of memory. Tried to allocate {size} bytes.")
    tag(error, "counted")
    tag(error, "foreseen")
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

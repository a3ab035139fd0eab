"""Which errors mean "out of memory", and how to get back what their tracebacks hold.

It imports no library whose errors it knows, since the monitor must work without them.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Literal

Action = Literal[
    "retry",  # a smaller batch may help
    "probe",  # the same, if the device still works
    "ambiguous",  # the same, but it may have nothing to do with memory
    "host",  # the machine's own memory
    "loader",  # in a DataLoader's worker, before the model got the batch
    "never",
]
_OTHER_LIBRARIES = {"OutOfMemoryError", "ResourceExhaustedError"}
_OTHER_WORDINGS = "out of memory", "can't allocate memory", "_alloc_failed"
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
        r"|CUDNN_STATUS_INTERNAL_ERROR\b"
    ),
    "host": re.compile(r"std::bad_alloc"),
}


def classify(error: BaseException | None) -> Action:
    """What `%%fitbatch` can do about it."""
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError) or "FitbatchError" in _names(error):
        return "never"
    text = _text(error) or str(error)
    found: Action = "retry" if "OutOfMemoryError" in _names(error) else "never"
    if found == "never":
        found = next((action for action, p in _PATTERNS.items() if p.search(text)), found)
    if found != "never" and _LOADER.match(text):
        return "loader"
    wrapped = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    if found == "never" and wrapped and error.__context__:
        return classify(error.__context__)
    return found


def is_out_of_memory(error: BaseException | None) -> bool:
    """For the monitor: in any library, and whether or not anything can be done about it."""
    if classify(error) not in ("never", "ambiguous") or _OTHER_LIBRARIES & _names(error):
        return True
    text = _text(error).lower() if isinstance(error, RuntimeError) else ""
    return any(wording in text for wording in _OTHER_WORDINGS)


def _names(error: BaseException | None) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _text(error: BaseException) -> str:
    """Without calling a `__str__` of the user's, which may fail."""
    return error.args[0] if error.args and isinstance(error.args[0], str) else ""


def chain(*roots: object) -> Iterator[BaseException]:
    """The errors among `roots`, and all that caused them or that they group."""
    pending, seen = list(roots), set()
    while pending:
        error = pending.pop()
        if isinstance(error, BaseException) and id(error) not in seen:
            seen.add(id(error))
            pending += [error.__context__, error.__cause__]
            if isinstance(group := getattr(error, "exceptions", None), tuple):
                pending += group
            yield error


def clear_frames(error: BaseException | TracebackType) -> None:
    """Lets go of the variables of every finished frame that the error passed through.

    Dropping the traceback is not enough: formatters and debuggers cache its frames.
    """
    tops = [error] if isinstance(error, TracebackType) else [e.__traceback__ for e in chain(error)]
    for top in tops:
        for frame, _ in traceback.walk_tb(top):
            try:
                frame.clear()
            except RuntimeError:  # still running; a copy of its variables would hold the error
                continue
            _ = frame.f_locals  # before Python 3.13 a copy lingers until it is read again

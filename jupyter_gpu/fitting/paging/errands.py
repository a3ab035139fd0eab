"""Has a thread that is running already do something, on that thread, before its next operator.

Python's profiling hook is called there at its next call or return. A thread that waits in a
builtin, such as `SimpleQueue.get`, may go from that to `x * 2` with neither. So it is also stopped
at its next instruction.
"""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

Errand = Callable[[], bool]  # it says whether it has been done

_errands: dict[threading.Thread, list[Errand]] = {}


def send(threads: list[threading.Thread], errand: Errand) -> None:
    for thread in list(_errands):
        if not thread.is_alive():
            _errands.pop(thread, None)
    for thread in threads:
        _errands.setdefault(thread, []).append(errand)
    if threads:
        _hook_other_threads(_in_the_users_code(threads))


def withdraw(errand: Errand) -> None:
    """From the threads that have slept since."""
    for errands in list(_errands.values()):
        with suppress(ValueError):
            errands.remove(errand)


def _in_the_users_code(threads: list[threading.Thread]) -> dict[int, FrameType]:
    """By the thread's id. From any other code, a thread has to return first."""
    ids = {thread.ident for thread in threads}
    return {
        ident: frame
        for ident, frame in sys._current_frames().items()
        if ident in ids
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    }


def _run_errands(*_: object) -> int:
    """The profiling hook, which takes itself off."""
    # Not `current_thread`, which would register a thread of C++'s.
    ident = threading.get_ident()
    errands = next((todo for each, todo in list(_errands.items()) if each.ident == ident), [])
    for errand in list(errands):
        if errand():
            with suppress(ValueError):  # it may have been withdrawn meanwhile
                errands.remove(errand)
    if not errands:
        sys.setprofile(None)
    return 0


if sys.version_info >= (3, 12):
    _TOOL = 4  # of `sys.monitoring`, and not reserved for any kind of tool
    _waiting: dict[CodeType, set[int]] = {}  # the ids of the threads in each

    def _hook_other_threads(frames: dict[int, FrameType]) -> None:
        own, for_new_threads = sys.getprofile(), threading.getprofile()
        threading.setprofile_all_threads(_run_errands)
        sys.setprofile(own)
        threading.setprofile(for_new_threads)

        monitoring, event = sys.monitoring, sys.monitoring.events.INSTRUCTION
        if frames and monitoring.get_tool(_TOOL) is None:
            monitoring.use_tool_id(_TOOL, __name__)
            monitoring.register_callback(_TOOL, event, _at_an_instruction)
        for ident, frame in frames.items() if monitoring.get_tool(_TOOL) == __name__ else ():
            _waiting.setdefault(frame.f_code, set()).add(ident)
            monitoring.set_local_events(_TOOL, frame.f_code, event)

    def _at_an_instruction(code: CodeType, _: int) -> None:
        ids = _waiting.get(code, set())
        if threading.get_ident() in ids:
            ids.discard(threading.get_ident())
            _run_errands()
        if not ids:
            _waiting.pop(code, None)
            sys.monitoring.set_local_events(_TOOL, code, 0)

else:  # the C functions behind `setprofile_all_threads` and its like are there already

    def _at_an_instruction(*_: object) -> int:
        sys.settrace(None)
        return _run_errands()

    _SWITCH_S = 0.2  # far longer than it takes to visit every thread
    _POINTER = ctypes.c_void_p
    _TRACE_FUNCTION = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_int, _POINTER)
    _PROFILE = _TRACE_FUNCTION(_run_errands)
    _TRACE = _TRACE_FUNCTION(_at_an_instruction)

    def _c_api(name: str, *pointers: Any) -> Any:
        signature = ctypes.PYFUNCTYPE(_POINTER, *[_POINTER] * len(pointers))
        return signature((name, ctypes.pythonapi))(*pointers)

    def _hook_other_threads(frames: dict[int, FrameType]) -> None:
        hooks = {"_PyEval_SetProfile": _PROFILE}
        if frames and not (sys.gettrace() or threading.gettrace()):  # a debugger's has to stay
            hooks["_PyEval_SetTrace"] = _TRACE
            for frame in frames.values():
                frame.f_trace_opcodes = True
        interval = sys.getswitchinterval()
        try:
            # No thread may end, and free its state, while we hold a pointer to that. The sleep ends
            # the waits for the GIL that began under the old interval.
            sys.setswitchinterval(_SWITCH_S)
            time.sleep(interval)
            own = _c_api("PyThreadState_Get")
            state = _c_api("PyInterpreterState_ThreadHead", _c_api("PyInterpreterState_Get"))
            while state:
                for name, hook in hooks.items() if state != own else ():
                    _c_api(name, state, ctypes.cast(hook, _POINTER), None)
                state = _c_api("PyThreadState_Next", state)
        finally:
            sys.setswitchinterval(interval)

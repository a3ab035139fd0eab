"""Makes the main thread wait wherever it is, without signals, tracing or help from its loop."""

from __future__ import annotations

import ctypes
from collections.abc import Callable


class _Call:
    """Runs a function when Python asks for its truth value.

    A pending call is a C function `int f(void *)` that returns -1 with an exception set.
    `PyObject_IsTrue` is such a function, so a KeyboardInterrupt reaches the interrupted code.
    A ctypes callback would swallow it.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __bool__(self) -> bool:
        _queued.discard(self)
        self._function()
        return False


_queued: set[_Call] = set()  # the interpreter's queue holds no reference


def call_in_main_thread(function: Callable[[], None]) -> bool:
    """Has the main thread run `function` between two bytecodes. False if the queue is full."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)
    add_pending_call = prototype(("Py_AddPendingCall", ctypes.pythonapi))
    call = _Call(function)
    _queued.add(call)
    if add_pending_call(ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p), call):
        _queued.discard(call)
        return False
    return True

"""Puts the pager's mode on the other threads, which may be handed any tensor, and takes it off.

Dispatch modes belong to a thread, and only that thread can change them. One that starts under the
pager does so first thing. One that is running already is reached through Python's profiling hook:
that is called on the thread itself, at its next call or return, and so before any operator.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Patch

# What each thread is to do at its next call or return. An errand says whether it has been done.
_errands: dict[threading.Thread, list[Callable[[], bool]]] = {}


class Threads:
    """The threads other than the one that makes this."""

    def __init__(self, mode: internals.DispatchMode) -> None:
        self._mode = mode
        self._home = threading.current_thread()
        self._is_open = True
        self._has_reached_all = False
        self._reached: set[threading.Thread] = set()  # those that have the mode now
        self._start = Patch(threading.Thread, "start", self._starting(threading.Thread.start))

    def reach_new(self) -> None:
        self._start.apply()

    def reach_running(self) -> None:
        """Before anything leaves the device. Until then, they need not pay for the mode."""
        if self._has_reached_all:
            return
        self._has_reached_all = True
        # The others are C++'s, such as autograd's, which get their modes from whom they work for.
        running = [each for each in threading.enumerate() if internals.is_pythons(each)]
        _send([each for each in running if each is not self._home], self._put_on)

    def close(self) -> None:
        """Safe to repeat. A thread that is waiting drops the mode as soon as it wakes."""
        self._is_open = False
        self._start.take_back()
        for errands in list(_errands.values()):  # of threads that have slept through it all
            with suppress(ValueError):
                errands.remove(self._put_on)
        _send([each for each in list(self._reached) if each.is_alive()], self._take_off)

    def _starting(self, real: Any) -> Any:
        @functools.wraps(real)
        def start(thread: threading.Thread) -> None:
            run = thread.run

            def under_the_mode() -> None:
                self._put_on()
                try:
                    run()
                finally:
                    self._take_off()
                    del vars(thread)["run"]

            vars(thread)["run"] = under_the_mode
            real(thread)

        return start

    def _put_on(self) -> bool:
        thread = threading.current_thread()
        if thread in self._reached or not self._is_open:
            return True
        if internals.in_backward():  # which ends by putting back the modes that it began with
            return False
        self._reached.add(thread)
        internals.insert_dispatch_mode(self._mode)
        return self._is_open or self._take_off()  # `close` may have passed this thread over

    def _take_off(self) -> bool:
        thread = threading.current_thread()
        if thread not in self._reached:
            return True
        # Within its own handler a mode is off the stack, and is put back afterwards.
        if internals.in_backward() or not internals.has_dispatch_mode(self._mode):
            return False
        internals.remove_dispatch_mode(self._mode)
        self._reached.remove(thread)
        return True


def _send(threads: list[threading.Thread], errand: Callable[[], bool]) -> None:
    for thread in list(_errands):
        if not thread.is_alive():
            _errands.pop(thread, None)
    for thread in threads:
        _errands.setdefault(thread, []).append(errand)
    if threads:
        _profile_other_threads()


def _run_errands(*_: object) -> int:
    """The profiling hook, which takes itself off."""
    # Not `current_thread`, which would register a thread of C++'s.
    ident = threading.get_ident()
    errands = next((todo for each, todo in list(_errands.items()) if each.ident == ident), [])
    for errand in list(errands):
        if errand():
            with suppress(ValueError):  # `close` may have withdrawn it meanwhile
                errands.remove(errand)
    if not errands:
        sys.setprofile(None)
    return 0


if sys.version_info >= (3, 12):

    def _profile_other_threads() -> None:
        own, for_new_threads = sys.getprofile(), threading.getprofile()
        threading.setprofile_all_threads(_run_errands)
        sys.setprofile(own)
        threading.setprofile(for_new_threads)

else:  # the C function behind `setprofile_all_threads` is there already
    _SWITCH_S = 0.2  # far longer than it takes to visit every thread
    _POINTER = ctypes.c_void_p
    _TRACE_FUNCTION = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_int, _POINTER)
    _HOOK = _TRACE_FUNCTION(_run_errands)

    def _c_api(name: str, *pointers: Any) -> Any:
        signature = ctypes.PYFUNCTYPE(_POINTER, *[_POINTER] * len(pointers))
        return signature((name, ctypes.pythonapi))(*pointers)

    def _profile_other_threads() -> None:
        interval = sys.getswitchinterval()
        try:
            # No thread may end, and free its state, while we hold a pointer to that. The sleep ends
            # the waits for the GIL that began under the old interval.
            sys.setswitchinterval(_SWITCH_S)
            time.sleep(interval)
            own = _c_api("PyThreadState_Get")
            state = _c_api("PyInterpreterState_ThreadHead", _c_api("PyInterpreterState_Get"))
            while state:
                if state != own:
                    _c_api("_PyEval_SetProfile", state, ctypes.cast(_HOOK, _POINTER), None)
                state = _c_api("PyThreadState_Next", state)
        finally:
            sys.setswitchinterval(interval)

"""Puts the pager's mode on the other threads, which may be handed any tensor, and takes it off.

Dispatch modes belong to a thread, and only that thread can change them. One that starts under the
pager does so first thing. One that is running already is sent an errand.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from jupyter_gpu.fitting.paging import errands
from jupyter_gpu.fitting.paging.mode import PagingMode
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Patch


class Threads:
    """The threads other than the one that makes this."""

    def __init__(self, mode: PagingMode) -> None:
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
        errands.send([each for each in running if each is not self._home], self._put_on)

    def close(self) -> None:
        """Safe to repeat. A thread that is waiting drops the mode as soon as it wakes."""
        self._is_open = False
        self._start.take_back()
        errands.withdraw(self._put_on)
        errands.send([each for each in list(self._reached) if each.is_alive()], self._take_off)

    def _starting(self, real: Any) -> Any:
        @functools.wraps(real)
        def start(thread: threading.Thread) -> None:
            run, serves_a_kernel = thread.run, self._mode.is_in_a_kernel

            def under_the_mode() -> None:
                # A kernel waits for its helper, which must not wait for our locks in its turn.
                self._mode.local.serves_a_kernel = serves_a_kernel
                if not serves_a_kernel:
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

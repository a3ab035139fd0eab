"""Recognises an out-of-memory error of any library, without importing one."""

from __future__ import annotations

_TYPES = {"OutOfMemoryError", "ResourceExhaustedError", "MemoryError"}
_SIGNS = ("out of memory", "can't allocate memory", "_alloc_failed")


def is_out_of_memory(error: BaseException | None) -> bool:
    if any(kind.__name__ in _TYPES for kind in type(error).__mro__):
        return True
    if not isinstance(error, RuntimeError) or not error.args or not isinstance(error.args[0], str):
        return False
    return any(sign in error.args[0].lower() for sign in _SIGNS)

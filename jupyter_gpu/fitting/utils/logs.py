"""The engine's logger, which has each decision and its reason at DEBUG."""

from __future__ import annotations

import logging
import traceback

log = logging.getLogger("jupyter_gpu.fitting")


def log_fault(what: str, error: BaseException) -> None:
    """As text, since a record that kept the error would keep its frames' tensors."""
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s:\n%s", what, "".join(traceback.format_exception(error)))

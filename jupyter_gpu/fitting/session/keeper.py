"""Keeps a model usable between cells, while some of its weights have no room on the card.

Those are CUDA tensors without memory, so the pager has to stay on. What it needs beside its mode,
such as seeing custom Functions and compiled code, a session has. So plain cells run under one that
only pages, and says nothing. It ends once the weights are back, or gone.

    a session closes    `Pager.stop` finds no room for some weights, and lingers with its mode on
    `keep_weights`      a keeper opens, whose `Pager.start` takes that mode over
    after each cell     `keep_weights` closes the keeper, and opens another if it lingers again
    the next session    `step_down` closes the keeper, and the session's pager takes over
"""

from __future__ import annotations

from jupyter_gpu.fitting import paging
from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.report import Journal
from jupyter_gpu.fitting.session import patches
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.steps import Budget

_keepers: list[Session] = []  # one at most


def step_down() -> None:
    """The weights come back if there is room. Otherwise the pager waits for the next session."""
    while _keepers:
        try:
            _keepers[0].close()
        finally:
            patches.stop(_keepers.pop())


def keep_weights() -> bool:
    """After any cell or block. Returns whether it has to be called after the next one too."""
    if patches.is_running():
        return True
    step_down()
    if paging.is_on():
        journal = Journal(say=lambda _: None)
        budget = Budget(None, None, journal.say)
        _keepers.append(Session(journal, budget, Options(), stays_on=False, only_pages=True))
        patches.start(_keepers[0])
    return bool(_keepers)

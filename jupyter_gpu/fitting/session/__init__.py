"""One run of a cell, from the patches that see its steps to the plans that compute them.

    engine.py       the front: enters, leaves, and says why if the cell cannot go on
    patches/        tell the session of each model call, backward and optimizer step
    session.py      decides whether a step is left alone, watched or recorded
    computing.py    from pending values to a plan, and back to their storages
    functions.py    the forwards of custom autograd Functions
    compiled.py     Inductor's code under the pager
    moving.py       a model goes to the card wholly, or not at all
    keeper.py       between cells, for weights that have no room
    declared.py     code that is said to keep samples apart, on a few of them at a time
    generation.py   `generate()` on a few prompts at a time
    whole_cell.py   the state that `--batch-size` puts back

The last three are all that ever runs the user's or a library's Python again.
"""

from jupyter_gpu.fitting.session.declared import keeps_samples_apart
from jupyter_gpu.fitting.session.engine import Engine, Remembered
from jupyter_gpu.fitting.session.keeper import keep_weights
from jupyter_gpu.fitting.session.patches import is_running

__all__ = ["Engine", "Remembered", "is_running", "keep_weights", "keeps_samples_apart"]

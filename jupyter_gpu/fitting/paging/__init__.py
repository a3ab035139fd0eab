"""Gets any code past an OOM without running any of its Python twice.

A dispatch mode sees every operator, in the forward, the loss, the backward and the optimizer:

    bring back those of the operands that are in host memory
    if the room is known: send the coldest storages to the host, until the results will fit
    run the operator
    on an OOM:  learn the room, send more away, and run that operator again
    if nothing is left to send away:  run it in tiles, or else on the host

mode.py pins the operands, retries.py is that loop, and books.py counts what is made and lacking.

A storage that is away keeps its identity and has no bytes, so views, autograd and the user's
variables notice nothing. BatchNorm, dropout masks, hooks and side effects are the plain cell's.

Idle weights go first, and then optimizer state, since it is needed last. Then come the tensors that
were made under the mode, least recently used first: the backward needs the oldest activations last,
so each crosses once. Older tensors go only if all that is too little. weights.py tells when weights
that are in use go, and places.py where a page waits.

Copies are queued on the stream that computes, into pinned buffers that are reused. After one wait
at the first copy, the stream's order is all the synchronization that they need. Only ahead.py has
a second stream, for pages that are about to be needed.

A page is *pinned* while it may not leave the card. Only buffers.py means page-locked by that word.

Invariants:
- Whatever reads memory past the dispatcher goes through `Doors`, which brings the storage back and
  pins it. Every thread has the mode before anything leaves.
- An operator is run again only from the state that it had: the generator's, and running statistics.
  An extension's that writes is never run again.
- At every line, a storage has its data or a page that knows where that is. So `stop` can undo
  paging after any error or interrupt, with no new memory. What no longer fits then becomes an
  ordinary host tensor, unless it is a weight. Then the pager goes on, into the next session.
- A weight's `backing` has its very bytes. Whatever may write to the weight forgets that.
"""

from jupyter_gpu.fitting.paging.mode import PagingMode
from jupyter_gpu.fitting.paging.optimizers import (
    USUAL_OPTIMIZERS,
    one_weight_at_a_time,
    step_will_run_out,
)
from jupyter_gpu.fitting.paging.pager import Pager, is_on
from jupyter_gpu.fitting.paging.places import IdleCards
from jupyter_gpu.fitting.paging.store import Tier, Whereabouts

__all__ = [
    "USUAL_OPTIMIZERS",
    "IdleCards",
    "Pager",
    "PagingMode",
    "Tier",
    "Whereabouts",
    "is_on",
    "one_weight_at_a_time",
    "step_will_run_out",
]

"""Decides whether a call may be split, and along which dimensions.

    for each likely choice of in_dims:
        run the call on four samples, and on each half of them, forward and backward
        out_dims = where the outputs' shapes grow
        the halves must join to the whole, by value and by gradient
        no operator that combines entries across the batch may lead to an output
        the last samples must come out the same behind many others

Each such trial runs under a dispatch mode that makes draws constant, undoes writes, checks indices
and counts bytes, which also gives the cost of a sample. A few samples seldom take a rare branch. So
`check_branches` compares the truth values that the real micro-batches read, and `thresholds` works
out how the user's tests on the batch size come out at other sizes.

This is a test and not a proof: docs/fitbatch.md lists what it can miss. Any doubt raises
`CannotSplit`, which costs time and never correctness. An error in the checks' own code is logged,
and gives `Reason.CHECK_FAILED`.
"""

from jupyter_gpu.fitting.verify.branches import Vouched, check_branches
from jupyter_gpu.fitting.verify.probe import Proof, run_probe
from jupyter_gpu.fitting.verify.reads import Path, recorded
from jupyter_gpu.fitting.verify.thresholds import BRANCHES

__all__ = ["BRANCHES", "Path", "Proof", "Vouched", "check_branches", "recorded", "run_probe"]

"""Layers that are recorded as one operator of ours, since PyTorch's own could not be cut.

attention.py    fused attention with dropout, which keeps its place in the generator
recurrent.py    cuDNN's RNNs, which keep a reserve
batch_norm.py   BatchNorm on micro-batches, where the user has asked for that
ctc.py          the CTC loss, which has its lengths in lists
row_wise.py     code that is said to keep samples apart, such as a Triton kernel
scattering.py   sums by an index, which PyTorch adds to a tensor that is given
draws.py        whether attention has drawn by sample from a state of the generator
by_sample.py    the operator
"""

from jupyter_gpu.fitting.layers.attention import Attention
from jupyter_gpu.fitting.layers.batch_norm import batch_norm_in_groups
from jupyter_gpu.fitting.layers.by_sample import are_plain
from jupyter_gpu.fitting.layers.ctc import ctc_loss, with_lengths_in_lists
from jupyter_gpu.fitting.layers.draws import Draws
from jupyter_gpu.fitting.layers.recurrent import RNNS, Recurrent, cudnn_rnn_backward
from jupyter_gpu.fitting.layers.row_wise import NotRowWise, RowWise
from jupyter_gpu.fitting.layers.scattering import scattered

__all__ = [
    "RNNS",
    "Attention",
    "Draws",
    "NotRowWise",
    "Recurrent",
    "RowWise",
    "are_plain",
    "batch_norm_in_groups",
    "ctc_loss",
    "cudnn_rnn_backward",
    "scattered",
    "with_lengths_in_lists",
]

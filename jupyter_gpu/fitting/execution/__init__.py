"""Runs a program: past the pager if there is room for all of it, and otherwise through that.

    executor.py     a run, and the steps that are more than one call: loops, sums, writes in place
    straight.py     a program as a Python function, with a line for each operator

A run changes nothing that it was given. If it fails, the record is as it was before.
"""

from jupyter_gpu.fitting.execution.executor import Executor, Tensors
from jupyter_gpu.fitting.execution.straight import FAILED_NODE

__all__ = ["FAILED_NODE", "Executor", "Tensors"]

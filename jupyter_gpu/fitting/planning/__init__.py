"""From a program and the room, the cheapest program that gives the same buffers. All of it is pure.

Two changes make a program take less memory, and either may be applied to the other's result:

    split       following.py finds the operators that keep the samples apart, and passes.py
                makes loops of them. Tiles are the same, for the largest buffers alone,
                and peeling.py takes a slice out of their way
    recompute   recomputation.py lets buffers go, and runs their operators again later

planner.py tries them, and chooses by costs.py. A wrong guess of where the samples lie costs memory
or time, and never correctness: an operator is cut only along an axis that the table has for it.
"""

from jupyter_gpu.fitting.planning.planner import Plan, Wishes, plan

__all__ = ["Plan", "Wishes", "plan"]

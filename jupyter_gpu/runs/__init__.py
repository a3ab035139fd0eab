"""The record of runs, which outlives the page and the kernel.

A run is a cell that took more than a few seconds. Its kernel writes it to one SQLite file, on a
thread of its own, and again every few seconds for as long as it goes on. Nobody writes that a run
has died: a reader concludes it from a run that has no end, and whose process is gone. `pending`
covers a death that comes before the thread has had its turn. The Jupyter server keeps a day of each
card's readings in the same file.
"""

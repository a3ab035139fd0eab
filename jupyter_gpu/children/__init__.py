"""Protects the Python processes that a cell starts, as by `!python train.py` or `!torchrun`.

    parent.py   puts `site` on their PYTHONPATH, and reads what they write to a file
    site        a `sitecustomize`, which each Python imports as it starts
    child.py    waits for the script's first model, and then runs the engine until the process ends

Until then a child has imported nothing of torch, and runs as it would have.
"""

# In the environment, as JSON: the keywords of `fitbatch`, and the file that the parent reads.
VARIABLE = "JUPYTER_GPU_FITBATCH"

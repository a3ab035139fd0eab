"""See what your GPU is doing in a notebook, and train through out-of-memory errors."""

"""Readings of the GPUs and the host. Nothing here knows of IPython or imports torch."""

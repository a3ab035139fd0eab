"""The engine behind `%%fitbatch`. It knows nothing of IPython or the monitor."""

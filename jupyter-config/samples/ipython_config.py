# Loads jupyter_gpu in every kernel and terminal IPython, so that %load_ext is not needed.
# Add these lines to ipython_config.py in the folder that `ipython locate profile` prints.

c = get_config()  # noqa: F821

c.InteractiveShellApp.extensions.append("jupyter_gpu")

# c.JupyterGPU.view = "picture"
# c.JupyterGPU.interval = 5
# c.JupyterGPU.fitbatch = True
# c.JupyterGPU.record_runs = False

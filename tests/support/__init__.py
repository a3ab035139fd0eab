"""Stand-ins and drivers for the tests. Importing any of them gives Jupyter a scratch data folder.

The extension records runs in that folder, also from a shell that a test starts in its own process.
"""

import atexit
import os
import shutil
import tempfile

if "TESTS_JUPYTER_DATA_DIR" not in os.environ:  # a process that a test started keeps what it got
    _scratch = tempfile.mkdtemp(prefix="jupyter-data-")
    os.environ["JUPYTER_DATA_DIR"] = os.environ["TESTS_JUPYTER_DATA_DIR"] = _scratch
    atexit.register(shutil.rmtree, _scratch, ignore_errors=True)

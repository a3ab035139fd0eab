"""Any Python may import this, also one that does not have jupyter_gpu."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    try:
        from jupyter_gpu.children import child

        child.protect_as_the_parent_asks()
    except Exception:
        pass  # the cell is told that nothing was reached
    # The one that this has hidden. If there is none, `site` takes the ImportError to say just that.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_start()

"""Runs a script, and the Python processes that it starts, through out-of-memory errors."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from jupyter_gpu.advice.cooling import parse_temperature
from jupyter_gpu.children import child, parent
from jupyter_gpu.units import parse_amount


def main() -> None:
    parser = argparse.ArgumentParser("python -m jupyter_gpu", description=__doc__)
    add = parser.add_argument
    add("--micro-batch", type=int, metavar="N", help="start split, at this size")
    add("--max-memory", metavar="AMOUNT", help="a budget: 6GB or 80%%")
    add("--exact", action="store_true", help="keep the plain run's dropout masks")
    add("--max-temp", metavar="C", help="pause while the GPU is hotter")
    add("-m", dest="is_a_module", action="store_true", help="the script is a module's name")
    add("script")
    add("arguments", nargs=argparse.REMAINDER, help="the script's own")
    options = vars(parser.parse_args())
    is_a_module, script, arguments = map(options.pop, ("is_a_module", "script", "arguments"))
    try:
        if options["micro_batch"] is not None and options["micro_batch"] < 1:
            raise ValueError("--micro-batch must be a whole number from 1 up")
        for name, parse in (("max_memory", parse_amount), ("max_temp", parse_temperature)):
            if options[name] is not None:
                parse(options[name])
    except ValueError as error:
        parser.error(str(error))
    if not (is_a_module or os.path.exists(script)):
        parser.error(f"there is no file {script!r}")

    sys.argv[:] = [script, *arguments]
    if not is_a_module:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    asked = child.what_the_parent_asks()  # if a cell has started this
    asked["options"] |= {name: value for name, value in options.items() if value}
    child.protect(**asked)
    with parent.asking(**asked):
        if is_a_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()

"""What `lint-imports` does not check: a package is entered only through its `__init__`."""

import re
from pathlib import Path

from jupyter_gpu import fitting

ENGINE = Path(fitting.__file__).parent


def test_no_module_reaches_into_another_package():
    inside = re.compile(r"from jupyter_gpu\.fitting\.(\w+)\.\w+ import")
    uses = {
        (str(path.relative_to(ENGINE.parent)), package)
        for path in ENGINE.parent.rglob("*.py")
        for package in inside.findall(path.read_text(encoding="utf-8"))
        if not path.is_relative_to(ENGINE / package)
    }
    assert {package for _, package in uses} == {"utils"}, uses

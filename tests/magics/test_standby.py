import importlib
import operator

import pytest

from jupyter_gpu.standby import _DOORS


@pytest.mark.parametrize("module", _DOORS)
def test_the_installed_libraries_have_every_door(module):
    """One that is missing is passed over, and `%fitbatch on` would not wake there."""
    for door in _DOORS[module]:
        find = operator.attrgetter(".".join(filter(None, [door.owner, door.name])))
        assert callable(find(importlib.import_module(module)))

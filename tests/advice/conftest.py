from __future__ import annotations

import pytest


@pytest.fixture
def capped():
    from tests.support.capped import CappedCpu

    allocator = CappedCpu()
    yield allocator
    allocator.cap(None)

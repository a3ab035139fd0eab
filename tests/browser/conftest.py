"""A server on the stand-in for NVML, shared by the tests of one file."""

import pytest

from tests.support.browser import Server
from tests.support.fake_nvml import FakeNvml


@pytest.fixture(scope="module")
def card(nvml_library, tmp_path_factory):
    return FakeNvml(nvml_library, tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def server(card, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), card.env)
    yield server
    server.close()

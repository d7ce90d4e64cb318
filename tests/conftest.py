import importlib.util
import signal
import sys

import pytest
from hypothesis import settings

from tests.released import third_party
from tests.support import models


def pytest_addoption(parser):
    parser.addoption("--native-module", help="another build of cpu_native's kernels to test")
    parser.addoption("--installed-python", help="a Python that has the wheel installed")


def pytest_configure(config):
    # A shell's background jobs ignore Ctrl-C, and so would the programs that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    settings.register_profile("treadle", derandomize=True, deadline=None, database=None)
    settings.load_profile("treadle")
    if path := config.getoption("--native-module"):
        spec = importlib.util.spec_from_file_location("treadle_cpu_native._native", path)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """The folder of a small random Qwen2 with biases."""
    return models.save_model(tmp_path_factory.mktemp("qwen"), "qwen2")


@pytest.fixture
def version_one(tmp_path_factory, monkeypatch):
    """The name of the frozen third-party backend, which this process can find during the test."""
    for path in third_party.search_path(tmp_path_factory.mktemp("version_one")):
        monkeypatch.syspath_prepend(path)
    return third_party.NAME

import pytest

from tests.contract import broken_plugins


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(plugin):
        broken_plugins.install(tmp_path, plugin)
        monkeypatch.syspath_prepend(tmp_path)

    return install

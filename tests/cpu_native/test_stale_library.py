import re

import pytest

from treadle import TreadleError, __version__
from treadle.config import EngineConfig
from treadle.runtime.selection import load_plugins, rank_backends
from treadle_cpu_native import _native


def test_a_library_from_another_build_is_refused_with_both_versions(monkeypatch, caplog):
    monkeypatch.setattr(_native, "STAMP", "0.0.9+0123abcd")
    why = rf"cpu_native backend .* built for 0\.0\.9\+0123abcd.* is {__version__}\+.* Reinstall"
    assert (
        rank_backends(EngineConfig(model=""), load_plugins("auto"))[0].plugin.name != "cpu_native"
    )
    assert re.search(why, caplog.text)
    with pytest.raises(TreadleError, match=why):
        rank_backends(EngineConfig(model="", backend="cpu_native"), load_plugins("cpu_native"))

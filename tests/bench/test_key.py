import pytest

from tests.bench.test_command import SMALL, bench
from treadle import TreadleError


def test_the_key_comes_from_the_environment_unless_it_is_given(mock, monkeypatch):
    mock.api_key = "secret"
    monkeypatch.setenv("TREADLE_API_KEY", "secret\n")
    assert bench("--url", mock.url, *SMALL) == 0
    with pytest.raises(TreadleError, match="HTTP 401"):
        bench("--url", mock.url, "--api-key", "other", *SMALL)
    monkeypatch.setenv("TREADLE_API_KEY", "sec\nret")
    with pytest.raises(TreadleError, match="a header cannot carry"):
        bench("--url", mock.url, *SMALL)

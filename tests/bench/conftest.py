import threading

import pytest

from tests.bench.mock_server import MockServer


@pytest.fixture
def mock():
    with MockServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()

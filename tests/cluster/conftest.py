import pytest

from tests.support import models


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    pytest.importorskip("ray.serve", reason="Ray Serve is not installed: pip install '.[ray]'")
    folder = tmp_path_factory.mktemp("model")
    return models.save_model(folder, "qwen2", max_position_embeddings=100_000)

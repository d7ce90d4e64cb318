"""Servers that the whole session shares. A new one goes in tests/conftest.py's SHARED_SERVERS."""

import pytest

from tests.support import chat_models, models
from tests.support.servers import sdk_client, serving
from treadle.config import EngineConfig
from treadle.messages import Limits
from treadle.text.frontend import Frontend
from treadle.text.loading import open_tokenizer


@pytest.fixture(scope="session")
def real():
    """The real small model, in float32 so that transformers can judge it."""
    exact = ("--load-in-low-bit", "fp32", "--kv-cache-dtype", "float32")
    with serving(models.SMOL, "--served-model-name", "smol", *exact) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model whose tokens are bytes. It runs one request at a time, for as long as told."""
    folder = tmp_path_factory.mktemp("tiny")
    models.save_model(folder, "qwen2", max_position_embeddings=1_000_000)
    with serving("--model", folder, "--served-model-name", "tiny", "--max-num-seqs", 1) as server:
        yield server


@pytest.fixture(scope="session")
def _stage():
    with chat_models.acting_server() as server:
        yield server


@pytest.fixture
def actor(_stage):
    """A server whose model thinks and calls tools, and says whatever is in `engine.line`."""
    _stage.engine.line, _stage.engine.size, _stage.engine.error = "ok", 1, None
    _stage.client = sdk_client(_stage.url)
    return _stage


@pytest.fixture(scope="session")
def frontend(qwen):
    """For a server with a scripted engine."""
    config = EngineConfig(model=str(qwen))
    return Frontend(qwen, open_tokenizer(config, qwen), Limits(1024, 300), config)

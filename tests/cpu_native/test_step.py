"""The compiled step on a checkpoint, against an oracle that shares no code with it."""

import pytest
import torch

from tests.support import backends, models
from treadle.config import EngineConfig
from treadle.engine.model import load_model

TOKENS = models.random_tokens(150)


def load(folder, tier, format, **settings):
    config = EngineConfig(model="", cpu_isa=tier, load_in_low_bit=format, **settings)
    return load_model(config, folder)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """No size is a multiple of a panel or of a vector, and the gate cannot be fused."""
    sizes = {"hidden_size": 60, "intermediate_size": 75, "num_key_value_heads": 3}
    folder = tmp_path_factory.mktemp("uneven")
    return models.save_model(folder, "llama", attention_bias=True, mlp_bias=True, **sizes)


@pytest.fixture(params=["qwen", "uneven"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_float32_matches_transformers(folder, tier):
    got = backends.all_logits(load(folder, tier, "fp32", dtype="float32"), TOKENS).log_softmax(-1)
    wanted = models.oracle_logprobs(models.load_oracle(folder), TOKENS)
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)

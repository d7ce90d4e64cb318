"""The compiled step on a whole small model."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.support import backends, models
from treadle.backend import CacheSpec, Op, Program
from treadle.checkpoints.loading import load_weights
from treadle.checkpoints.safetensors_files import Checkpoint
from treadle.config import FORMATS, EngineConfig
from treadle.engine.model import load_model
from treadle.interpreter import Interpreter
from treadle.models.families import read_layout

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


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_matches_the_reference_backend(folder, tier, format):
    got, wanted = (
        backends.all_logits(load(folder, name, format), TOKENS).log_softmax(-1)
        for name in (tier, "torch")
    )
    assert (wanted.exp() * (wanted - got)).sum(dim=-1).mean() < 0.003


def test_compiled_matches_interpreted(folder, native):
    checkpoint = Checkpoint(folder)
    layout = read_layout(folder, checkpoint.names)
    weights = load_weights(checkpoint, layout.weights, "fp32", native.weights)
    spec = CacheSpec(
        layers=2, kv_heads=layout.kv_heads, head_size=layout.head_size, dtype="float32"
    )
    arguments = layout.program, weights, native.cache.allocate(spec, 8)
    batch = backends.batch_of(32, (TOKENS[:40], 0, [5, 2]), (TOKENS[40:43], 0, [7]))
    batch = replace(batch, logit_rows=torch.tensor([3, 39, 42], dtype=torch.int32))
    compiled, interpreted = native.compile(*arguments), Interpreter(native, *arguments)
    torch.testing.assert_close(compiled(batch), interpreted(batch), rtol=0, atol=1e-4)


def test_a_program_with_an_unknown_op_is_left_to_the_core(native):
    assert native.compile(Program(ops=(Op(outputs=("x",)),)), {}, None) is None


@pytest.mark.parametrize("format", FORMATS)
def test_logits_do_not_depend_on_chunks_or_threads(qwen, tier, format):
    wanted = backends.all_logits(load(qwen, tier, format, threads=1), TOKENS)
    crowd = load(qwen, tier, format, threads=7)
    cuts = [0, 1, 2, 5, 11, 31, 32, 70, 127, 128, 129, 150]
    for start, end in pairwise(cuts):
        batch = backends.batch_of(32, (TOKENS[5:8], 0, [9]), (TOKENS[:end], start, [4, 0, 3, 1, 2]))
        assert torch.equal(crowd.step(batch)[3:], wanted[start:end])

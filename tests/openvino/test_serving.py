"""The core's scheduler and server, on top of OpenVINO."""

from dataclasses import replace

import pytest

from tests.support import models
from tests.support.engines import with_blocks
from tests.support.servers import serving
from treadle import LLM, SamplingParams
from treadle.config import EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.model import load_model
from treadle.messages import Job

EXACT = {"load_in_low_bit": "fp32", "dtype": "float32", "speculative_method": "off"}


def run(folder, backend, prompts, blocks=None, **settings):
    """Each prompt's greedy tokens, and how many tokens went through the model."""
    config = EngineConfig(model="", backend=backend, **EXACT, **settings)
    model, counts = load_model(config, folder), []

    def step(batch):
        counts.append(len(batch.tokens))
        return model.step(batch)

    engine = Engine(replace(with_blocks(model, blocks), step=step), config)
    counts.clear()
    tokens = [[] for _ in prompts]
    for id, prompt in enumerate(prompts):
        engine.add(Job(id=id, prompt=prompt, max_tokens=40, temperature=0))
    while engine.is_busy:
        for update in engine.step():
            tokens[update.id] += update.tokens
    return tokens, sum(counts)


def test_chunked_batches_and_pre_emption_change_no_token(qwen):
    prompts = [models.random_tokens(30, seed) for seed in range(4)]
    wanted, needed = run(qwen, "reference", prompts)
    got, computed = run(qwen, "openvino", prompts, blocks=6, max_num_batched_tokens=17)
    assert got == wanted
    assert computed > needed


def test_a_cached_prefix_changes_no_token(qwen):
    prompts = [[*models.random_tokens(70), last] for last in range(3)]
    got, computed = run(qwen, "openvino", prompts, max_num_seqs=1)
    assert got == run(qwen, "reference", prompts)[0]
    assert computed <= 3 * (71 + 39) - 2 * 64


def test_a_completion_over_http(qwen):
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=0)
    [wanted] = LLM(qwen, backend="reference", **EXACT).generate("Hello", params)
    flags = ["--backend", "openvino", "--device", "cpu", "--served-model-name", "m"]
    with serving(qwen, *flags, "--load-in-low-bit", "fp32", "--dtype", "float32") as server:
        reply = server.client().completions.create(
            model="m", prompt="Hello", max_tokens=8, temperature=0, logprobs=0
        )
        assert "Backend: openvino on cpu" in server.log.read_text()
    assert reply.choices[0].text == wanted.text
    scores = [score.logprob for score in wanted.logprobs]
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(scores, abs=1e-4)

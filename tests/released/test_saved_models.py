"""Folders that the release saved open whole, and give the logprobs that they gave then."""

import pytest
import torch

from tests.released import surface
from treadle import LLM, SamplingParams

SAVED = surface.recorded("logprobs")


def errors(name, **settings):
    llm = LLM(surface.HERE / "models" / name, kv_cache_memory="1MB", threads=1, **settings)
    [reply] = llm.chat(SAVED[name]["messages"], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert reply.prompt_token_ids == SAVED[name]["tokens"]
    got = torch.tensor([score.logprob for score in reply.prompt_logprobs])
    return (got - torch.tensor(SAVED[name]["logprobs"])).abs()


@pytest.mark.parametrize("name", SAVED)
def test_in_float32(name):
    assert errors(name, backend="reference", dtype="float32").max() < 1e-4


@pytest.mark.parametrize("name", SAVED)
def test_on_cpu_native(name):
    """It rounds activations to int8, so the bound only tells rounding from a misread weight."""
    assert errors(name, backend="cpu_native").mean() < 0.06

import pytest
import torch
import transformers

from treadle.backend import Draws

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.3},
    {"temperature": 1e-30},
    {"top_k": 5},
    {"top_k": 100},
    {"top_k": 10**6},
    {"top_p": 0.8},
    {"top_p": 0},
    {"min_p": 0.1},
    {"min_p": 1},
    {"temperature": 2, "top_k": 12, "top_p": 0.7, "min_p": 0.02},
]


def draws(uniform, temperature=1, top_k=0, top_p=1, min_p=0):
    def column(value, dtype=torch.float32):
        return torch.full((len(uniform),), value, dtype=dtype)

    return Draws(
        temperature=column(temperature),
        top_k=column(top_k, torch.int32),
        top_p=column(top_p),
        min_p=column(min_p),
        uniform=uniform.double(),
    )


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("vocabulary", [3, 1001])
def test_draws_match_the_reference(native, reference, settings, vocabulary):
    logits = (torch.randn(60, vocabulary) * 3).bfloat16().float()  # coarse, so that some tie
    logits[:, 1] = -torch.inf
    request = draws(torch.rand(60), **settings)
    assert torch.equal(native.sampler(logits, request), reference.sampler(logits, request))


@pytest.mark.parametrize(
    ("settings", "warper"),
    [
        ({"temperature": 0.6}, transformers.TemperatureLogitsWarper(0.6)),
        ({"top_k": 7}, transformers.TopKLogitsWarper(7)),
        ({"top_p": 0.75}, transformers.TopPLogitsWarper(0.75)),
        ({"min_p": 0.2}, transformers.MinPLogitsWarper(0.2)),
    ],
)
def test_tokens_come_as_often_as_in_transformers(native, settings, warper):
    logits, count = torch.randn(1, 200) * 2, 2000
    evenly = (torch.arange(count) + 0.5) / count
    tokens = native.sampler(logits.repeat(count, 1), draws(evenly, **settings))
    shares = tokens.bincount(minlength=200) / count
    torch.testing.assert_close(shares, warper(None, logits).softmax(-1)[0], rtol=0, atol=1 / count)


def test_the_ends_of_the_range_never_give_a_forbidden_token(native):
    logits = torch.full((2, 200), -torch.inf)
    logits[:, 70:73] = 0
    ends = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    assert native.sampler(logits, draws(ends)).tolist() == [70, 72]


@pytest.mark.parametrize("temperature", [0, 1])
def test_unusable_logits_give_no_token(native, reference, temperature):
    logits = torch.zeros(5, 100)
    logits[0, 5], logits[1, 99], logits[2, 7], logits[3] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    for kernels in (native, reference):
        assert kernels.sampler(logits, draws(torch.zeros(5), temperature)).tolist() == [-1] * 4 + [
            0
        ]

import pytest
import torch
import transformers

from treadle.contract.sampler import make_draws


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
    tokens = native.sampler(logits.repeat(count, 1), make_draws(evenly, [settings]))
    shares = tokens.bincount(minlength=200) / count
    torch.testing.assert_close(shares, warper(None, logits).softmax(-1)[0], rtol=0, atol=1 / count)

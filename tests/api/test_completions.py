import pytest
import transformers

from tests.support import models

TEXT = "The quick brown fox, 你好, jumps"


@pytest.mark.parametrize("new_tokens", [0, 3])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_gives_the_prompts_logprobs(real, new_tokens, as_ids):
    tokens = transformers.AutoTokenizer.from_pretrained(models.SMOL)(TEXT)["input_ids"]
    rows = models.oracle_logprobs(models.load_oracle(models.SMOL), tokens)
    request = {"model": "smol", "prompt": tokens if as_ids else TEXT, "max_tokens": new_tokens}
    reply = real.client().completions.create(**request, echo=True, logprobs=2, temperature=0)
    [choice], logprobs = reply.choices, reply.choices[0].logprobs

    wanted = [float(row[token]) for row, token in zip(rows, tokens[1:], strict=False)]
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    assert logprobs.token_logprobs[1 : len(tokens)] == pytest.approx(wanted, abs=1e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1 : len(tokens)]]
    assert best == pytest.approx(rows[:-1].amax(dim=1).tolist(), abs=1e-3)
    assert len(logprobs.tokens) == len(tokens) + new_tokens == reply.usage.total_tokens
    assert choice.text == TEXT + "".join(logprobs.tokens[len(tokens) :])
    for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_a_batch_of_prompts_streams_as_it_comes_whole(tiny):
    request = {"model": "tiny", "n": 2, "seed": 9, "echo": True, "logprobs": 1}
    prompts = ["<|im_start|>one", "二"]
    whole = tiny.client().completions.create(prompt=prompts, **request).choices
    singly = [
        c for p in prompts for c in tiny.client().completions.create(prompt=p, **request).choices
    ]
    assert [choice.text for choice in whole] == [choice.text for choice in singly]
    assert whole[0].logprobs.text_offset[:3] == [0, 12, 13]
    texts, logprobs = [""] * 4, [[] for _ in range(4)]
    for chunk in tiny.client().completions.create(prompt=prompts, stream=True, **request):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        logprobs[choice.index] += choice.logprobs.token_logprobs
    assert texts == [choice.text for choice in whole]
    assert logprobs == [choice.logprobs.token_logprobs for choice in whole]


def test_sixteen_tokens_by_default_and_bias_reaches_the_sampler(tiny):
    [letter] = models.byte_tokenizer()("x")["input_ids"]
    reply = tiny.client().completions.create(
        model="tiny", prompt="a", logit_bias={str(letter): 100}
    )
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("x" * 16, "length")


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_special_token_as_a_stop_string_is_kept_if_asked(tiny, is_kept):
    [token] = models.byte_tokenizer().encode(stop := "<|im_start|>")
    body = {"stop": [stop], "logit_bias": {token: 100}, "include_stop_str_in_output": is_kept}
    [choice] = tiny.post("completions", prompt="a", **body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (stop * is_kept, "stop")

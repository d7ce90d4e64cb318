"""The Python API, and each sampling parameter through it."""

import json
import shutil
from collections import Counter

import pytest
import torch
import transformers

from tests.support import models
from tests.support.chat_models import TOOLS
from treadle import LLM, InvalidRequestError, SamplingParams

PROMPT = models.random_tokens(20)


@pytest.fixture(scope="module")
def llm(qwen):
    return LLM(qwen, load_in_low_bit="fp32", dtype="float32")


def complete(llm, prompt=PROMPT, **settings):
    return llm.generate(prompt, SamplingParams(**{"max_tokens": 30, "temperature": 0, **settings}))[
        0
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.9},
        {"logit_bias": {7: 4.0, 9: 4.5}, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    ],
    ids=str,
)
def test_penalties_and_bias_follow_their_definitions(llm, qwen, settings):
    oracle, tokens = models.load_oracle(qwen), list(PROMPT)
    repetition = transformers.RepetitionPenaltyLogitsProcessor(
        settings.get("repetition_penalty", 1.0)
    )
    for _ in range(30):
        seen = torch.tensor([tokens])
        logits = repetition(seen, oracle(seen).logits[:, -1].detach())[0]
        for token, bias in settings.get("logit_bias", {}).items():
            logits[token] += bias
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= settings.get("presence_penalty", 0)
            logits[token] -= settings.get("frequency_penalty", 0) * count
        tokens.append(int(logits.argmax()))
    got = complete(llm, ignore_eos=True, **settings).token_ids
    assert got == tokens[len(PROMPT) :] != complete(llm, ignore_eos=True).token_ids


@pytest.mark.parametrize("limit", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
def test_the_tightest_limits_are_greedy(llm, limit):
    assert complete(llm, temperature=2, **limit) == complete(llm) != complete(llm, temperature=2)


def test_a_seed_repeats_and_choices_differ(llm):
    def choices(seed, n):
        params = SamplingParams(seed=seed, n=n, max_tokens=10)
        return [tuple(choice.token_ids) for choice in llm.generate(PROMPT, params)]

    assert choices(-1, 3) == choices(-1, 3)
    assert choices(-1, 1) == choices(-1, 3)[:1]
    assert len({*choices(-1, 3), *choices(0, 3), *choices(None, 1), *choices(None, 1)}) == 8


def test_draws_follow_the_models_distribution(llm, qwen):
    results = llm.generate([PROMPT] * 16, SamplingParams(n=128, max_tokens=1, top_k=3))
    wanted = models.oracle_logprobs(models.load_oracle(qwen), PROMPT)[-1].topk(3)
    counts = Counter(result.token_ids[0] for result in results)
    shares = [counts[token] / 2048 for token in wanted.indices.tolist()]
    assert shares == pytest.approx(wanted.values.softmax(0).tolist(), abs=0.07)  # six deviations


def test_logprobs_are_the_models_own(llm):
    plain = complete(llm, logprobs=5, max_tokens=1).logprobs[0]
    bent = complete(llm, logprobs=5, max_tokens=1, logit_bias={3: 100}, temperature=0.5).logprobs[0]
    assert (bent.token_id, bent.top) == (3, plain.top)
    assert bent.logprob < plain.logprob


def test_end_tokens_min_tokens_and_ignore_eos(llm):
    eager = {"logit_bias": {models.END: 100}}
    ended = complete(llm, **eager)
    assert (ended.token_ids, ended.text, ended.finish_reason) == ([models.END], "", "stop")
    assert complete(llm, min_tokens=4, **eager).token_ids.index(models.END) == 4
    endless = complete(llm, ignore_eos=True, **eager)
    assert (endless.token_ids, endless.finish_reason) == ([models.END] * 30, "length")


def test_stop_token_ids_end_a_reply_even_with_ignore_eos(llm):
    tokens = complete(llm).token_ids
    stopped = complete(llm, stop_token_ids=[tokens[5]], ignore_eos=True)
    assert stopped.token_ids == tokens[: tokens.index(tokens[5]) + 1]
    assert stopped.finish_reason == "stop"


def test_defaults_and_end_tokens_come_from_the_generation_config(llm, qwen, tmp_path):
    wanted = complete(llm, repetition_penalty=1.7).token_ids
    folder = shutil.copytree(qwen, tmp_path / "tuned")
    defaults = {"top_k": 1, "repetition_penalty": 1.7, "eos_token_id": [models.END, wanted[20]]}
    models.edit_json(folder / "generation_config.json", **defaults)
    tuned = LLM(folder, load_in_low_bit="fp32", dtype="float32")
    assert tuned.generate(PROMPT)[0].token_ids == wanted[: wanted.index(wanted[20]) + 1]
    assert complete(tuned, repetition_penalty=1, ignore_eos=True) == complete(llm, ignore_eos=True)


def test_a_reply_may_fill_the_context_and_no_more(qwen):
    llm = LLM(qwen, max_model_len=32, max_num_seqs=1)
    assert len(complete(llm, max_tokens=None, ignore_eos=True).token_ids) == 12
    cut = complete(llm, max_tokens=13, ignore_eos=True)
    assert (len(cut.token_ids), cut.finish_reason) == (12, "length")
    with pytest.raises(InvalidRequestError, match=r"32 tokens.* 20 in the prompt and 13"):
        complete(llm, max_tokens=13, min_tokens=13)


def test_several_prompts_and_conversations_keep_their_order(llm, qwen):
    params = SamplingParams(temperature=0, max_tokens=5)
    assert llm.generate(["a", PROMPT], params) == [
        complete(llm, p, max_tokens=5) for p in ("a", PROMPT)
    ]
    chats = [[{"role": "user", "content": text}] for text in ("你好", "hello")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(qwen)
    wanted = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert [result.prompt_token_ids for result in llm.chat(chats, params)] == wanted
    assert llm.chat(chats[1], params) == llm.chat(chats, params)[1:]


def test_a_stop_string_may_name_a_special_token(llm):
    stopped = complete(llm, stop="<|im_start|>", logit_bias={256: 100})
    assert (stopped.token_ids, stopped.finish_reason) == ([256], "stop")


def test_none_is_the_default_and_token_ids_may_be_a_tensor(llm):
    nothing = dict.fromkeys(["n", "stop", "stop_token_ids", "logit_bias", "presence_penalty"])
    wanted = complete(llm, frequency_penalty=0.5)
    for prompt in (torch.tensor(PROMPT), [torch.tensor(PROMPT).numpy()]):
        assert complete(llm, prompt, frequency_penalty=0.5, min_tokens=None, **nothing) == wanted


def test_structured_output(llm):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    assert list(map(type, json.loads(complete(llm, json_schema=schema).text))) == [bool, bool]
    [reply] = llm.chat([{"role": "user", "content": "a"}], SamplingParams(choice=["yes", "no"]))
    assert (reply.text in ("yes", "no"), reply.finish_reason) == (True, "stop")


def test_a_chats_thinking_is_kept_apart(qwen):
    template = "{{ messages[0].content }}{% if think %}<think>{% endif %}{# </think> #}"
    thinker, messages = LLM(qwen, chat_template=template), [{"role": "user", "content": "a"}]
    params = SamplingParams(max_tokens=3, logit_bias={0: 100})
    [plain] = thinker.chat(messages, params)
    [thought] = thinker.chat(messages, params, chat_template_kwargs={"think": True})
    assert (plain.reasoning, plain.text, thought.reasoning, thought.text) == ("", "!!!", "!!!", "")


def test_each_prompt_may_have_its_own_params(llm):
    each = [SamplingParams(temperature=0, max_tokens=count) for count in (2, 4)]
    wanted = [complete(llm, "a", max_tokens=2), complete(llm, "b", max_tokens=4)]
    assert llm.generate(["a", "b"], each) == wanted
    with pytest.raises(InvalidRequestError, match="one for each prompt"):
        llm.generate("a", each)


def test_a_chat_returns_its_calls(llm):
    messages, params = [{"role": "user", "content": "a"}], SamplingParams(temperature=0)
    for choice in ("weather_now", TOOLS[1]):
        [reply] = llm.chat(messages, params, tools=TOOLS[1:], tool_choice=choice)
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("weather_now", "{}")]
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    for wrong, field in (({"tools": [{}]}, "tools"), ({"tool_choice": "required"}, "tool_choice")):
        with pytest.raises(InvalidRequestError) as caught:
            llm.chat(messages, **wrong)
        assert caught.value.field == field

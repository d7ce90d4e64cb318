import json

import pytest
import torch
import transformers

from tests.support import models

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COPY = [{"role": "user", "content": "Repeat exactly: 你好，世界 😀🎉 再见"}]


def test_the_reply_its_logprobs_and_its_usage_match_transformers(real):
    tokenizer, oracle = (
        transformers.AutoTokenizer.from_pretrained(models.SMOL),
        models.load_oracle(models.SMOL),
    )
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    tokens = oracle.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=60)[0].tolist()
    new, rows = tokens[len(prompt) :], models.oracle_logprobs(oracle, tokens)[len(prompt) - 1 : -1]

    reply = real.client().chat.completions.create(
        model="smol", messages=QUESTION, temperature=0, logprobs=True, top_logprobs=3
    )
    [choice] = reply.choices
    assert choice.message.content == tokenizer.decode(new, skip_special_tokens=True)
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(new))
    for entry, token, row in zip(choice.logprobs.content, new, rows, strict=True):
        assert entry.token == bytes(entry.bytes).decode() == tokenizer.decode(token)
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        got = [candidate.logprob for candidate in entry.top_logprobs]
        assert got == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("stop", [None, "界 😀", ["never", "🎉 再"]], ids=str)
def test_joined_chunks_equal_the_whole_reply(real, stop):
    # A model this small copies more reliably than it follows instructions.
    shots = [*COPY, {"role": "assistant", "content": "你好，世界 😀🎉 再见"}] * 2
    request = {"model": "smol", "messages": shots + COPY, "temperature": 0, "stop": stop}
    whole = real.client().chat.completions.create(**request, logprobs=True)
    options = {"logprobs": True, "stream_options": {"include_usage": True}}
    with real.client().chat.completions.stream(**request, **options) as stream:
        joined = stream.get_final_completion()
    wanted = {"None": "你好，世界 😀🎉 再见", "界 😀": "你好，世"}.get(str(stop), "你好，世界 😀")
    assert joined.choices[0].message.content == whole.choices[0].message.content == wanted
    assert joined.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert joined.choices[0].finish_reason == whole.choices[0].finish_reason == "stop"
    assert joined.usage.total_tokens == whole.usage.total_tokens


def test_several_sampled_choices_stream_as_they_come_whole(tiny):
    request = {
        "model": "tiny",
        "messages": QUESTION,
        "n": 3,
        "seed": 4,
        "max_completion_tokens": 40,
    }
    whole = tiny.client().chat.completions.create(**request)
    texts = ["", "", ""]
    for chunk in tiny.client().chat.completions.create(**request, stream=True):
        assert chunk.usage is None
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3
    assert whole.usage.prompt_tokens == len(QUESTION[0]["content"]) + 19  # counted once


def test_the_stream_is_well_formed(tiny):
    response = tiny.post(
        "chat/completions", messages=QUESTION, max_tokens=2, stream=True, ignore_eos=True
    )
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    first, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (first["id"], first["object"]) == (last["id"], "chat.completion.chunk")
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["choices"][0]["finish_reason"] for chunk in (first, last)] == [None, "length"]


def test_messages_come_in_the_usual_forms(tiny):
    def answer(*messages, **extra):
        reply = tiny.post(
            "chat/completions", messages=messages, seed=1, max_tokens=9, **extra
        ).json()
        return reply["choices"][0]["message"]

    earlier = answer(*QUESTION)
    plain = answer(
        {"role": "system", "content": "a\nb"}, {"role": "assistant", "content": earlier["content"]}
    )
    parts = [{"type": "text", "text": text} for text in "ab"]
    idle = {"user": "u", "tools": [], "top_p": None, "response_format": {"type": "text"}}
    assert answer({"role": "developer", "content": parts}, earlier, **idle) == plain

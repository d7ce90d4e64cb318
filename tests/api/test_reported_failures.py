"""Failures that people met in other servers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tests.support import models
from tests.support.servers import serving

FLAGS = (
    "--device cpu --dtype bfloat16 --load-in-low-bit sym_int4 --load-format auto "
    "--max-num-batched-tokens 32768"
)


def test_concurrent_int4_requests_in_bfloat16_each_equal_their_solo_answer(qwen):
    """Whole replies gave a 500, and the large-batch matmul's dtypes killed the engine."""

    def ask(client, number, stream, salt=None):
        request = {
            "model": "Qwen2-7B-Instruct",
            "messages": [
                {"role": "user", "content": f"{number}：你是谁？" * (1 + number * 7 % 40)}
            ],
            "max_tokens": 20 + number * 11 % 90,
            "logprobs": True,
            "extra_body": {"top_k": 1, "ignore_eos": True, "cache_salt": salt},
        }
        if not stream:
            [choice] = client.chat.completions.create(**request).choices
            return choice.message.content, choice.logprobs.content
        parts = [
            chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)
        ]
        entries = [entry for part in parts for entry in part.logprobs.content]
        return "".join(part.delta.content for part in parts), entries

    flags = [*FLAGS.split(), "--served-model-name", "Qwen2-7B-Instruct"]
    with serving(qwen, *flags) as server, ThreadPoolExecutor(32) as pool:
        client = server.client()
        # With a salt, so that the crowd cannot lean on prefixes that the solo requests cached.
        solo = [ask(client, number, stream=False, salt="solo") for number in range(32)]
        assert [len(entries) for _, entries in solo] == [20 + n * 11 % 90 for n in range(32)]
        for parity in (0, 1):
            streams = [number % 2 == parity for number in range(32)]
            assert list(pool.map(ask, [client] * 32, range(32), streams)) == solo


def test_opt_in_a_bin_file_with_no_chat_template_chats(tmp_path):
    """The server started, and then a kernel's signature made every request a 500."""
    oracle = models.load_oracle(models.save_model(tmp_path, "opt"))
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    for name in ("model.safetensors", "chat_template.jinja"):
        (tmp_path / name).unlink()
    messages = [{"role": "user", "content": "Who won the world series in 2020?"}]

    with serving("--model", tmp_path, "--dtype", "auto", "--api-key", "token-abc123") as server:
        client = server.client("token-abc123")
        request = {"model": str(tmp_path), "messages": messages}
        prompt = client.post(f"{server.url}/tokenize", body=request, cast_to=object)["tokens"]
        request |= {"max_tokens": 1, "temperature": 0, "logprobs": True}
        replies = [client.chat.completions.create(**request) for _ in range(2)]
        assert server.log.read_text().count("no chat template") == 1

    assert messages[0]["content"] in models.byte_tokenizer().decode(prompt)
    with torch.no_grad():
        wanted = oracle(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    for reply in replies:
        # The weights are in int8, the default.
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(wanted, abs=0.05)

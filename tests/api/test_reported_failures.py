"""Failures that people met in other servers."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import serving

FLAGS = "--device cpu --dtype bfloat16 --load-in-low-bit sym_int4 --max-num-batched-tokens 32768"


def test_concurrent_int4_requests_in_bfloat16_each_equal_their_solo_answer(qwen):
    """Whole replies gave a 500, and the large-batch matmul's dtypes killed the engine."""

    def ask(client, number, stream):
        request = {
            "model": "Qwen2-7B-Instruct",
            "messages": [
                {"role": "user", "content": f"{number}：你是谁？" * (1 + number * 7 % 40)}
            ],
            "max_tokens": 20 + number * 11 % 90,
            "logprobs": True,
            "extra_body": {"top_k": 1, "ignore_eos": True},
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
    # Two servers, so that the crowd cannot lean on prefixes that the solo requests cached.
    with serving(qwen, *flags) as server:
        client = server.client()
        solo = [ask(client, number, stream=False) for number in range(32)]
    assert [len(entries) for _, entries in solo] == [20 + n * 11 % 90 for n in range(32)]
    with serving(qwen, *flags) as server, ThreadPoolExecutor(32) as pool:
        client = server.client()
        for parity in (0, 1):
            streams = [number % 2 == parity for number in range(32)]
            assert list(pool.map(ask, [client] * 32, range(32), streams)) == solo

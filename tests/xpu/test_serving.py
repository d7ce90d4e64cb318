"""The server on the CPU device, against transformers in float32."""

import pytest
import transformers

from tests.support import models
from tests.support.servers import serving
from treadle import LLM, SamplingParams

ON_CPU = ["--backend", "xpu", "--device", "cpu", "--served-model-name", "m"]


def greedy_logprobs(server, prompt, count):
    reply = server.client().completions.create(
        model="m", prompt=prompt, max_tokens=count, temperature=0, logprobs=0, echo=True
    )
    return reply.choices[0].logprobs.token_logprobs[1:]


def oracle_logprobs(model, prompt, count):
    oracle, tokens = models.load_oracle(model), list(prompt)
    for _ in range(count):
        logprobs = models.oracle_logprobs(oracle, tokens)
        tokens.append(int(logprobs[-1].argmax()))
    return [float(row[token]) for row, token in zip(logprobs, tokens[1:], strict=True)]


@pytest.mark.xpu_kernels("sycl")
def test_smollm2_is_served_with_the_right_logprobs():
    prompt = transformers.AutoTokenizer.from_pretrained(models.SMOL).encode(models.PROSE)[:70]
    with serving(models.SMOL, *ON_CPU, "--load-in-low-bit", "bf16") as server:
        assert "Backend: xpu on cpu, tier sycl" in server.log.read_text()
        got = greedy_logprobs(server, prompt, 6)
    assert got == pytest.approx(oracle_logprobs(models.SMOL, prompt, 6), abs=0.02)


@pytest.mark.xpu_kernels("sycl")
def test_the_fp8_command_that_failed_on_arc_serves(tmp_path):
    folder = models.save_model(tmp_path, "qwen2", max_position_embeddings=32768)
    flags = "--dtype float16 --enforce-eager --max-model-len 8192 --load-in-low-bit fp8"
    prompt = models.random_tokens(90)
    with serving(folder, *ON_CPU, *flags.split()) as server:
        got = greedy_logprobs(server, prompt, 8)
        messages = [{"role": "user", "content": "你好"}]
        reply = server.client().chat.completions.create(model="m", messages=messages, max_tokens=4)
    assert reply.usage.completion_tokens > 0

    # fp8 itself moves the logprobs, so the reference gets the same weights.
    reference = LLM(folder, backend="reference", load_in_low_bit="fp8", dtype="float32")
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=0, prompt_logprobs=0)
    [wanted] = reference.generate([prompt], params)
    scores = [score.logprob for score in wanted.prompt_logprobs + wanted.logprobs]
    assert got == pytest.approx(scores, abs=0.02)


@pytest.mark.xpu_kernels("ipex")
def test_the_extension_serves(qwen):
    flags, prompt = ["--backend-option", "kernels=ipex"], models.random_tokens(90)
    with serving(qwen, *ON_CPU, *flags, "--load-in-low-bit", "fp32") as server:
        assert "Backend: xpu on cpu, tier ipex" in server.log.read_text()
        got = greedy_logprobs(server, prompt, 8)
    assert got == pytest.approx(oracle_logprobs(qwen, prompt, 8), abs=1e-4)

"""Made models/ and logprobs.json. It is kept to show how, and runs only in a checkout of fd9cf9e:

cd CHECKOUT && PYTHONPATH=. .venv/bin/python THIS_FILE
"""

import json
import shutil
import tempfile
from pathlib import Path

from gguf import GGMLQuantizationType as Kind

from tests.files.test_packed import GPTQ, save_packed
from tests.support import models
from tests.support.weight_files import random_model, save_gguf
from treadle import LLM, SamplingParams
from treadle_api.cli import main

HERE = Path(__file__).parent
MESSAGES = [{"role": "user", "content": "Où est la pédale? 42"}]
NARROW = {"hidden_size": 32, "num_attention_heads": 2, "tie_word_embeddings": True}
# 72 columns leave a short last group.
GROUPED = {**NARROW, "num_key_value_heads": 1, "intermediate_size": 72}
GEMMA = {**GROUPED, "head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 20}
SOFT_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": ("sym_int4", {**GROUPED, "tie_word_embeddings": False}),
    "mistral": ("asym_int4", {**GROUPED, "sliding_window": 20}),
    "qwen2": ("nf4", GROUPED),
    "qwen3": ("fp32", {**GROUPED, "head_dim": 16}),
    "phi3": ("sym_int8", {**GROUPED, "partial_rotary_factor": 0.75}),
    "gemma2": ("fp8_e5m2", {**GEMMA, **SOFT_CAPS}),
    "gemma3_text": ("bf16", {**GEMMA, **LOCAL_THEN_GLOBAL}),
    "opt": ("fp16", {**NARROW, "ffn_dim": 72, "max_position_embeddings": 64}),
    "gpt2": ("fp8_e4m3", {**NARROW, "max_position_embeddings": 64}),
}
GGUF_KINDS = {"attn_v": Kind.Q6_K, "attn_k": Kind.Q5_0, "attn_q": Kind.Q5_1, "down": Kind.Q5_K}


def originals(work):
    """The name of each saved model, what it is made from, and the format to ask for."""
    for family, (format, settings) in FAMILIES.items():
        yield f"{family}-{format}", models.save_model(work / family, family, **settings), format

    (gptq := work / "gptq").mkdir()
    save_packed(gptq, GPTQ, shuffled=True)
    yield "qwen2-gptq-act-order", gptq, "auto"

    def kind_of(name):
        return next((kind for part, kind in GGUF_KINDS.items() if part in name), Kind.Q4_K)

    wide = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
    model = random_model("llama", **{**GROUPED, **wide}, num_hidden_layers=1)
    yield "llama-gguf-k-quants", save_gguf(work / "k.gguf", model, "llama", kind_of), "auto"


def scores(folder):
    llm = LLM(folder, backend="reference", dtype="float32", kv_cache_memory="1MB", threads=1)
    [reply] = llm.chat(MESSAGES, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [round(score.logprob, 6) for score in reply.prompt_logprobs]
    return {"messages": MESSAGES, "tokens": reply.prompt_token_ids, "logprobs": logprobs}


if __name__ == "__main__":
    shutil.rmtree(HERE / "models", ignore_errors=True)
    lines = []
    with tempfile.TemporaryDirectory() as work:
        for name, original, format in originals(Path(work)):
            folder = HERE / "models" / name
            flags = [f"--load-in-low-bit={format}", f"--output={folder}", "--threads=1"]
            assert main(["quantize", str(original), *flags]) == 0
            lines.append(f'"{name}": {json.dumps(scores(folder))}')
    (HERE / "logprobs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

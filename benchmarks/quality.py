"""How far each format's predictions are from those of transformers in float32."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.models import REAL_MODELS
from treadle.checkpoints.finding import find_model
from treadle.config import EngineConfig
from treadle.engine.batching import make_batch
from treadle.engine.messages import Job
from treadle.engine.model import load_model
from treadle.engine.scheduler import Slice
from treadle.engine.sequence import Sequence

_TOPICS = ("execmodel", "import", "objects", "calls")
_TOKENS_EACH = 512
_SETTINGS = [
    ("bf16", "float16"),
    ("sym_int8", "float16"),
    ("sym_int4", "float16"),
    ("fp32", "float16"),
    ("fp32", "bfloat16"),
    ("fp32", "int8"),
]

Predict = Callable[[list[int]], Tensor]


def _transformers(folder: Path, body: str | None = None) -> Predict:
    """With `body`, weights make the round trip through that GGUF type and a Q8_0 vocabulary."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.requires_grad_(False).named_parameters():
        if body and weight.ndim == 2:
            kind = gguf.GGMLQuantizationType[body if ".layers." in name else "Q8_0"]
            weight.copy_(
                torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
            )
    return lambda tokens: model(torch.tensor([tokens])).logits[0]


def _treadle(folder: Path, weight_format: str, cache_dtype: str) -> Predict:
    config = EngineConfig(model="", load_in_low_bit=weight_format, kv_cache_dtype=cache_dtype)
    model = load_model(config, folder)
    block_size = model.kernels.cache.block_size

    def predict(tokens: list[int]) -> Tensor:
        sequence = Sequence(Job(id=0, prompt=tokens, max_tokens=0, prompt_logprobs=0))
        sequence.blocks = list(range(len(tokens) // block_size + 1))
        return model.step(make_batch([Slice(sequence, len(tokens))], block_size))

    return predict


def _candidates(folder: Path) -> Iterator[tuple[str, Predict]]:
    for weight_format, cache_dtype in _SETTINGS:
        yield f"`{weight_format}` | `{cache_dtype}`", _treadle(folder, weight_format, cache_dtype)
    for body in ("Q8_0", "Q4_0"):
        yield f"{body}, dequantized, in transformers | `float32`", _transformers(folder, body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODELS["smollm2-360m"])
    folder = find_model(EngineConfig(model=parser.parse_args().model))
    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    texts = [tokenizer(topics[name])["input_ids"][:_TOKENS_EACH] for name in _TOPICS]

    def logprobs(predict: Predict) -> Tensor:
        return torch.cat([predict(tokens).log_softmax(dim=-1) for tokens in texts])

    exact = logprobs(_transformers(folder))
    print(f"{len(exact)} tokens\n\n| Weights | KV cache | Mean KL | Same top token |")
    print("| --- | --- | --- | --- |")
    for label, predict in _candidates(folder):
        got = logprobs(predict)
        divergence = (exact.exp() * (exact - got)).sum(dim=-1).mean()
        agreement = (got.argmax(dim=-1) == exact.argmax(dim=-1)).float().mean()
        print(f"| {label} | {divergence:.5f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()

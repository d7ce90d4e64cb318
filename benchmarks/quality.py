"""How far a model's predictions are from those of transformers in float32."""

import ast
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from treadle.config import EngineConfig
from treadle.quantization.evaluate import Quality, Tally, backend_predictor
from treadle.text.passages import PASSAGE_TOKENS

_TOPICS = ("execmodel", "import", "objects", "calls")

_Predict = Callable[[list[int]], Tensor]


def calibration_text() -> str:
    """The docstrings of the standard library's modules, which share no passage with the test's."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n\n".join(ast.get_docstring(ast.parse(path.read_bytes())) or "" for path in paths)


class Judge:
    """Scores on four chapters of Python's language reference."""

    def __init__(self, original: Path) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(original)
        self._original = original
        self._passages = [tokenizer(topics[name])["input_ids"][:PASSAGE_TOKENS] for name in _TOPICS]
        self._exact = list(map(_transformers(original), self._passages))

    def treadle(self, config: EngineConfig) -> Quality:
        return self._score(backend_predictor(config, Path(config.model), PASSAGE_TOKENS))

    def gguf_rounding(self, body: str) -> Quality:
        """The weights make the round trip through that GGUF type, and the vocabulary's Q8_0."""
        return self._score(_transformers(self._original, body))

    def _score(self, predict: _Predict) -> Quality:
        tally = Tally()
        for tokens, exact in zip(self._passages, self._exact, strict=True):
            tally.add(tokens, predict(tokens), exact)
        return tally.quality()


def _transformers(folder: Path, body: str | None = None) -> _Predict:
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, weight in model.requires_grad_(False).named_parameters():
        if body and weight.ndim == 2:
            kind = gguf.GGMLQuantizationType[body if ".layers." in name else "Q8_0"]
            weight.copy_(
                torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
            )
    return lambda tokens: model(torch.tensor([tokens])).logits[0]

"""Refuses a model from its config alone: before weights are fetched, or torch is imported."""

from pathlib import Path

from treadle.checkpoints.folder import read_json
from treadle.errors import TreadleError

_MODEL_TYPES = ("llama", "qwen2")


def check_supported(folder: Path) -> None:
    config = read_json(folder / "config.json")
    family, classes = config.get("model_type"), config.get("architectures") or []
    if str(family) not in _MODEL_TYPES or not all(str(c).endswith("ForCausalLM") for c in classes):
        raise TreadleError(
            f"The architecture {', '.join(map(str, classes)) or family} is not supported. "
            f"Use a causal language model whose model_type is one of: {', '.join(_MODEL_TYPES)}."
        )

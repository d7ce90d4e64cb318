"""Refuses a model from its config alone: before weights are fetched, or torch is imported."""

from pathlib import Path

from treadle.checkpoints.folder import read_json
from treadle.errors import TreadleError

_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "phi3"),
    *("gemma2", "gemma3", "gemma3_text", "opt", "gpt2"),
)
_CLASS_ENDINGS = ("ForCausalLM", "GPT2LMHeadModel", "Gemma3ForConditionalGeneration")
# Settings that change the maths, each with the only truth value that is implemented.
_FIXED_SETTINGS = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "layer_norm_elementwise_affine": True,
    "per_layer_config": False,
    "attention_chunk_size": False,
    "dual_chunk_attention_config": False,
    "llama_4_scaling": False,
}


def check_supported(folder: Path) -> None:
    config = read_json(folder / "config.json")
    family, classes = config.get("model_type"), config.get("architectures") or []
    classes = [str(name) for name in (classes if isinstance(classes, list) else [classes])]
    if str(family) not in _MODEL_TYPES or not all(c.endswith(_CLASS_ENDINGS) for c in classes):
        raise TreadleError(
            f"The architecture {', '.join(classes) or family} is not supported. "
            f"Use a causal language model whose model_type is one of: {', '.join(_MODEL_TYPES)}."
        )
    if isinstance(text_config := config.get("text_config"), dict):
        config = {**config, **text_config}
    for name, implemented in _FIXED_SETTINGS.items():
        if (value := config.get(name)) is not None and bool(value) != implemented:
            raise unsupported(name, value)


def unsupported(setting: str, value: object, choices: str | None = None) -> TreadleError:
    remedy = f"Use a model with {choices}." if choices else "Use another model."
    return TreadleError(f"The model's {setting}, {value!r:.80}, is not supported. {remedy}")

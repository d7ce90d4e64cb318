"""Reads a model's config into the decoder's parameters."""

from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import read_config
from treadle.errors import TreadleError
from treadle.models.decoder import Decoder, lay_out
from treadle.models.layout import ModelLayout
from treadle.models.rotary import rotary_frequencies
from treadle.models.support import check_supported


def _llama(config: Any, decoder: Decoder) -> Decoder:
    bias = config.attention_bias
    return replace(decoder, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def _qwen2(config: Any, decoder: Decoder) -> Decoder:
    sliding = (kind == "sliding_attention" for kind in config.layer_types)
    windows = tuple(config.sliding_window if slides else None for slides in sliding)
    return replace(decoder, qkv_bias=True, windows=windows)


_FAMILIES: dict[str, Callable[[Any, Decoder], Decoder]] = {"llama": _llama, "qwen2": _qwen2}


def read_layout(folder: Path, tensor_names: Container[str]) -> ModelLayout:
    check_supported(folder)
    config = read_config(folder)
    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    if config.hidden_act not in ("silu", "swish"):
        raise TreadleError(
            f"The model's hidden_act, {config.hidden_act!r}, is not supported. Use one with silu."
        )
    decoder = Decoder(
        vocab_size=config.vocab_size,
        context=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        epsilon=config.rms_norm_eps,
        frequencies=rotary_frequencies(config.rope_parameters, head_size),
        windows=(None,) * config.num_hidden_layers,
        # A fine-tune may keep the flag and still have trained and saved a head of its own.
        tied_head=config.tie_word_embeddings and "lm_head.weight" not in tensor_names,
    )
    return lay_out(_FAMILIES[config.model_type](config, decoder))

"""Reads a model's config into the decoder's parameters."""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from treadle.backend import Activation, Gated
from treadle.backend.program import Function
from treadle.checkpoints.folder import read_config
from treadle.errors import TreadleError, describe
from treadle.models import names
from treadle.models.decoder import Decoder, Layer, lay_out
from treadle.models.layout import ModelLayout
from treadle.models.rope import read_rotary
from treadle.models.support import check_supported, unsupported

_FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
_SIZES = ("vocab_size", "context", "hidden_size", "mlp_size", "heads", "kv_heads", "head_size")


def read_layout(
    folder: Path, tensor_names: Container[str], max_model_len: int | None = None
) -> ModelLayout:
    """`max_model_len` matters only to longrope, which has other factors for a long context."""
    check_supported(folder)
    whole = read_config(folder)
    try:
        decoder = _FAMILIES[whole.model_type](whole.get_text_config(), max_model_len)
        _check_sizes(decoder)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        path = folder / "config.json"
        raise TreadleError(f"{path} is not valid ({describe(error)}). Correct it.") from error
    found = decoder.names.as_in(tensor_names)
    embedding, head = f"{found.prefix}{found.embedding}.weight", f"{found.head}.weight"
    # A fine-tune may keep the flag and still have trained and saved a head of its own.
    has_both = embedding in tensor_names and head in tensor_names
    is_tied = whole.tie_word_embeddings and not has_both
    layout = lay_out(replace(decoder, names=found, tied_head=is_tied))
    if is_tied and head in tensor_names:  # of the tensor's two names, only this one was saved
        source = layout.weights[embedding]
        renamed = replace(source, parts={head: source.parts[embedding]})
        return replace(layout, weights={**layout.weights, embedding: renamed})
    return layout


def _llama(config: Any, max_model_len: int | None) -> Decoder:
    decoder, bias = _rotary_decoder(config, max_model_len), config.attention_bias
    return replace(decoder, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def _mistral(config: Any, max_model_len: int | None) -> Decoder:
    return _rotary_decoder(config, max_model_len, config.sliding_window)


def _phi3(config: Any, max_model_len: int | None) -> Decoder:
    return replace(_mistral(config, max_model_len), names=names.PHI3)


def _qwen2(config: Any, max_model_len: int | None) -> Decoder:
    return replace(_mistral(config, max_model_len), qkv_bias=True)


def _qwen3(config: Any, max_model_len: int | None) -> Decoder:
    decoder, bias = _mistral(config, max_model_len), config.attention_bias
    return replace(decoder, names=names.QWEN3, qkv_bias=bias, output_bias=bias)


def _gemma(weights: names.Names, config: Any, max_model_len: int | None) -> Decoder:
    decoder = _rotary_decoder(config, max_model_len, config.sliding_window, "hidden_activation")
    scale = config.query_pre_attn_scalar**-0.5
    return replace(
        decoder,
        names=weights,
        layers=tuple(replace(layer, scale=scale) for layer in decoder.layers),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        norm_shift=1,
        embedding_scale=config.hidden_size**0.5,
        score_cap=config.attn_logit_softcapping or None,
        logit_cap=config.final_logit_softcapping,
    )


def _opt(config: Any, _: int | None) -> Decoder:
    weights = names.OPT
    if config.word_embed_proj_dim != config.hidden_size:
        weights = replace(weights, project_in="project_in", project_out="project_out")
    if config._remove_final_layer_norm or not config.do_layer_norm_before:
        weights = replace(weights, final_norm=None)
    return replace(
        _decoder_with_positions(config, config.ffn_dim, 1e-5, config.enable_bias),
        names=weights,
        norms_first=config.do_layer_norm_before,
        embedding_size=config.word_embed_proj_dim,
        position_offset=2,
    )


def _gpt2(config: Any, _: int | None) -> Decoder:
    mlp_size = config.n_inner or 4 * config.hidden_size
    decoder = _decoder_with_positions(config, mlp_size, config.layer_norm_epsilon, bias=True)
    scale = decoder.head_size**-0.5 if config.scale_attn_weights else 1.0
    layers = tuple(
        Layer(scale=scale / (depth if config.scale_attn_by_inverse_layer_idx else 1))
        for depth in range(1, len(decoder.layers) + 1)
    )
    return replace(decoder, names=names.GPT2, layers=layers, is_transposed=True)


_FAMILIES: dict[str, Callable[[Any, int | None], Decoder]] = {
    "llama": _llama,
    "mistral": _mistral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": partial(_gemma, names.GEMMA2),
    "gemma3": partial(_gemma, names.GEMMA3),
    "gemma3_text": partial(_gemma, names.GEMMA3),
    "opt": _opt,
    "gpt2": _gpt2,
}


def _rotary_decoder(
    config: Any,
    max_model_len: int | None,
    window: int | None = None,
    activation: str = "hidden_act",
) -> Decoder:
    head_size = getattr(config, "head_dim", None)
    head_size = head_size or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None)
    kinds = kinds or [_FULL if window is None else _SLIDING] * config.num_hidden_layers
    layers, contexts = {}, []
    for kind in dict.fromkeys(kinds):
        if kind not in (_FULL, _SLIDING):
            raise unsupported("layer type", kind, f"{_FULL} or {_SLIDING}")
        if kind == _SLIDING and (window or 0) < 1:
            raise unsupported("sliding_window", window, "a window for its sliding layers")
        settings = config.rope_parameters.get(kind, config.rope_parameters)
        part = settings.get("partial_rotary_factor")
        if part not in (None, 1) and config.model_type != "phi3":
            raise unsupported("partial_rotary_factor", part)
        stated = config.max_position_embeddings
        rotary, context = read_rotary(settings, head_size, stated, max_model_len)
        contexts.append(context)
        own_window = window if kind == _SLIDING else None
        layers[kind] = Layer(scale=head_size**-0.5, rotary=rotary, window=own_window)
    return Decoder(
        vocab_size=config.vocab_size,
        context=min(contexts),
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        epsilon=config.rms_norm_eps,
        layers=tuple(layers[kinds[index]] for index in range(config.num_hidden_layers)),
        activation=Gated(function=_function(config, activation)),
    )


def _decoder_with_positions(config: Any, mlp_size: int, epsilon: float, bias: bool) -> Decoder:
    head_size = config.hidden_size // config.num_attention_heads
    return Decoder(
        vocab_size=config.vocab_size,
        context=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        mlp_size=mlp_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=head_size,
        epsilon=epsilon,
        layers=(Layer(scale=head_size**-0.5),) * config.num_hidden_layers,
        activation=Activation(function=_function(config, "activation_function")),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
        has_layer_norms=True,
    )


def _function(config: Any, setting: str) -> Function:
    if (name := getattr(config, setting)) not in _FUNCTIONS:
        raise unsupported(setting, name, f"one of: {', '.join(_FUNCTIONS)}")
    return _FUNCTIONS[name]


def _check_sizes(decoder: Decoder) -> None:
    sizes = {name: getattr(decoder, name) for name in _SIZES} | {"layers": len(decoder.layers)}
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"it gives {size} for the {name.replace('_', ' ')}")
    if decoder.heads % decoder.kv_heads:
        raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")

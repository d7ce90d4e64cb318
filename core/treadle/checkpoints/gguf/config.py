"""The config.json that a GGUF file's metadata stands for."""

import array
from collections.abc import Mapping
from typing import Any

from treadle.checkpoints.gguf.header import Header
from treadle.checkpoints.gguf.names import architecture_of
from treadle.errors import TreadleError

# The files do not say how Gemma's scores are scaled. Only the 27B models, which have this many
# layers, depart from the head's size.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_UNSUPPORTED = ("expert_count", "attention.max_alibi_bias", "attention.clamp_kqv")
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def model_config(header: Header) -> dict[str, Any]:
    """Raises KeyError for what the file lacks."""
    architecture = architecture_of(header)
    keys = _under(header.metadata, architecture + ".")
    for key in _UNSUPPORTED:
        if keys.get(key):
            raise _unsupported(header, key)
    if keys.get("attention.causal") is False or keys.get("pooling_type"):
        raise TreadleError(f"{header.path} is an embedding model. Use one that generates text.")
    shared = {
        "model_type": architecture,
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if architecture == "gpt2":
        return shared | _gpt2(keys)
    config = shared | _decoder(header, keys)
    window = keys.get("attention.sliding_window") or None
    if architecture == "llama":
        config["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
        config["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
        if window and not (config["attention_bias"] or config["mlp_bias"]):
            config |= {"model_type": "mistral", "sliding_window": window}
    elif architecture == "phi3":
        original = keys.get("rope.scaling.original_context_length", keys["context_length"])
        config |= {"sliding_window": window, "original_max_position_embeddings": original}
    elif architecture in _GEMMA_27B_LAYERS:
        config |= _gemma(architecture, keys, config)
    if window and window < keys["context_length"] and "sliding_window" not in config:
        raise _unsupported(header, "attention.sliding_window")
    return config


def _gpt2(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "n_positions": keys["context_length"],
        "n_embd": keys["embedding_length"],
        "n_inner": keys["feed_forward_length"],
        "n_layer": keys["block_count"],
        "n_head": keys["attention.head_count"],
        "layer_norm_epsilon": keys["attention.layer_norm_epsilon"],
    }


def _decoder(header: Header, keys: Mapping[str, Any]) -> dict[str, Any]:
    hidden, heads = keys["embedding_length"], keys["attention.head_count"]
    head_size = keys.get("attention.key_length", hidden // heads)
    rotary = {"rope_theta": keys.get("rope.freq_base", 10000.0), **_scaling(header, keys)}
    if (turned := keys.get("rope.dimension_count", head_size)) != head_size:
        if architecture_of(header) != "phi3":
            raise _unsupported(header, "rope.dimension_count")
        # Half a column more, so that rounding down gives `turned` again.
        rotary["partial_rotary_factor"] = (turned + 0.5) / head_size
    return {
        "max_position_embeddings": keys["context_length"],
        "hidden_size": hidden,
        "intermediate_size": keys["feed_forward_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rotary,
    }


def _scaling(header: Header, keys: Mapping[str, Any]) -> dict[str, Any]:
    scaling, context = _under(keys, "rope.scaling."), keys["context_length"]
    factor = scaling.get("factor", keys.get("rope.scale_linear")) or 1.0
    kind = scaling.get("type", "linear")
    is_stretched = kind != "none" and factor != 1
    # Llama 3's scaling is stored as a divisor for each frequency, which is what longrope takes.
    short = _floats(header, "rope_freqs") or _floats(header, "rope_factors_short")
    if short and (not is_stretched or kind == "longrope"):
        original = scaling.get("original_context_length", context)
        return {
            "rope_type": "longrope",
            "short_factor": short,
            "long_factor": _floats(header, "rope_factors_long") or short,
            "original_max_position_embeddings": original,
            "factor": context / original,
            "attention_factor": scaling.get("attn_factor", 1.0),
        }
    if short or (is_stretched and kind not in ("linear", "yarn")):
        raise _unsupported(header, "rope.scaling.type")
    for key, neutral in (("attn_factor", 1), ("yarn_ext_factor", 1), ("yarn_log_multiplier", 0)):
        if scaling.get(key, neutral) != neutral:
            raise _unsupported(header, f"rope.scaling.{key}")
    if not is_stretched:
        return {"rope_type": "default"}
    yarn = {ours: scaling[theirs] for theirs, ours in _YARN.items() if theirs in scaling}
    return {"rope_type": kind, "factor": factor, **(yarn if kind == "yarn" else {})}


def _gemma(architecture: str, keys: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    is_third, layers = architecture == "gemma3", config["num_hidden_layers"]
    window = keys.get("attention.sliding_window", 0 if is_third else 4096)
    slides = keys.get("attention.sliding_window_pattern", 6 if is_third else 2)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides for layer in range(layers)]
    is_27b = layers == _GEMMA_27B_LAYERS[architecture]
    width = config["hidden_size"] // config["num_attention_heads"]
    settings = {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
        "query_pre_attn_scalar": width if is_27b else config["head_dim"],
        "attn_logit_softcapping": None if is_third else keys.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", 0 if is_third else 30.0)
        or None,
    }
    if is_third:
        local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
        rotary = {"full_attention": config["rope_parameters"], "sliding_attention": local}
        settings |= {"model_type": "gemma3_text", "rope_parameters": rotary}
    return settings


def _under(keys: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in keys.items() if key.startswith(prefix)}


def _floats(header: Header, name: str) -> list[float]:
    if (entry := header.tensors.get(f"{name}.weight")) is None:
        return []
    if entry.kind.name != "F32":
        raise _unsupported(header, f"{name} in {entry.kind.name}")
    return array.array("f", entry.read(slice(0, entry.shape[0]))).tolist()


def _unsupported(header: Header, setting: str) -> TreadleError:
    return TreadleError(f"The {setting} of {header.path} is not supported. Use another model.")

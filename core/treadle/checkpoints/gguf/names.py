"""What transformers calls each tensor of a GGUF file."""

import re

from treadle.checkpoints.gguf.header import GgufTensor, Header
from treadle.errors import TreadleError

# Each {} is the number of a layer.
_LAYER = "model.layers.{}."
_DECODER = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "blk.{}.attn_norm.weight": _LAYER + "input_layernorm.weight",
    "blk.{}.attn_output.weight": _LAYER + "self_attn.o_proj.weight",
    "blk.{}.ffn_norm.weight": _LAYER + "post_attention_layernorm.weight",
    "blk.{}.ffn_down.weight": _LAYER + "mlp.down_proj.weight",
}
_QKV_BIASES = {f"blk.{{}}.attn_{x}.bias": f"{_LAYER}self_attn.{x}_proj.bias" for x in "qkv"}
_OTHER_BIASES = {
    "blk.{}.attn_output.bias": _LAYER + "self_attn.o_proj.bias",
    **{f"blk.{{}}.ffn_{x}.bias": f"{_LAYER}mlp.{x}_proj.bias" for x in ("gate", "up", "down")},
}
_UNFUSED = {
    **_DECODER,
    **{f"blk.{{}}.attn_{x}.weight": f"{_LAYER}self_attn.{x}_proj.weight" for x in "qkv"},
    **{f"blk.{{}}.ffn_{x}.weight": f"{_LAYER}mlp.{x}_proj.weight" for x in ("gate", "up")},
}
_HEAD_NORMS = {f"blk.{{}}.attn_{x}_norm.weight": f"{_LAYER}self_attn.{x}_norm.weight" for x in "qk"}
_GEMMA = {
    **_UNFUSED,
    "blk.{}.post_attention_norm.weight": _LAYER + "post_attention_layernorm.weight",
    "blk.{}.ffn_norm.weight": _LAYER + "pre_feedforward_layernorm.weight",
    "blk.{}.post_ffw_norm.weight": _LAYER + "post_feedforward_layernorm.weight",
}
_GPT2_MODULES = {
    "output_norm": "ln_f",
    "blk.{}.attn_norm": "h.{}.ln_1",
    "blk.{}.attn_qkv": "h.{}.attn.c_attn",
    "blk.{}.attn_output": "h.{}.attn.c_proj",
    "blk.{}.ffn_norm": "h.{}.ln_2",
    "blk.{}.ffn_up": "h.{}.mlp.c_fc",
    "blk.{}.ffn_down": "h.{}.mlp.c_proj",
}
_NAMES = {
    "llama": _UNFUSED | _QKV_BIASES | _OTHER_BIASES,
    "qwen2": _UNFUSED | _QKV_BIASES,
    "qwen3": _UNFUSED | _HEAD_NORMS,
    "phi3": {
        **_DECODER,
        "blk.{}.attn_qkv.weight": _LAYER + "self_attn.qkv_proj.weight",
        "blk.{}.ffn_up.weight": _LAYER + "mlp.gate_up_proj.weight",
    },
    "gemma2": _GEMMA,
    "gemma3": _GEMMA | _HEAD_NORMS,
    "gpt2": {
        "token_embd.weight": "transformer.wte.weight",
        "position_embd.weight": "transformer.wpe.weight",
        "output.weight": "lm_head.weight",
        **{
            f"{theirs}.{kind}": f"transformer.{ours}.{kind}"
            for theirs, ours in _GPT2_MODULES.items()
            for kind in ("weight", "bias")
        },
    },
}
# These become settings of the config.
_ROTARY = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def architecture_of(header: Header) -> str:
    architecture = str(header.metadata.get("general.architecture"))
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise TreadleError(f"{header.path} is of the type {kind!r}. Give the model's own file.")
    if architecture not in _NAMES:
        raise TreadleError(
            f"The architecture of {header.path}, {architecture}, is not supported. "
            f"Use one of: {', '.join(_NAMES)}."
        )
    return architecture


def renamed_tensors(header: Header) -> dict[str, GgufTensor]:
    """A tensor with no name here would change the maths, so it is refused."""
    names, renamed = _NAMES[architecture_of(header)], {}
    for name, entry in header.tensors.items():
        pattern = re.sub(r"^blk\.\d+", "blk.{}", name)
        if pattern in names:
            renamed[names[pattern].format(name.split(".")[1])] = entry
        elif name not in _ROTARY:
            raise TreadleError(
                f"{header.path} has a tensor {name}, which is not supported in the "
                f"{architecture_of(header)} architecture. Use another model."
            )
    return renamed

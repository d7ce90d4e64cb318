"""A small random checkpoint of each family with experts, recurrent layers or other novelties.

Sizes are awkward on purpose: few are a multiple of 32, and no two that could be confused are equal.
"""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers

from tests.support import models

TOKENS = models.random_tokens(90)  # past every window, and every original context
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 3e3, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 16,
}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
SHARED = {**DELTA_NET, **EXPERTS, "shared_expert_intermediate_size": 56}

# By name: the model_type, and the settings that differ from those of models.small_config.
SMALL = {
    "qwen3_5": ("qwen3_5_text", {**DELTA_NET, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", SHARED),
    "qwen3_next": (
        "qwen3_next",
        {**SHARED, "layer_types": [LINEAR, LINEAR, FULL], "mlp_only_layers": [1]},
    ),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "head_dim": 24, "norm_topk_prob": True}),
}


def random_model(name, **changes):
    family, settings = SMALL[name]
    return from_config(models.small_config(family, **settings | changes))


def from_config(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = models.randomized(kind.from_config(config, attn_implementation="eager")).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.6, 1.4)
        elif name.endswith(("sinks", "dt_bias")):
            tensor.normal_(std=2)
        elif name.endswith("expert_bias"):
            tensor.normal_(std=0.2)
        elif name.endswith("A_log"):
            tensor.uniform_(-5, 1)  # some heads remember for the whole of TOKENS
        elif "conv" in name and tensor.dim() == 3:
            tensor.normal_(std=0.5)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    models.byte_tokenizer().save_pretrained(folder)
    return folder


@cache
def folder_of(name):
    """With a tokenizer. All tests share it, so copy it before you change it."""
    folder = Path(tempfile.mkdtemp(prefix=f"treadle-{name}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save(random_model(name), folder)


@cache
def logprobs_of(name):
    """What transformers gives for TOKENS in float32."""
    return models.oracle_logprobs(random_model(name), TOKENS)

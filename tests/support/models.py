"""Small random checkpoints, and transformers in float32 as the oracle."""

import copy
import functools
import json

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 300
END = 257
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROSE = (
    "A treadle is a lever worked by the foot. Before electric motors were common, it drove lathes, "
    "looms, grindstones and sewing machines, leaving both hands free for the work. The operator "
    "rocks a plate back and forth; a rod turns that motion into rotation, and a heavy flywheel "
    "carries the crank past its dead points. In 1851, such a machine cost about 125 dollars.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\n"
    "Why does ice float? Water is unusual: when it freezes, its molecules lock into an open "
    "lattice that takes up more room than the liquid did, so the solid is less dense."
)


def small_config(family, **settings):
    sizes = {"intermediate_size": 160, "num_key_value_heads": 2}
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "max_position_embeddings": 1024,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": END,
        **{"opt": {"ffn_dim": 160}, "gpt2": {}}.get(family, sizes),
        **copy.deepcopy(settings),  # transformers edits the rotary settings
    }
    return transformers.AutoConfig.for_model(family, **settings)


def randomized(model):
    for name, parameter in model.named_parameters():
        # Large enough that a wrong rotary base, mask or bias changes the result.
        is_gain = ("norm" in name or ".ln_" in name) and name.endswith("weight")
        parameter.data.normal_(mean=1 if is_gain else 0, std=0.15)
    return model


def save_model(folder, family, shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small_config(family, **settings))
    randomized(model).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    """One token for each byte, so that every character beyond ASCII spans tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def load_oracle(model):
    """SMOL's is loaded once and shared, so it must not be edited."""
    return _smol_oracle() if model == SMOL else _load_oracle(model)


@functools.cache
def _smol_oracle():
    return _load_oracle(SMOL)


def _load_oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(oracle, tokens):
    """[position, vocabulary]"""
    return oracle(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()

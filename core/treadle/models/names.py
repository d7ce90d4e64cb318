"""What each family calls its weights. A part that has no name is one that the family lacks."""

from collections.abc import Container
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Names:
    """The defaults are Llama's."""

    prefix: str = "model."  # of all but the head
    other_prefixes: tuple[str, ...] = ("",)  # as a model without its head is saved
    embedding: str = "embed_tokens"
    positions: str | None = None
    project_in: str | None = None
    layers: str = "layers"
    final_norm: str | None = "norm"
    project_out: str | None = None
    head: str = "lm_head"

    # Within a layer. Matrices in a tuple are stacked, unless the checkpoint has done that already.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    output: str = "self_attn.o_proj"
    output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    down_norm: str | None = None

    def as_in(self, tensor_names: Container[str]) -> "Names":
        """With the prefix that this checkpoint uses."""
        for prefix in (self.prefix, *self.other_prefixes):
            if f"{prefix}{self.embedding}.weight" in tensor_names:
                beside = prefix.removesuffix("model.") + self.head
                head = beside if f"{beside}.weight" in tensor_names else self.head
                return replace(self, prefix=prefix, head=head)
        return self


LLAMA = Names()
QWEN3 = Names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
PHI3 = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
GEMMA2 = Names(
    output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    down_norm="post_feedforward_layernorm",
)
GEMMA3 = replace(
    GEMMA2,
    other_prefixes=("", "language_model.model.", "model.language_model."),
    query_norm=QWEN3.query_norm,
    key_norm=QWEN3.key_norm,
)
OPT = Names(
    prefix="model.decoder.",
    other_prefixes=("decoder.",),
    positions="embed_positions",
    final_norm="final_layer_norm",
    attention_norm="self_attn_layer_norm",
    output="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
)
GPT2 = Names(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
)

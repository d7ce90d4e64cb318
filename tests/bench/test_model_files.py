import json

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.cache import cached
from benchmarks.checkpoints import write_random_weights
from benchmarks.gguf_export import file_footprint, gguf_file
from benchmarks.models import footprint, read_config
from treadle import TreadleError

SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "tie_word_embeddings": False,
}


@pytest.mark.parametrize(("weight_format", "body"), [("sym_int4", "Q4_0"), ("sym_int8", "Q8_0")])
def test_gguf_holds_the_checkpoints_weights_in_the_bytes_counted(tmp_path, weight_format, body):
    source = tmp_path / "tiny"
    source.mkdir()
    write_random_weights(SHAPE, source)
    bpe = {"vocab": {f"w{i}": i for i in range(300)}, "merges": [["w", "1"]]}
    (source / "tokenizer.json").write_text(json.dumps({"model": bpe, "added_tokens": []}))
    (source / "tokenizer_config.json").write_text(json.dumps({"chat_template": "hello"}))
    model, loading = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True)
    assert not any(loading.values())

    tensors = gguf.GGUFReader(path := gguf_file(source, weight_format, tmp_path)).tensors
    matrices = {tensor.name: tensor for tensor in tensors if len(tensor.shape) == 2}
    for name, tensor in matrices.items():
        assert tensor.tensor_type.name == (body if name.startswith("blk.") else "Q8_0")
    counted = footprint(read_config(source), weight_format).weight_bytes
    assert sum(tensor.n_bytes for tensor in matrices.values()) == counted
    sizes, embedding = file_footprint(source, path), matrices["token_embd.weight"].n_bytes
    assert sizes.weight_bytes == counted + 4 * sum(
        p.numel() for p in model.parameters() if p.ndim == 1
    )
    assert sizes.weight_bytes_per_token == sizes.weight_bytes - embedding
    up = matrices["blk.1.ffn_up.weight"]
    values = torch.from_numpy(gguf.dequantize(up.data, up.tensor_type))
    original = model.model.layers[1].mlp.up_proj.weight.float()
    assert (values - original).norm() < 0.1 * original.norm()


def test_q4_k_m_says_how_to_get_its_quantizer(tmp_path):
    with pytest.raises(TreadleError, match=r"llama-quantize: run benchmarks\.build_llama"):
        gguf_file(tmp_path / "tiny", "q4_k_m", tmp_path)


def test_an_interrupted_file_is_made_again_and_a_whole_one_is_not(tmp_path):
    def interrupted(path):
        path.mkdir()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        cached(tmp_path / "model", interrupted)
    cached(tmp_path / "model", lambda path: path.write_text("whole"))
    assert cached(tmp_path / "model", interrupted).read_text() == "whole"

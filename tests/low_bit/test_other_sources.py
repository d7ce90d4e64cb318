"""A model that is already quantized is saved with its own codes."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from tests.files.test_packed import GPTQ, save_packed
from tests.support.weight_files import assert_same_logprobs, random_model, save_gguf
from treadle import TreadleError


def test_gptq_with_act_order(treadle, tmp_path):
    (source := tmp_path / "gptq").mkdir()
    model = save_packed(source, GPTQ, shuffled=True)
    treadle("quantize", source, "--load-in-low-bit=auto", "--output", tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    # The embedding and the head are floats there, which auto rounds as it does when serving.
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        rounded = gguf.quantize(table.weight.detach().numpy(), Kind.Q8_0)
        table.weight.data = torch.tensor(gguf.dequantize(rounded, Kind.Q8_0))
    assert_same_logprobs(tmp_path / "out", model)


def test_gguf_with_mixed_types(treadle, prose, tmp_path):
    def kind_of(name):
        return Kind.Q6_K if "attn_v" in name else Kind.Q5_0 if "attn_k" in name else Kind.Q4_K

    model = random_model("llama", hidden_size=256, intermediate_size=256, num_attention_heads=4)
    save_gguf(path := tmp_path / "model.gguf", model, "llama", kind_of)
    treadle("quantize", path, "--load-in-low-bit=auto", "--output", tmp_path / "out")
    with pytest.raises(TreadleError, match=r"model\.gguf is quantized.*--original"):
        treadle("eval", tmp_path / "out", "--text", prose)
    path.unlink()
    assert_same_logprobs(tmp_path / "out", model)
    assert (tmp_path / "out" / "tokenizer.json").exists()

"""GPTQ, AWQ and compressed-tensors checkpoints, against transformers on the values they encode."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import families, models
from tests.support.weight_files import TOKENS, assert_same_logprobs, random_model
from treadle import LLM, SamplingParams, TreadleError
from treadle.config import EngineConfig
from treadle.models.finding import find_model

GROUP = 64  # so that the last group of a row is short
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}


def compressed(format="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "group_size": GROUP, **weights}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def words(codes, bits, places=range(8)):
    """Packs along the last axis. The i-th field from the bottom takes the code at places[i]."""
    codes = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    packed = sum(codes[..., places[i]] << np.uint32(i * bits) for i in range(32 // bits))
    return torch.from_numpy(packed.view(np.int32))


def matrix(model, name):
    """An expert's is part of a stack in the model, and a tensor of its own in the checkpoint."""
    if not (match := re.fullmatch(r"(.*experts)\.(\d+)\.(\w+)_proj.weight", name)):
        return model.get_parameter(name).data
    experts, index = model.get_submodule(match[1]), int(match[2])
    gate, up = experts.gate_up_proj.data[index].chunk(2)
    return {"gate": gate, "up": up, "down": experts.down_proj.data[index]}[match[3]]


def save_packed(folder, settings, family="qwen2", shuffled=False, model=None, floats=None):
    """Returns the model with the values that the random codes stand for."""
    model, method = model or random_model(family), settings["quant_method"]
    own = (
        settings["config_groups"]["group_0"]["weights"] if "config_groups" in settings else settings
    )
    bits, is_symmetric = own.get("bits", own.get("num_bits")), own.get("sym", own.get("symmetric"))
    model.save_pretrained(folder)
    models.byte_tokenizer().save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("proj.weight", "attn.weight"))]:
        if name == floats:
            continue
        del tensors[name]
        weight = matrix(model, name)
        weight = weight.T if family == "gpt2" else weight
        rows, columns = weight.shape
        groups = torch.arange(columns) // (GROUP if own["group_size"] == GROUP else columns)
        if shuffled:  # q and k share an order, and v has its own
            seed = torch.Generator().manual_seed(len(name.replace("v_proj", "")))
            groups = groups[torch.randperm(columns, generator=seed)]
        shape = rows, int(groups.max()) + 1
        codes = torch.randint(2**bits, (rows, columns))
        zeros = torch.full(shape, 2 ** (bits - 1)) if is_symmetric else torch.randint(16, shape)
        # Few enough digits that zero * scale is a float16 too.
        scales = (torch.randint(32, 64, shape) / 2 ** (7 + bits)).half()
        weight.copy_((codes - zeros[:, groups]) * scales[:, groups].float())
        if method == "gptq":
            less = 0 if "checkpoint_format" in settings else words(torch.ones(1, 32 // bits), bits)
            stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - less}
            stored |= {"scales": scales.T, "g_idx": groups.int()}
        elif method == "awq":
            places = [0, 2, 4, 6, 1, 3, 5, 7]
            stored = {"qweight": words(codes.T, 4, places), "qzeros": words(zeros.T, 4, places)}
            stored |= {"scales": scales.T}
        elif settings["format"] == "int-quantized":
            stored = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales.bfloat16()}
        else:
            stored = {"weight_packed": words(codes, bits), "weight_scale": scales}
            stored |= {"weight_shape": torch.tensor([rows, columns])}
            stored |= {} if is_symmetric else {"weight_zero_point": words(zeros.T, bits).T}
            stored |= {"weight_g_idx": groups.int()} if shuffled else {}
        tensors |= {name.removesuffix("weight") + k: v.contiguous() for k, v in stored.items()}
    safetensors.torch.save_file({k: v.clone() for k, v in tensors.items()}, folder / "packed")
    (folder / "packed").replace(folder / "model.safetensors")
    models.edit_json(folder / "config.json", quantization_config=settings)
    return model


CASES = {
    "gptq": (GPTQ, "sym_int4", {}),
    "gptq, gpt2": (GPTQ, "sym_int4", {"family": "gpt2"}),
    "gptq, act-order with zeros": ({**GPTQ, "sym": False}, "asym_int4", {"shuffled": True}),
    "gptq, second format": (
        {**GPTQ, "sym": False, "checkpoint_format": "gptq_v2"},
        "asym_int4",
        {},
    ),
    "gptq, int8 by rows": ({**GPTQ, "bits": 8, "group_size": -1}, "sym_int8", {}),
    "awq": (AWQ, "asym_int4", {}),
    "compressed, act-order": (compressed(), "sym_int4", {"shuffled": True}),
    "compressed, zeros": (compressed(symmetric=False), "asym_int4", {}),
    "compressed, packed int8": (compressed(num_bits=8), "sym_int8", {}),
    "compressed, int8": (compressed("int-quantized", num_bits=8, group_size=None), "sym_int8", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_codes_are_kept(tmp_path, case):
    settings, format, options = CASES[case]
    model = save_packed(tmp_path, settings, **options)
    formats = assert_same_logprobs(tmp_path, model, load_in_low_bit="fp32")
    assert set(formats.values()) == {format, "fp32"}


def test_a_hybrid_with_experts_keeps_its_codes(tmp_path):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "head_dim": 32}
    model = save_packed(tmp_path, GPTQ, model=families.random_model("qwen3_next", **sizes))
    formats = assert_same_logprobs(tmp_path, model, load_in_low_bit="fp32")
    assert {f for name, f in formats.items() if "expert" in name and "_proj" in name} == {
        "sym_int4"
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffled": True}, "act-order .* not supported for experts"),
        ({"floats": "model.layers.1.mlp.experts.3.up_proj.weight"}, "must share a format"),
    ],
)
def test_experts_that_one_op_cannot_run_are_refused(tmp_path, options, message):
    model = families.random_model("qwen3_moe", moe_intermediate_size=32, head_dim=32)
    with pytest.raises(TreadleError, match=message):
        assert_same_logprobs(tmp_path, save_packed(tmp_path, GPTQ, model=model, **options))


def test_act_order_is_served_by_the_default_backend(tmp_path):
    model = save_packed(tmp_path, GPTQ, shuffled=True)
    llm = LLM(tmp_path, threads=1, quantization="gptq_marlin")
    [reply] = llm.generate(TOKENS, SamplingParams(max_tokens=1, prompt_logprobs=0))
    wanted = models.oracle_logprobs(model, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    got = torch.tensor([score.logprob for score in reply.prompt_logprobs])
    assert (got - wanted).abs().mean() < 0.05


def test_zeros_that_contradict_the_config_are_refused(tmp_path):
    save_packed(tmp_path, {**GPTQ, "checkpoint_format": "gptq_v2"})
    models.edit_json(tmp_path / "config.json", quantization_config=GPTQ)
    with pytest.raises(TreadleError, match=r"q_proj in .*model\.safetensors .* zero points"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("settings", "declared", "message"),
    [
        ({"quant_method": "bitsandbytes"}, None, "quant_method bitsandbytes"),
        ({**GPTQ, "bits": 3}, None, "bits 3"),
        ({**GPTQ, "bits": 8, "sym": False}, None, "8 with zero points"),
        ({**GPTQ, "group_size": 16}, None, "group_size 16"),
        ({**GPTQ, "checkpoint_format": "marlin"}, None, "checkpoint_format marlin"),
        ({**AWQ, "version": "gemv"}, None, "version gemv"),
        (compressed(type="float"), None, "type float"),
        ({**compressed(), "transform_config": {"config_groups": 1}}, None, "transform_config"),
        ({"quant_method": "gptq"}, None, "not valid .*bits"),
        (GPTQ, "awq", "--quantization is awq, and the checkpoint is gptq"),
        (None, "fp8", "--quantization is fp8, and the checkpoint is not.* --load-in-low-bit"),
    ],
)
def test_a_scheme_is_refused_by_name_without_its_weights(
    qwen, tmp_path, settings, declared, message
):
    (tmp_path / "config.json").write_bytes((qwen / "config.json").read_bytes())
    models.edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(TreadleError, match=message):
        find_model(EngineConfig(model=str(tmp_path), quantization=declared))

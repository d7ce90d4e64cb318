"""The layouts in which these families' safetensors come, and the folders that Treadle saves."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from tests.support import backends, families, models
from tests.support.families import SMALL, TOKENS, assert_matches
from treadle import TreadleError
from treadle.backend import Experts
from treadle.checkpoints import safetensors as reader
from treadle.config import EngineConfig
from treadle.contract.assertions import one_torch_thread
from treadle.models.families import check_supported, read_layout
from treadle.models.loading import load_weights, open_checkpoint
from treadle.models.planning import bytes_by_format, format_of, warn_of_unused
from treadle.quantization.convert import save_quantized

WRAPPED = [
    *(("qwen3_5", "qwen3_5"), ("qwen3_5_moe", "qwen3_5_moe"), ("lfm2", "lfm2_vl")),
    *(("ministral3", "mistral3"), ("gemma4", "gemma4"), ("gemma4_unified", "gemma4_unified")),
]
WITH_EXPERTS = [name for name in SMALL if "moe" in name or name in ("mixtral", "qwen3_next")]


def opened(folder):
    checkpoint = open_checkpoint(folder)
    layout = read_layout(folder, checkpoint.names)
    warn_of_unused(checkpoint, layout)
    return checkpoint, layout


def with_tensors(folder, target, edit):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(edit(tensors), target / "model.safetensors")
    return target


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.name.startswith("treadle")]


@pytest.mark.parametrize(("name", "wrapper"), WRAPPED)
def test_the_text_model_inside_a_multimodal_one(tmp_path, caplog, name, wrapper):
    model = families.wrapped(name, wrapper)
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, models.oracle_logprobs(model, TOKENS))
    opened(tmp_path)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_stacked_as_transformers_holds_them(tmp_path, caplog, name):
    families.random_model(name).save_pretrained(tmp_path, save_original_format=False)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert any(key.endswith("experts.gate_up_proj") for key in tensors)
    assert_matches(tmp_path, families.logprobs_of(name))
    opened(tmp_path), opened(families.folder_of(name))
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("name", "spare"),
    [("qwen3_5", "mtp.layers.0.mlp.up_proj"), ("gemma4", "model.layers.8.self_attn.k_proj")],
)
def test_tensors_that_published_models_do_not_use_raise_no_warning(tmp_path, caplog, name, spare):
    extra = {f"{spare}.weight": torch.ones(4, 96)}
    opened(with_tensors(families.folder_of(name), tmp_path, lambda tensors: tensors | extra))
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", SMALL)
def test_a_saved_folder_gives_what_the_original_gives_in_that_format(tmp_path, caplog, name):
    folder, kernels = families.folder_of(name), backends.kernels("reference", threads=1)
    with one_torch_thread():
        save_quantized(EngineConfig(model=str(folder), load_in_low_bit="sym_int4"), tmp_path / "a")
        wanted = backends.folder_logprobs(kernels, folder, TOKENS[:9], format="sym_int4")
        got = backends.folder_logprobs(kernels, tmp_path / "a", TOKENS[:9], format="auto")
    assert got.equal(wanted)
    opened(tmp_path / "a")
    assert not warnings_in(caplog)


def test_mxfp4_keeps_its_width_and_its_values_also_when_saved(tmp_path):
    folder, wanted = families.mxfp4_folder()
    assert_matches(folder, wanted)
    save_quantized(EngineConfig(model=str(folder)), saved := tmp_path / "saved")
    both = []
    for path in (folder, saved):
        checkpoint, layout = opened(path)
        assert (
            bytes_by_format(checkpoint, layout.weights, "auto")["mxfp4"] == 42 * 64 * 96 * 17 / 32
        )
        loaded = load_weights(
            checkpoint, layout.weights, "auto", backends.kernels("reference").weights
        )
        both.append([w.dequantize() for w in loaded.values() if getattr(w, "format", 0) == "mxfp4"])
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_an_mxfp4_scale_that_stands_for_nan_stops_the_start(tmp_path):
    def damage(tensors):
        tensors["model.layers.1.mlp.experts.down_proj_scales"][2, 5, 1] = 255
        return tensors

    folder, wanted = families.mxfp4_folder()
    with pytest.raises(TreadleError, match=r"experts\.2\.down_proj\.weight holds NaN"):
        assert_matches(with_tensors(folder, tmp_path, damage), wanted)


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "gpt_oss"])
def test_routers_are_never_quantized(name):
    checkpoint, layout = opened(families.folder_of(name))
    formats = {
        part: format_of(checkpoint, source, "sym_int4")
        for source in layout.weights.values()
        for part in source.parts
        if len(source.shape) == 2
    }
    routers = (".gate.weight", "_expert_gate.weight", "router.weight", "router.proj.weight")
    assert {format for part, format in formats.items() if part.endswith(routers)} == {"fp32"}
    assert {format for part, format in formats.items() if ".experts." in part} == {"sym_int4"}


def test_a_file_is_not_opened_again_for_each_expert(monkeypatch):
    checkpoint, layout = opened(families.folder_of("qwen3_moe"))
    paths, safe_open = [], reader.safe_open
    monkeypatch.setattr(reader, "safe_open", lambda *args: paths.append(args) or safe_open(*args))
    load_weights(checkpoint, layout.weights, "fp32", backends.kernels("reference").weights)
    assert len(paths) == 1


def test_a_real_models_thirty_thousand_experts_each_have_a_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe"}))
    layout = read_layout(tmp_path, ())
    mixtures = [op for op in layout.program.ops if isinstance(op, Experts)]
    assert len({name for op in mixtures for name in op.gates + op.ups + op.downs}) == 40 * 256 * 3
    assert round(sum(source.size for source in layout.weights.values()) / 1e9) == 35


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granitemoe", {"num_local_experts": 8}, "belong together"),
        ("granitemoe", {"intermediate_size": 32}, r"down_proj.* \[96, 40\].* \[96, 32\]"),
        ("gpt_oss", {"intermediate_size": 96}, "does not hold .*experts.0.gate_proj"),
        ("mixtral", {"num_experts_per_tok": 8}, "chooses 8 of 7 experts"),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}, "conv1d.weight .* does not hold"),
        ("qwen3_5", {"linear_num_value_heads": 5}, "linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "no layer of attention"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 4}}}, "'sliding_window'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, name, changes, message):
    shutil.copytree(families.folder_of(name), tmp_path, dirs_exist_ok=True)
    models.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(TreadleError, match=message):
        assert_matches(tmp_path, None)


def test_a_wrapper_around_an_unknown_text_model_is_refused(tmp_path):
    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(TreadleError, match="mistral4 inside mistral3 is not supported"):
        check_supported(tmp_path)


def test_a_config_is_checked_without_importing_torch():
    code = (
        "import sys, pathlib; from treadle.models.families import check_supported;"
        "check_supported(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, families.folder_of("gemma4")], check=True)

"""The rotated formats: their definition, their smoothing, and the backends that lack them."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import backends, families, models
from treadle import TreadleError
from treadle.backend import ALL_FORMATS, Experts
from treadle.backend.weights import MOST_ROTATED_COLUMNS, hadamard
from treadle.checkpoints.quantize import column_scales_for, quantize
from treadle.config import EngineConfig
from treadle.engine.model import load_model
from treadle.engine.smoothing import measure_smoothing
from treadle.models.families import read_layout
from treadle.models.loading import open_checkpoint, read_weight
from treadle.models.planning import format_of
from treadle.quantization.convert import save_quantized
from treadle.quantization.evaluate import evaluate

TOKENS = families.TOKENS[:30]


def config_of(folder, format="rot_int4", **settings):
    return EngineConfig(model=str(folder), load_in_low_bit=format, threads=1, **settings)


def logits_of(folder, format="rot_int4", **settings):
    model = load_model(config_of(folder, format, max_model_len=64, **settings), folder)
    return backends.all_logits(model, TOKENS)


def test_the_rotation_is_sylvesters_matrix_in_blocks():
    """Saved folders depend on it."""

    def sylvester(size):
        two = torch.tensor([[1.0, 1], [1, -1]])
        return torch.kron(two, sylvester(size // 2)) if size > 1 else torch.ones(1, 1)

    sizes = (512, 512, 256, 32, 8, 1)
    assert hadamard(torch.eye(sum(sizes))).equal(torch.block_diag(*map(sylvester, sizes)))


# A normal distribution's least error at 4 bits is 0.0095 of its variance, and a bit quarters it.
@pytest.mark.parametrize(
    ("format", "most"), [("rot_int4", 0.0105), ("rot_int6", 0.0012), ("rot_int8", 8e-5)]
)
def test_heavy_tails_round_as_well_as_a_normal_distribution(format, most):
    torch.manual_seed(0)
    values, smoothing = torch.randn(200, 1536) ** 3, torch.rand(1536).mul(4).exp()
    weight = quantize(values / smoothing, format, column_scales_for(smoothing))
    assert (weight.dequantize() * smoothing - values).square().sum() < most * values.square().sum()
    assert not quantize(torch.zeros(2, 75), format).dequantize().any()


@pytest.mark.parametrize("name", families.SMALL)
def test_every_family_is_smoothed_saved_and_calibrated(name, prose, tmp_path):
    folder = families.folder_of(name)
    save_quantized(config_of(folder), saved := tmp_path / "saved")
    assert logits_of(saved, "auto").equal(logits_of(folder))

    save_quantized(config_of(folder), calibrated := tmp_path / "calibrated", prose)
    plain, better = (evaluate(config_of(f, "auto"), prose, None, 200) for f in (saved, calibrated))
    assert better.quality.kl_divergence < 0.85 * plain.quality.kl_divergence

    checkpoint = open_checkpoint(saved)
    layout = read_layout(saved, checkpoint.names)
    for source in (source for source in layout.weights.values() if len(source.shape) == 2):
        wanted = "fp32" if source.is_router else "rot_int6" if source.is_vocabulary else "rot_int4"
        assert format_of(checkpoint, source, "auto") == wanted
    for op in (op for op in layout.program.ops if isinstance(op, Experts)):
        weights = (read_weight(checkpoint, layout.weights[n], "auto") for n in (*op.gates, *op.ups))
        assert len(torch.cat([weight.column_scales for weight in weights]).unique(dim=0)) == 1


def test_smoothing_undoes_what_loud_inputs_do(original, tmp_path):
    """The model is the same function, with some of its norms' gains moved out of the matrices."""
    tensors = load_file(original / "model.safetensors")
    loudness = torch.where(torch.arange(96) % 12 == 0, 30.0, 1.0)
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor *= loudness
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            tensor /= loudness if tensor.dim() == 2 else 1
    loud = models.save_model(tmp_path, "qwen2", intermediate_size=168, tie_word_embeddings=True)
    save_file(tensors, loud / "model.safetensors")
    exact = logits_of(original, "fp32").log_softmax(dim=1)

    def divergence(logits):
        return (exact.exp() * (exact - logits.log_softmax(dim=1))).sum(dim=1).mean()

    native = backends.kernels("cpu_native", threads=1)
    unsmoothed = backends.folder_logprobs(native, loud, TOKENS, format="rot_int4")
    assert divergence(logits_of(loud)) < 1.5 * divergence(logits_of(original))
    assert divergence(logits_of(loud)) < divergence(unsmoothed) / 4


def test_the_weights_do_not_depend_on_the_number_of_threads(tmp_path):
    folder = models.save_model(tmp_path, "qwen2", intermediate_size=2100, num_hidden_layers=1)
    checkpoint = open_checkpoint(folder)
    layout, results = read_layout(folder, checkpoint.names), []
    matrices = [source for source in layout.weights.values() if len(source.shape) == 2]
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            smoothing = measure_smoothing(checkpoint, layout, [models.random_tokens(200)])
            results.append(
                [read_weight(checkpoint, s, "rot_int4", smoothing).tensors for s in matrices]
            )
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_backend_that_lacks_them_is_given_sym_int8(original, version_one, caplog):
    got = logits_of(original, backend=version_one).log_softmax(dim=1)
    wanted = logits_of(original, backend="reference").log_softmax(dim=1)
    assert (wanted.exp() * (wanted - got)).sum(dim=1).mean() < 0.003
    assert "This device lacks rot_int4" in caplog.text


def test_parts_that_are_smoothed_differently_are_refused(original, tmp_path):
    save_quantized(config_of(original), saved := tmp_path / "saved")
    tensors = load_file(shard := saved / "treadle-00001.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight.column_scales"] *= 2
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, shard)
    with pytest.raises(TreadleError, match=r"up_proj.weight is not smoothed as \S+gate_proj"):
        logits_of(saved, "auto")


@pytest.mark.parametrize("format", [f for f, traits in ALL_FORMATS.items() if traits.is_rotated])
def test_a_row_too_wide_for_an_int32_is_refused(format):
    weight = quantize(torch.ones(1, MOST_ROTATED_COLUMNS + 1), format)
    with pytest.raises(ValueError, match="at most 65536"):
        backends.kernels("cpu_native", threads=1).weights.load(weight)


def test_a_model_too_wide_is_told_what_to_use(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = models.save_model(
        tmp_path, "qwen2", **sizes, intermediate_size=MOST_ROTATED_COLUMNS + 1
    )
    with pytest.raises(TreadleError, match=r"down_proj.weight has 65537 columns.*sym_int8"):
        load_model(replace(config_of(folder), load_in_low_bit="rot_int8"), folder)

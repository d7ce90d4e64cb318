import json
from pydoc_data.topics import topics

import pytest
import torch

from treadle import TreadleError
from treadle.backend import WEIGHT_FORMATS
from treadle.checkpoints.quantize import quantize
from treadle.models.loading import open_checkpoint
from treadle.quantization.gptq import InputMoments, round_for_outputs


def rounded(values, inputs, original, format):
    moments = InputMoments(values.shape[1])
    moments.add(inputs, original)
    return round_for_outputs(values, moments, format)


@pytest.mark.parametrize("format", ["sym_int4", "asym_int4", "nf4", "sym_int8"])
def test_outputs_err_far_less_on_inputs_not_seen(format):
    torch.manual_seed(0)
    values, mixing = torch.randn(48, 150), torch.randn(20, 150) * torch.rand(150)
    seen, unseen = (torch.randn(2, 600, 20) @ mixing + 0.3 * torch.randn(2, 600, 150)).unbind()
    seen[:, 7] = unseen[:, 7] = values[5] = 0
    got, plain = rounded(values, seen, seen, format), quantize(values, format)

    def error(weight):
        return (unseen @ (weight.dequantize() - values).T).square().mean()

    assert error(got) < 0.4 * error(plain)
    assert {k: (t.shape, t.dtype) for k, t in got.tensors.items()} == {
        k: (t.shape, t.dtype) for k, t in plain.tensors.items()
    }
    traits = WEIGHT_FORMATS[format]
    assert (
        traits.least <= int(got.codes.min()) <= int(got.codes.max()) < traits.least + 2**traits.bits
    )


def test_the_errors_of_earlier_layers_are_made_up_for():
    torch.manual_seed(0)
    values, original = torch.randn(32, 64), torch.randn(2000, 64)
    drifted = original @ (torch.eye(64) + 0.03 * torch.randn(64, 64))

    def error(target):
        weight = rounded(values, drifted, target, "sym_int8")
        return (drifted @ weight.dequantize().T - original @ values.T).square().mean()

    assert error(original) < 0.5 * error(drifted)


def test_inputs_that_are_all_zero_leave_plain_rounding():
    values, inputs = torch.randn(4, 32), torch.zeros(9, 32)
    got = rounded(values, inputs, inputs, "sym_int4")
    assert torch.equal(got.dequantize(), quantize(values, "sym_int4").dequantize())


def test_a_calibrated_model_is_plain_int4_and_closer_on_other_text(
    treadle, original, prose, tmp_path, capsys
):
    (tmp_path / "text").write_text(topics["import"] + topics["types"])
    flags = "--calibration", tmp_path / "text", "--calibration-tokens", "4K"
    treadle(
        "quantize", original, "--load-in-low-bit=sym_int4", "--output", tmp_path / "out", *flags
    )
    assert json.loads((tmp_path / "out/treadle.json").read_text())["calibration_tokens"] == 4096
    checkpoint = open_checkpoint(tmp_path / "out")
    assert not any(checkpoint.stored(name).order for name in checkpoint.names)

    def evaluate(*arguments):
        capsys.readouterr()
        treadle("eval", *arguments, "--text", prose, "--json")
        return json.loads(capsys.readouterr().out)

    calibrated, plain = evaluate(tmp_path / "out"), evaluate(original, "--load-in-low-bit=sym_int4")
    assert calibrated["weight_bytes"] == plain["weight_bytes"]
    assert calibrated["original_perplexity"] == plain["original_perplexity"]
    assert calibrated["kl_divergence"] < 0.65 * plain["kl_divergence"]


@pytest.mark.parametrize(
    ("format", "content", "message"),
    [
        ("fp8", b"Some text.", "does not apply to fp8_e5m2"),
        ("sym_int4", b" \n", "is empty"),
        ("sym_int4", b"a", "fewer than two tokens"),
        ("sym_int4", b"\x89PNG\xff", "in UTF-8"),
    ],
)
def test_bad_requests_are_refused(treadle, original, tmp_path, format, content, message):
    (tmp_path / "text").write_bytes(content)
    flags = "--calibration", tmp_path / "text", "--output", tmp_path / "out"
    with pytest.raises(TreadleError, match=message):
        treadle("quantize", original, "--load-in-low-bit", format, *flags)
    assert not (tmp_path / "out").exists()

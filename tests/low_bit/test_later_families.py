"""Quantizing, calibrating and evaluating models with experts, recurrent layers or shared caches."""

from dataclasses import replace

import pytest
import torch

from tests.support import backends, families, models
from treadle.config import FORMATS, EngineConfig
from treadle.models.families import read_layout
from treadle.models.loading import open_checkpoint
from treadle.models.planning import format_of
from treadle.quantization.convert import save_quantized
from treadle.quantization.evaluate import evaluate

TOKENS = families.TOKENS[:30]


@pytest.fixture(scope="module")
def native():
    return backends.kernels("cpu_native", threads=1)


def config_of(name, format):
    return EngineConfig(model=str(families.folder_of(name)), load_in_low_bit=format, threads=1)


@pytest.mark.parametrize("name", families.SMALL)
def test_every_format_is_saved_as_it_is_loaded(native, name, tmp_path):
    # All are loaded, and each family saves another one.
    saved = FORMATS[list(families.SMALL).index(name) % len(FORMATS)]
    wanted, divergences = families.logprobs_of(name)[: len(TOKENS)], {}
    for format in FORMATS:
        got = backends.folder_logprobs(native, families.folder_of(name), TOKENS, format=format)
        divergences[format] = float((wanted.exp() * (wanted - got)).sum(dim=1).mean())
        if format == saved:
            save_quantized(config_of(name, format), tmp_path / "saved")
            again = backends.folder_logprobs(native, tmp_path / "saved", TOKENS, format="auto")
            assert torch.equal(again, got)
    unrelated = float((wanted.exp() * (wanted - wanted.roll(1, dims=0))).sum(dim=1).mean())
    assert max(divergences.values()) < unrelated / 3, divergences
    assert max(divergences[format] for format in ("sym_int8", "fp16", "bf16")) < unrelated / 50


@pytest.mark.parametrize("name", families.SMALL)
def test_calibration_helps_and_the_original_is_run_as_transformers_runs_it(name, prose, tmp_path):
    config = config_of(name, "sym_int4")
    save_quantized(config, saved := tmp_path / "saved", prose)
    plain = evaluate(config, prose, None, 200).quality
    calibrated = evaluate(replace(config, model=str(saved)), prose, None, 200).quality
    assert calibrated.kl_divergence < 0.8 * plain.kl_divergence

    tokens = models.byte_tokenizer().encode(models.PROSE)[:200]
    wanted = models.oracle_logprobs(families.random_model(name), tokens)
    surprise = torch.nn.functional.nll_loss(wanted[:-1], torch.tensor(tokens[1:]))
    assert plain.original_perplexity == pytest.approx(float(surprise.exp()), rel=1e-4)

    checkpoint = open_checkpoint(saved)
    for source in read_layout(saved, checkpoint.names).weights.values():
        assert not source.is_router or format_of(checkpoint, source, "auto") == "fp32"

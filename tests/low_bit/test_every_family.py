"""Tied heads, transposed matrices, shifted norms and projected embeddings all survive saving."""

from dataclasses import replace

import pytest
import torch

from tests.support import models
from treadle.config import EngineConfig
from treadle.contract.assertions import one_torch_thread
from treadle.quantization.convert import save_quantized
from treadle.quantization.evaluate import backend_predictor, evaluate

FAMILIES = {
    "gemma2": {"head_dim": 32, "sliding_window": 20, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 32, "sliding_window": 20},
    "gpt2": {},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 64},
    "phi3": {},
}


@pytest.fixture(params=FAMILIES)
def config(request, tmp_path):
    folder = models.save_model(tmp_path / "original", request.param, **FAMILIES[request.param])
    with one_torch_thread():
        yield EngineConfig(model=str(folder), load_in_low_bit="sym_int4", threads=1)


@pytest.mark.parametrize("format", ["sym_int4", "bf16"])
def test_a_saved_folder_gives_the_same_logits(config, tmp_path, format):
    config, tokens = replace(config, load_in_low_bit=format), models.random_tokens(40)
    save_quantized(config, tmp_path / "saved")
    got = backend_predictor(replace(config, load_in_low_bit="auto"), tmp_path / "saved", 40)(tokens)
    assert torch.equal(got, backend_predictor(config, tmp_path / "original", 40)(tokens))


def test_calibration_helps_and_the_original_is_run_as_transformers_runs_it(config, prose, tmp_path):
    save_quantized(config, tmp_path / "saved", prose)
    plain = evaluate(config, prose, None, 200).quality
    calibrated = evaluate(replace(config, model=str(tmp_path / "saved")), prose, None, 200).quality
    assert calibrated.kl_divergence < 0.65 * plain.kl_divergence

    tokens = models.byte_tokenizer().encode(models.PROSE)[:200]
    wanted = models.oracle_logprobs(models.load_oracle(config.model), tokens)
    surprise = torch.nn.functional.nll_loss(wanted[:-1], torch.tensor(tokens[1:]))
    assert plain.original_perplexity == pytest.approx(float(surprise.exp()), rel=1e-4)

"""--hf-overrides, against transformers with the changed settings."""

import pytest
import transformers

from tests.support import models
from tests.support.weight_files import assert_same_logprobs, random_model, save_gguf
from treadle import LLM, SamplingParams, TreadleError
from treadle.checkpoints.folder import read_config, read_json
from treadle.config import EngineConfig
from treadle.models.finding import find_model

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default"}


def oracle_like(model, **settings):
    config = models.small_config(model.config.model_type, **settings)
    oracle = transformers.AutoModelForCausalLM.from_config(config).eval()
    oracle.load_state_dict(model.state_dict())
    return oracle


def found(folder, **overrides):
    return find_model(EngineConfig(model=str(folder), hf_overrides=overrides))


@pytest.mark.parametrize("is_old_file", [False, True])
@pytest.mark.parametrize(
    ("overrides", "rotary"),
    [
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_scaling": YARN | {"rope_theta": 90}}, YARN | {"rope_theta": 90.0}),
        ({"rope_scaling": None}, PLAIN | {"rope_theta": 500.0}),
        ({"rope_theta": 90}, LINEAR | {"rope_theta": 90.0}),
    ],
)
def test_rotary_settings_hold_in_either_spelling(tmp_path, is_old_file, overrides, rotary):
    models.save_model(tmp_path, "qwen2", rope_parameters=LINEAR | {"rope_theta": 500.0})
    oracle = oracle_like(models.load_oracle(tmp_path), rope_parameters=rotary)
    if is_old_file:
        old = {"rope_parameters": None, "rope_scaling": LINEAR, "rope_theta": 500.0}
        models.edit_json(tmp_path / "config.json", **old)
    before = (tmp_path / "config.json").read_bytes()
    assert_same_logprobs(tmp_path, oracle, hf_overrides=overrides, load_in_low_bit="fp32")
    assert (tmp_path / "config.json").read_bytes() == before


def test_a_gguf_files_settings_are_overridden_too(tmp_path):
    path = save_gguf(tmp_path / "m.gguf", model := random_model("llama"), "llama")
    oracle = oracle_like(model, rms_norm_eps=0.01)
    assert_same_logprobs(path, oracle, hf_overrides={"rms_norm_eps": 0.01})


def test_the_context_and_the_tokenizer_follow(qwen):
    llm = LLM(qwen, hf_overrides={"max_position_embeddings": 2048})
    [reply] = llm.generate("a" * 1500, SamplingParams(max_tokens=1))
    assert len(reply.prompt_token_ids) == 1500


def test_what_is_refused_follows_the_overrides(tmp_path):
    models.save_model(tmp_path, "qwen2")
    with pytest.raises(TreadleError, match="is_causal"):
        found(tmp_path, is_causal=False)
    models.edit_json(tmp_path / "config.json", architectures=["MyModel"])
    assert read_config(found(tmp_path, architectures=["Qwen2ForCausalLM"])).model_type == "qwen2"


def test_a_nested_config_is_merged_and_no_override_is_quietly_lost(tmp_path):
    transformers.Gemma3Config(text_config={"sliding_window": 8}).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    wanted = read_json(tmp_path / "config.json")["text_config"]
    wanted["rope_parameters"]["full_attention"] |= LINEAR
    changes = {"head_dim": 4, "rope_parameters": {"full_attention": LINEAR}}
    got = read_config(found(tmp_path, text_config=changes)).text_config
    assert (got.head_dim, got.sliding_window) == (4, 8)
    assert got.rope_parameters == wanted["rope_parameters"]
    with pytest.raises(TreadleError, match=r"--hf-overrides\.text_config\.head_dim"):
        found(tmp_path, head_dim=4)
    with pytest.raises(TreadleError, match="for each type of layer"):
        found(tmp_path, text_config={"rope_theta": 5})

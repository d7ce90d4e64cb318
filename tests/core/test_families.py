"""Every family and rotary scaling, on every backend, against transformers in float32."""

import json
import logging
from functools import cache
from importlib.util import find_spec

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import backends, models
from treadle import LLM, SamplingParams, TreadleError
from treadle.contract.assertions import one_torch_thread
from treadle.models.families import read_layout

TOKENS = models.random_tokens(150)  # past every window, and every original context
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
LONGROPE = {
    "partial_rotary_factor": 0.75,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
        "long_factor": [1.0, 2.0, 3.0, 5.0, 9.0, 16.0],
    },
    **ORIGINAL,
}
GEMMA = {"head_dim": 32, "sliding_window": 20, "query_pre_attn_scalar": 24}
GEMMA3 = {
    **GEMMA,
    "sliding_window_pattern": 2,
    "rope_theta": 5e4,
    "rope_local_base_freq": 300.0,
    "rope_scaling": LINEAR,
}

# The settings are in the old layout. Saving them writes the current one.
FAMILIES = {
    "llama, tied": ("llama", {"tie_word_embeddings": True, "head_dim": 32}),
    "qwen2 with a window": ("qwen2", {**SLIDING, "rope_theta": 1e6}),
    "qwen3 with yarn": ("qwen3", {"head_dim": 32, "rope_scaling": YARN}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "phi3 with partial longrope": ("phi3", {**LONGROPE, "sliding_window": 90}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "opt": ("opt", {}),
    "opt, norms last": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "gpt2": ("gpt2", {}),
}
# These differ only in the program's numbers, so one backend is enough.
VARIANTS = {
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_scaling": {**LLAMA3, **ORIGINAL}, "rope_theta": 5e5}),
    "yarn by mscale": (
        "qwen2",
        {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}},
    ),
    "yarn by betas": (
        "mistral",
        {"rope_scaling": {**YARN, "beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 0.8}},
    ),
    "longrope with one set of factors": (
        "llama",
        {
            "rope_scaling": {
                "rope_type": "longrope",
                "attention_factor": 1.0,
                **dict.fromkeys(("short_factor", "long_factor"), [1.0, 2.0] * 4),
                **ORIGINAL,
            }
        },
    ),
    "llama with gelu": ("llama", {"hidden_act": "gelu"}),
    "qwen3 with biases": ("qwen3", {**SLIDING, "head_dim": 16, "attention_bias": True}),
    "phi3": ("phi3", {}),
    "gemma2, untied": ("gemma2", {**GEMMA, "tie_word_embeddings": False, "attention_bias": True}),
    "opt, bare": (
        "opt",
        {"enable_bias": False, "_remove_final_layer_norm": True, "tie_word_embeddings": False},
    ),
    "gpt2, scaled by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu_fast"}),
}
ALL = FAMILIES | VARIANTS
opened = cache(backends.kernels)


@pytest.fixture(autouse=True)
def _one_thread():
    with one_torch_thread():
        yield


@pytest.fixture(params=["reference", "cpu_native", "openvino"])
def backend(request):
    if request.param == "openvino" and not find_spec("openvino"):
        pytest.skip("openvino is not installed")
    return request.param


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        family, settings = ALL[name]
        folder = models.save_model(tmp_path_factory.mktemp("model"), family, **settings)
        return folder, models.oracle_logprobs(models.load_oracle(folder), TOKENS)

    return saved


def assert_matches(folder, wanted, backend="reference", max_model_len=1024):
    kernels = opened(backend, threads=2, dtype="float32")
    got = backends.folder_logprobs(kernels, folder, TOKENS[: len(wanted)], max_model_len)
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_on_each_backend(saved, name, backend):
    assert_matches(*saved(name), backend)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant(saved, name):
    assert_matches(*saved(name))


def rewritten(folder, target, config=None, rename=lambda name: name):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {rename(name): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, target / "model.safetensors")
    text = json.dumps(config) if config else (folder / "config.json").read_text()
    (target / "config.json").write_text(text)
    return target


@pytest.mark.parametrize("name", [name for name in ALL if "rope_scaling" in ALL[name][1]])
def test_rotary_scaling_in_the_old_layout(saved, tmp_path, name):
    folder, wanted = saved(name)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    config.pop("layer_types", None)
    assert_matches(rewritten(folder, tmp_path, config | ALL[name][1]), wanted)


@pytest.mark.parametrize(("name", "prefix"), [("gpt2", "transformer."), ("opt", "model.")])
def test_names_without_their_prefix(saved, tmp_path, name, prefix):
    folder, wanted = saved(name)
    assert_matches(rewritten(folder, tmp_path, rename=lambda n: n.removeprefix(prefix)), wanted)


def test_the_text_half_of_a_multimodal_gemma3(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=models.small_config("gemma3_text", **GEMMA3).to_dict(),
        vision_config={**sizes, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = models.randomized(transformers.Gemma3ForConditionalGeneration(config)).eval()
    model.save_pretrained(folder := tmp_path / "saved")
    wanted = models.oracle_logprobs(model, TOKENS)
    assert_matches(folder, wanted)

    def in_the_other_layout(name):
        first, second = "language_model.model.", "model.language_model."
        return name.replace(first, second) if first in name else name.replace(second, first)

    assert_matches(rewritten(folder, tmp_path, rename=in_the_other_layout), wanted)


def test_longrope_keeps_to_its_original_context_unless_asked(saved, caplog):
    folder, _ = saved("phi3 with partial longrope")
    with caplog.at_level(logging.INFO, "treadle"):
        assert [read_layout(folder, (), n).context for n in (None, 64)] == [64, 64]
        assert "up to 1024" in caplog.text
        assert read_layout(folder, (), 65).context == 1024
        assert "long factors for every request" in caplog.text
    wanted = models.oracle_logprobs(models.load_oracle(folder), TOKENS[:64])
    assert_matches(folder, wanted, max_model_len=None)


def test_max_model_len_reaches_longrope(saved):
    folder, wanted = saved("phi3 with partial longrope")
    llm = LLM(folder, load_in_low_bit="fp32", dtype="float32", max_model_len=200)
    [reply] = llm.generate(TOKENS, SamplingParams(max_tokens=1, prompt_logprobs=0))
    got = [score.logprob for score in reply.prompt_logprobs]
    assert got == pytest.approx(wanted[range(149), TOKENS[1:]].tolist(), abs=2e-4)


def test_longrope_with_one_set_of_factors_has_its_whole_context(saved):
    assert read_layout(saved("longrope with one set of factors")[0], ()).context == 1024


def test_yarn_lengthens_the_stated_context(tmp_path):
    config = models.small_config("qwen2", max_position_embeddings=64, rope_scaling=YARN)
    config.save_pretrained(tmp_path)
    assert read_layout(tmp_path, ()).context == 256


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "scaling, 'dynamic'"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "factor without a rope_type"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0.0}}, "not valid"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor, 0.5"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act, 'relu2'"),
        ("llama", {"is_causal": False}, "is_causal, False"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 0}, "not valid"),
        ("mistral", {"rope_scaling": {**YARN, "llama_4_scaling_beta": 0.1}}, "llama_4_scaling_b"),
        ("mistral", {"sliding_window": 0}, "sliding_window, 0"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "'chunked_att"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation, 'mish'"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ("opt", {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}, "GPT2ForTokenClassification"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, **changes}))
    with pytest.raises(TreadleError, match=message):
        read_layout(tmp_path, ())


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A Qwen2 whose MLP and residual stream run far past float16's largest value."""
    torch.manual_seed(0)
    model = models.randomized(transformers.Qwen2ForCausalLM(models.small_config("qwen2"))).eval()
    mlp, peaks = model.model.layers[0].mlp, []
    mlp.up_proj.weight.data *= 3e4
    mlp.down_proj.register_forward_hook(lambda _, x, y: peaks.extend([x[0].max(), y.max()]))
    wanted = models.oracle_logprobs(model, TOKENS)
    assert min(peaks) > 4 * 65504
    model.save_pretrained(folder := tmp_path_factory.mktemp("loud"))
    return folder, wanted


@pytest.mark.parametrize("format", ["fp16", "sym_int8"])
def test_float16_does_not_overflow_on_large_activations(loud, backend, format):
    folder, wanted = loud
    kernels = opened(backend, threads=2, dtype="float16")
    got = backends.folder_logprobs(kernels, folder, TOKENS, format=format, cache_dtype="float16")
    assert (wanted.exp() * (wanted - got)).sum(dim=-1).mean() < 0.003

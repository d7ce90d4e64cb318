"""Folders as they arrive from hubs, fine-tuning runs and Windows editors."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import models
from tests.support.weight_files import assert_same_logprobs, random_model
from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.models.families import read_layout
from treadle.models.finding import find_model
from treadle.models.loading import open_checkpoint
from treadle.models.planning import warn_of_unused
from treadle.text.defaults import Defaults, read_defaults
from treadle.text.loading import open_tokenizer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def copy(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "copy")


@pytest.fixture(scope="module")
def oracle(qwen):
    return models.load_oracle(qwen)


def opened(model, **settings):
    config = EngineConfig(model=str(model), **settings)
    folder = find_model(config)
    read_layout(folder, open_checkpoint(folder, config.load_format).names)
    return open_tokenizer(config, folder)


def chat_text(tokenizer):
    return b"".join(map(tokenizer.token_bytes, tokenizer.encode_chat(CHAT))).decode()


def as_bin(folder, tensors, **options):
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin", **options)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file_with_a_tied_head(tmp_path, zipped):
    (model := random_model("opt")).save_pretrained(tmp_path)
    as_bin(tmp_path, model.state_dict(), _use_new_zipfile_serialization=zipped)
    torch.save(EngineConfig(model=""), tmp_path / "training_args.bin")
    assert "lm_head.weight" not in assert_same_logprobs(tmp_path, model, load_in_low_bit="fp32")


def test_bin_shards_from_a_compiled_model_and_load_format(copy, oracle):
    tensors = [(f"module._orig_mod.{name}", t) for name, t in oracle.state_dict().items()]
    for i in range(2):
        torch.save(dict(tensors[i::2]), copy / f"pytorch_model-0000{i + 1}-of-00002.bin")
    (copy / "model.safetensors").write_text(POINTER)
    assert_same_logprobs(copy, oracle, load_in_low_bit="fp32", load_format="pt")


def test_code_in_a_bin_file_never_runs(copy):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(copy / "ran"),)

    as_bin(copy, {"weight": Payload()})
    with pytest.raises(TreadleError, match=r"pytorch_model\.bin .* could run code"):
        opened(copy)
    assert not (copy / "ran").exists()


def test_a_lone_file_of_another_name_beside_a_stale_index(copy, oracle):
    (copy / "model.safetensors").rename(copy / "merged.safetensors")
    (copy / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    assert_same_logprobs(copy, oracle, load_in_low_bit="fp32")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors(copy, qwen, encoding):
    for path in [*copy.glob("*.json"), *copy.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert opened(copy).encode_chat(CHAT) == opened(qwen).encode_chat(CHAT)
    assert read_defaults(copy, None) == read_defaults(qwen, None)


def test_numbers_may_be_written_either_way(copy, oracle):
    settings = json.loads((copy / "config.json").read_text(), parse_int=float)
    (copy / "config.json").write_text(json.dumps({**settings, "initializer_range": 1}))
    assert_same_logprobs(copy, oracle, load_in_low_bit="fp32")
    models.edit_json(copy / "generation_config.json", top_k=20.0, eos_token_id=[3.0])
    assert read_defaults(copy, 4) == Defaults(end_tokens=frozenset({3, 4}), top_k=20)


def test_generation_config_chooses_the_sampling_but_keeps_the_end_tokens(copy, qwen):
    models.edit_json(copy / "generation_config.json", temperature=0.5, eos_token_id=3)
    assert read_defaults(copy, None, "vllm") == Defaults(end_tokens=frozenset({3}))
    wanted = Defaults(end_tokens=frozenset({3, models.END}), temperature=0.5)
    assert read_defaults(qwen, None, str(copy)) == wanted
    with pytest.raises(TreadleError, match=r"no nowhere/generation_config\.json"):
        read_defaults(qwen, None, "nowhere")


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin"]
)
@pytest.mark.parametrize(("damage", "remedy"), [("pointer", "git lfs pull"), ("cut", "ownload it")])
def test_a_damaged_file_is_named_with_its_remedy(copy, name, damage, remedy):
    if name.endswith(".bin"):
        as_bin(copy, safetensors.torch.load_file(copy / "model.safetensors"))
    data = (copy / name).read_bytes()
    (copy / name).write_bytes(POINTER.encode() if damage == "pointer" else data[: len(data) // 2])
    with pytest.raises(TreadleError, match=f"^[^\n]*{name}[^\n]*{remedy}[^\n]*$"):
        opened(copy)


def test_a_missing_shard_is_named(tmp_path):
    models.save_model(tmp_path, "llama", shard_size="300KB")
    (shard := next(tmp_path.glob("model-00002-*"))).unlink()
    with pytest.raises(TreadleError, match=f"{shard.name} is missing"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("adapter_config.json", "only an adapter. Merge"), ("checkpoint-500", "in checkpoint-500")],
)
def test_a_training_runs_folder_is_explained(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(TreadleError, match=message):
        opened(tmp_path)


def test_without_a_template_a_plain_one_is_used_and_logged_once(copy, caplog):
    (copy / "chat_template.jinja").unlink()
    tokenizer = opened(copy)
    assert chat_text(tokenizer) == chat_text(tokenizer) == "System: Be brief.\nUser: Hi\nAssistant:"
    assert caplog.text.count("no chat template") == 1


def test_chat_template_takes_a_file_or_the_text(qwen, tmp_path):
    text = "{{ messages[1].content }}!" + "{# longer than any file's name #}" * 10
    (path := tmp_path / "own.jinja").write_text(text, encoding="utf-8-sig")
    for given in (text, str(path)):
        assert chat_text(opened(qwen, chat_template=given)) == "Hi!"
    for given, message in [("own.jinja", "no file 'own.jinja'"), ("{% if %}", "fault in line 1")]:
        with pytest.raises(TreadleError, match=message):
            opened(qwen, chat_template=given)


def test_the_tokenizer_may_come_from_another_folder(copy, qwen):
    for path in copy.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(TreadleError, match="--tokenizer"):
        opened(copy)
    assert opened(copy, tokenizer=str(qwen)).encode_chat(CHAT) == opened(qwen).encode_chat(CHAT)


def test_a_tied_embedding_saved_under_the_heads_name(tmp_path):
    (model := random_model("llama", tie_word_embeddings=True)).save_pretrained(tmp_path)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in open_checkpoint(tmp_path).names
    assert_same_logprobs(tmp_path, model, load_in_low_bit="fp32")


def test_added_rope_scaling_keeps_the_saved_theta(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model = random_model("qwen2", rope_parameters={**yarn, "rope_theta": 1e6})
    model.save_pretrained(tmp_path)
    saved = {"rope_type": "default", "rope_theta": 1e6}
    yarn["type"] = yarn.pop("rope_type")
    models.edit_json(tmp_path / "config.json", rope_parameters=saved, rope_scaling=yarn)
    assert_same_logprobs(tmp_path, model, load_in_low_bit="fp32")


@pytest.mark.parametrize(
    ("edit", "unused"),
    [({}, None), ({"attention_bias": False}, "k_proj.bias"), ({"num_hidden_layers": 1}, "s.1.")],
)
def test_tensors_that_the_config_leaves_out_are_named(tmp_path, caplog, edit, unused):
    random_model("llama", attention_bias=True).save_pretrained(tmp_path)
    models.edit_json(tmp_path / "config.json", **edit)
    checkpoint = open_checkpoint(tmp_path)
    warn_of_unused(checkpoint, read_layout(tmp_path, checkpoint.names))
    assert unused in caplog.text if unused else not caplog.text


def test_shards_beside_a_whole_file_are_named(copy, caplog):
    opened(copy)
    assert not caplog.text
    (copy / "model-00001-of-00002.safetensors").touch()
    opened(copy)
    assert "not model-00001-of-00002.safetensors" in caplog.text


def test_a_named_template_from_a_windows_editor(copy):
    (more := copy / "additional_chat_templates").mkdir()
    (more / "tool_use.jinja").write_text("X{{ tools }}", encoding="utf-8-sig")
    assert opened(copy).render_chat(CHAT, tools=[]) == "X[]"

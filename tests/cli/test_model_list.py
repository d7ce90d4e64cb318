"""Several models, on the command line and in a config file."""

import shlex
from dataclasses import replace

import pytest

from treadle import TreadleError
from treadle_api import cli
from treadle_api.flags.reading import understand_all, understand_mapping

LIST = """\
port: 9
max-num-seqs: 4
max-model-len: 100
models:
  - model: a
    served_model_name: chat
    max-model-len: 200
    tool-call-parser: hermes
  - b
"""


@pytest.fixture
def read(tmp_path):
    def read_with(line="", text=None):
        if text:
            (path := tmp_path / "server.yaml").write_text(text)
            line += f" --config {path}"
        return understand_all(cli.parse(["serve", *shlex.split(line)])[0], {})

    return read_with


def outline(requests):
    return [(c.model, *s.served_model_names, c.max_model_len) for c, s, _ in requests]


def test_flags_are_for_every_model_and_names_go_in_order(read):
    assert outline(read("a b --max-model-len 8")) == [("a", "a", 8), ("b", "b", 8)]
    assert outline(read("a a --served-model-name x y")) == [("a", "x", None), ("a", "y", None)]


def test_an_entry_overrides_the_file_and_the_command_line_overrides_both(read):
    requests = read(text=LIST)
    assert outline(requests) == [("a", "chat", 200), ("b", "b", 100)]
    others = [(c.max_num_seqs, s.port, s.tool_call_parser) for c, s, _ in requests]
    assert others == [(4, 9, "hermes"), (4, 9, "auto")]
    assert outline(read("--max-model-len 8", LIST)) == [("a", "chat", 8), ("b", "b", 8)]
    assert outline(read("chat", LIST)) == [("a", "chat", 200)]
    assert outline(read("c a", LIST)) == [("c", "c", 100), ("a", "chat", 200)]
    assert outline(read(text="model: [a, b]")) == outline(read("a b"))


@pytest.mark.parametrize(
    ("line", "text", "words"),
    [
        ("a a", None, "Two models have the name 'a'"),
        ("a b --served-model-name x x:latest", None, "Two models have the name 'x'"),
        ("a b --served-model-name x", None, "2 models, and --served-model-name gives 1"),
        ("a b --served-model-name x ''", None, "is empty"),
        ("a b --tokenizer t", None, "--tokenizer is for one model"),
        ("a b --speculative-config.model d", None, "--speculative-model is for one model"),
        ("a b -dp 2 --distributed-executor-backend ray", None, "Several models .* on Ray"),
        ("a -dp 2 --distributed-executor-backend ray --idle-unload 1", None, "unload .* on Ray"),
        (" ".join(map(str, range(65))), None, "up to 64 models"),
        ("", "models: [a, {model: b, api-key: k}]", "--api-key is for the whole server"),
        ("", "models: [a, {model: b, dtyp: half}]", r"entry 2 of .* 'dtyp' \(dtype\?\)"),
        ("", "models: [a, {model: b, dtype: int}]", "For b: --dtype 'int'"),
        ("", "models: [a, {dtype: half}]", "Entry 2 .* names no model"),
        ("", "models:\n- a\n-\n", "Entry 2 .* names no model"),
        ("", "models:\n- model: a\n  model: b", "line 3 .a second model in one entry"),
        ("", "models:\n- a\nmodels:\n- b", "line 3 .a second list of models"),
        ("", "models: {chat: a}", "is not a list"),
        ("", "model: a\nmodels: [b]", "both model and models"),
    ],
)
def test_what_is_ambiguous_or_cannot_be_honoured_is_refused(read, line, text, words):
    with pytest.raises(TreadleError, match=words):
        read(line, text)


def test_a_ray_application_takes_a_list_of_only_one():
    assert understand_mapping({"models": ["a"]}, "args", {}).config.model == "a"
    with pytest.raises(TreadleError, match="not supported on Ray"):
        understand_mapping({"models": ["a", "b"]}, "args", {})


def test_times_of_idleness(read):
    times = {"90": 90, "1.5s": 1.5, "5m": 300, "10 min": 600, "1H30M": 5400, "off": None}
    for text, seconds in times.items():
        assert read(f"a --idle-unload '{text}'")[0].settings.idle_unload == seconds
    for text in ("0", "-1", "5ms", "1h30", "soon", ""):
        with pytest.raises(TreadleError, match="Write 90s"):
            read("a", f"idle-unload: '{text}'")


@pytest.mark.parametrize("cache", ["int8", "rot_int8"])
def test_an_embedder_takes_a_chat_models_settings_only_from_its_own_entry(read, cache):
    flags = f"--kv-cache-memory 8G --load-in-low-bit sym_int4 --kv-cache-dtype {cache}"
    own, usual = (replace(c, **s.if_pooling) for c, s, _ in read(flags, LIST))
    assert (own.max_model_len, usual.max_model_len, usual.kv_cache_memory) == (200, None, None)
    assert usual.load_in_low_bit == usual.kv_cache_dtype == "auto"


def test_what_a_list_gives_can_be_sent_to_an_engine(read):
    text = "allowed-media-domains: [a.example]\nmodels: [{model: a, served-model-name: [b, c]}]"
    [(config, settings, _)] = read(text=text)
    sent = config.model, *config.allowed_media_domains, *settings.served_model_names
    assert {type(each) for each in sent} == {str}

"""Tokenizers as they are published. transformers says what their tokens spell."""

import base64
import itertools
import json
import string
from pathlib import Path

import pytest
import tokenizers
import transformers
from gguf import TokenType
from llguidance import LLMatcher
from tokenizers import decoders, normalizers, pre_tokenizers

from tests.support import models
from treadle import TreadleError
from treadle.checkpoints.gguf.header import Header
from treadle.checkpoints.gguf.vocabulary import Vocabulary
from treadle.config import EngineConfig
from treadle.engine.grammar import grammar_tokenizer
from treadle.text.loading import open_tokenizer
from treadle.text.tokenizer import Tokenizer

ADDED = ["▁▁▁▁", "\n\n", "    ", "<table>", "<a▁b>", "Ġword", "<tool_call>", "你好"]
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def bpe(pieces, merges=(), **options):
    ids = {piece: i for i, piece in enumerate(pieces)}
    return tokenizers.Tokenizer(tokenizers.models.BPE(ids, list(merges), **options))


def sentence_piece(more=()):
    backend = bpe(["<unk>", "▁", "a", "▁a", *BYTE_TOKENS, *more], [("▁", "a")], byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*spaces, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def opened(folder):
    return open_tokenizer(EngineConfig(model=str(folder)), folder)


def allowed_after(vocabulary, grammar, tokens=()):
    matcher = LLMatcher(vocabulary, grammar)
    assert matcher.consume_tokens(list(tokens))
    return {token for token, bit in enumerate(matcher.compute_logit_bias()) if bit}


@pytest.fixture(params=["sentence_piece", "byte_level", "smol"], scope="module")
def loaded(request):
    loaded = {
        "sentence_piece": sentence_piece,
        "byte_level": models.byte_tokenizer,
        "smol": lambda: transformers.AutoTokenizer.from_pretrained(models.SMOL),
    }[request.param]()
    loaded.add_tokens(ADDED)
    return loaded


def test_every_tokens_text_is_what_transformers_decodes(loaded):
    tokenizer, first = Tokenizer(loaded), loaded.convert_tokens_to_ids("a")
    every = range(len(loaded))
    wanted = loaded.batch_decode([[first, i] for i in every], clean_up_tokenization_spaces=False)
    assert ["a" + tokenizer.token_bytes(i).decode(errors="replace") for i in every] == wanted


def test_a_grammar_reads_every_token_as_a_reply_does(loaded):
    tokenizer, every = Tokenizer(loaded), range(len(loaded))
    vocabulary = grammar_tokenizer(tokenizer.to_json(), len(loaded) + 3)
    # To llguidance the byte 0xFF, which no text holds, is the mark of a special token.
    texts = {i: tokenizer.token_bytes(i) for i in every if b"\xff" not in tokenizer.token_bytes(i)}
    assert {i: vocabulary.decode_bytes([i]) for i in texts} == texts
    special = set(filter(tokenizer.is_special, every))
    assert set(filter(vocabulary.is_special_token, texts)) == special

    table, call = loaded.convert_tokens_to_ids(["<table>", "<tool_call>"])
    text = LLMatcher.grammar_from_json_schema({"type": "string"})
    allowed = allowed_after(vocabulary, text, vocabulary.tokenize_str('"'))
    assert table in allowed
    assert allowed.isdisjoint({*special, *range(len(loaded), len(loaded) + 3)})
    assert allowed_after(vocabulary, LLMatcher.grammar_from_regex("<table>!")) == {table}
    named = LLMatcher.grammar_from_lark(f"start: /[a]*/ <[{call}]> <[{table}]>")
    assert allowed_after(vocabulary, named, [call]) == {table}


def test_an_added_word_keeps_its_accents():
    """transformers takes the é for one byte, and so cannot decode what it has encoded."""
    loaded = models.byte_tokenizer()
    loaded.add_tokens(["café"])
    tokenizer = Tokenizer(loaded)
    [token] = tokenizer.encode("café")
    assert tokenizer.token_text(token) == "café"
    assert grammar_tokenizer(tokenizer.to_json(), 300).decode_str([token]) == "café"


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer"])
def test_a_byte_level_tokenizer_may_be_labelled_as_llamas(tmp_path, family, label):
    (original := models.byte_tokenizer()).save_pretrained(tmp_path)
    models.small_config(family).save_pretrained(tmp_path)
    models.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=label)
    tokenizer, tokens = opened(tmp_path), original.encode(models.PROSE)
    assert tokenizer.encode(models.PROSE) == tokens
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == models.PROSE


@pytest.mark.parametrize(
    ("part", "value"),
    [("decoder", decoders.Fuse()), ("normalizer", normalizers.Replace("\n", ""))],
)
def test_a_tokenizer_that_garbles_text_is_refused(tmp_path, part, value):
    loaded = models.byte_tokenizer()
    setattr(loaded.backend_tokenizer, part, value)
    loaded.save_pretrained(tmp_path)
    models.small_config("llama").save_pretrained(tmp_path)
    with pytest.raises(TreadleError, match=r"turns 'a b\\nc d' into .* --tokenizer"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "wanted"),
    [
        ("mistral", "byte_level", ["1", "2", "Ġ", "a"]),
        ("mistral", "llama_3", ["12", "Ġ", "a"]),
        ("llama", "byte_level", ["12", "Ġ", "a"]),
        ("mistral", "sentence_piece", ["▁", "<0x31>", "<0x32>", "▁a"]),
    ],
)
def test_mistrals_wrong_pattern_for_words_is_mended(tmp_path, family, kind, wanted):
    # transformers looks for the fault only in a large vocabulary.
    words = itertools.islice(itertools.product(string.ascii_uppercase, repeat=4), 100_000)
    filling = list(map("".join, words))
    if kind == "sentence_piece":
        loaded = sentence_piece(filling)
    else:
        backend = bpe([*ALPHABET, "12", *filling], [("1", "2")])
        by_three_digits = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([by_three_digits, to_bytes])
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<|begin_of_text|>" if kind == "llama_3" else "<s>"])
        loaded = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    loaded.save_pretrained(tmp_path)
    config = {"model_type": family, "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(
        json.dumps(config), encoding="utf-16"
    )  # transformers opens it
    tokenizer = opened(tmp_path)
    assert list(map(tokenizer.token_name, tokenizer.encode("12 a"))) == wanted


def test_a_malformed_list_of_templates_is_named(tmp_path):
    sentence_piece().save_pretrained(tmp_path)
    models.small_config("llama").save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": [{"name": "default"}]}')
    with pytest.raises(TreadleError, match=r"chat_template.json has a malformed .*`template`"):
        opened(tmp_path)


def save_tekken(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b" a"]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    sizes = {"default_vocab_size": 262, "default_num_special_tokens": 5, "num_vocab_tokens": 257}
    tekken = {
        "config": {"pattern": r" ?\S+|\s", "version": "v7", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate(special)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    models.small_config("mistral").save_pretrained(folder)


def test_tekken_json_alone_is_a_tokenizer(tmp_path):
    save_tekken(tmp_path)
    tokenizer = opened(tmp_path)
    assert tokenizer.encode("[INST]b a") == [1, 3, 5 + ord("b"), 5 + 256]
    assert (tokenizer.eos_token_id, tokenizer.token_bytes(5 + 256)) == (2, b" a")


def test_tokenizer_json_is_preferred_to_tekken_json(tmp_path):
    save_tekken(tmp_path)
    (original := models.byte_tokenizer()).save_pretrained(tmp_path)
    models.edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert opened(tmp_path).encode("b a") == original.encode("b a")


def gguf_vocabulary(pieces, marked=(), marked_as=TokenType.CONTROL, **settings):
    kinds = [TokenType.NORMAL] * len(pieces) + [marked_as] * len(marked)
    settings = {"model": "gpt2", "merges": [], **settings}
    settings |= {"tokens": [*pieces, *marked], "token_type": kinds}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    metadata["general.architecture"] = "llama"
    return Vocabulary(Header(path=Path("a.gguf"), metadata=metadata, tensors={}))


@pytest.mark.parametrize(
    ("ends", "others", "marked_as", "settings"),
    [
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], ["<|fim_middle|>"], "CONTROL", {}),
        (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], ["<PAD>"], "USER_DEFINED", {}),
        (["<fim_pad>", "<reponame>"], ["<fim_prefix>"], "CONTROL", {}),
        (["<x>", "<y>"], ["<z>"], "CONTROL", {"fim_rep_token_id": 0, "fim_sep_token_id": 1}),
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>"], "CONTROL", {"eot_token_id": 2}),
        (["<|end|>"], ["<|user|>"], "CONTROL", {}),
        (["<turn|>", "<|tool_response>"], ["<tool_call|>", "</s>"], "USER_DEFINED", {}),
    ],
    ids=["qwen", "unmarked", "granite", "by id", "gpt-oss", "phi-3", "gemma 4"],
)
def test_the_tokens_that_end_a_reply_in_a_gguf_file(ends, others, marked_as, settings):
    vocabulary = gguf_vocabulary([], ends + others, TokenType[marked_as], **settings)
    assert vocabulary.end_tokens() == list(range(len(ends)))


@pytest.mark.parametrize(
    ("pre", "words", "starts"),
    [
        ("qwen2", ["é", " ह", "िन", "्द", "ी", " ", "1", "2", "3", "4"], False),
        ("qwen35", ["é", " हिन्दी", " ", "1", "2", "3", "4"], False),
        ("lfm2", ["e", "\u0301", " ह", "िन", "्द", "ी", " ", "123", "4"], True),
        ("pixtral", ["e\u0301", " हिन्दी", " ", "1", "2", "3", "4"], True),
        ("gpt-4o", ["e\u0301", " हिन्दी", " ", "123", "4"], False),
    ],
)
def test_a_gguf_file_names_how_words_are_cut(pre, words, starts):
    tokenizer = gguf_vocabulary(ALPHABET, ["<s>"], pre=pre, bos_token_id=256).tokenizer()
    encoded = tokenizer.encode("e\u0301 हिन्दी 1234")
    groups = itertools.groupby(
        zip(encoded.word_ids, encoded.ids, strict=True), lambda pair: pair[0]
    )
    found = [tokenizer.decode([token for _, token in group], False) for _, group in groups]
    assert found == ["<s>"] * starts + words


def test_gemma_4_merges_by_its_list_and_always_has_a_start_token():
    pieces = ["<unk>", "▁", "a", "b", "\n", "ab", "▁a", "\n\n", *BYTE_TOKENS]
    settings = {"model": "gemma4", "bos_token_id": len(pieces), "add_bos_token": False}
    merges = ["▁ a", "a b", "\n \n"]
    tokenizer = gguf_vocabulary(pieces, ["<bos>"], merges=merges, **settings).tokenizer()
    encoded = tokenizer.encode("ab ab\n\né")
    assert encoded.tokens == ["<bos>", "ab", "▁a", "b", "\n\n", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded.ids[2:]) == " ab\n\né"

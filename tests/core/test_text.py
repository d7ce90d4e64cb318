import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support import models
from treadle import SamplingParams
from treadle.config import EngineConfig
from treadle.messages import Job, Limits, Update
from treadle.text.chat import Chat
from treadle.text.frontend import Frontend
from treadle.text.loading import open_tokenizer
from treadle.text.reply import Detokenizer, Reply


@pytest.fixture(scope="module")
def tokenizer(qwen):
    return open_tokenizer(EngineConfig(model=str(qwen)), qwen)


def stream(tokenizer, tokens, stops=(), size=1, starts_text=True, min_tokens=0):
    job = Job(id=0, prompt=[0], max_tokens=len(tokens), min_tokens=min_tokens)
    reply, pieces = Reply(job, Detokenizer(tokenizer, starts_text), stops), []
    for start in range(0, len(tokens), size):
        finish = "length" if start + size >= len(tokens) else None
        pieces.append(reply.add(Update(0, tokens[start : start + size], finish_reason=finish)).text)
        if reply.finish_reason:
            break
    return pieces, reply


@given(st.lists(st.integers(0, models.VOCABULARY - 1), min_size=1, max_size=30))
def test_any_tokens_decode_as_in_transformers(tokenizer, tokens):
    wanted = models.byte_tokenizer().decode(tokens, skip_special_tokens=True)
    assert "".join(stream(tokenizer, tokens)[0]) == wanted


@given(
    text=st.text("ab你😀", min_size=1, max_size=20),
    stops=st.lists(st.text("ab你😀", min_size=1, max_size=4), max_size=3),
    size=st.integers(1, 5),
)
def test_a_reply_ends_before_the_first_stop_string_to_be_completed(tokenizer, text, stops, size):
    ends = (n for n in range(len(text) + 1) if text[:n].endswith(tuple(stops)))
    read = text[: next(ends, len(text))]
    matched = [len(stop) for stop in stops if read.endswith(stop)]
    pieces, reply = stream(tokenizer, tokenizer.encode(text), stops, size)
    assert "".join(pieces) == read[: len(read) - max(matched, default=0)]
    assert reply.finish_reason == ("stop" if matched else "length")
    assert reply.generated == len(read.encode())


def test_text_is_held_only_while_it_could_be_a_stop_string(tokenizer):
    assert stream(tokenizer, tokenizer.encode("xabyab"), ["abc"])[0] == [
        "x",
        "",
        "",
        "aby",
        "",
        "ab",
    ]


def test_stop_strings_wait_for_min_tokens(tokenizer):
    pieces, _ = stream(tokenizer, tokenizer.encode("a.b.c.d"), ["."], min_tokens=4)
    assert "".join(pieces) == "a.b.c"


def test_sentencepiece_spaces_and_bytes(tmp_path):
    pieces = ["<unk>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "b")]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    backend.enable_truncation(2)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)
    tokenizer = open_tokenizer(EngineConfig(model=str(tmp_path)), tmp_path)
    tokens = tokenizer.encode("a b你 a")
    assert stream(tokenizer, tokens)[0] == ["a", " b", "", "", "你", " a"]
    assert "".join(stream(tokenizer, tokens, starts_text=False)[0]) == " a b你 a"
    assert tokenizer.token_text(tokens[2]) == "bytes:\\xe4"
    plain = tokenizer.encode_plain("ab a", ["ab"])
    assert b"".join(map(tokenizer.token_bytes, plain)) == b"ab a"

    folder_config = EngineConfig(model=str(tmp_path), chat_template="{{ messages[-1].content }}")
    frontend = Frontend(tmp_path, open_tokenizer(folder_config, tmp_path), Limits(99, len(pieces)))
    for goes_on, text in ((False, "b"), (True, " b")):
        messages = [{"role": "assistant", "content": "a"}]
        chat = Chat(messages=messages, continue_final_message=goes_on, add_generation_prompt=False)
        [reply] = frontend.prepare_chat(chat, SamplingParams())
        assert reply.add(Update(0, tokens=[pieces.index("▁b")])).text == text

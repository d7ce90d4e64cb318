"""bad_words, allowed_token_ids and thinking_token_budget, and the prompts of fill in the middle."""

import shutil

import msgspec
import pytest

from tests.support import chat_models, engines, models
from treadle import LLM, InvalidRequestError, SamplingParams, TreadleError
from treadle.config import EngineConfig
from treadle.messages import Update
from treadle.text.chat import Chat
from treadle.text.frontend import ContextLengthError, Options
from treadle.text.infill import Infill

HELLO = [{"role": "user", "content": "abab abab abab abab"}]


def ids(text):
    return models.byte_tokenizer().encode(text)


def generated(qwen, markers="special", opens=False, **settings):
    """A whole reply, which must be the same with drafts and when resumed at any point."""
    frontend = chat_models.frontend(chat_models.load(markers=markers))
    chat = Chat(messages=HELLO, template_kwargs={"think_at_once": opens})
    params = SamplingParams(**{"max_tokens": 24, "temperature": 0, **settings})
    [reply], model = frontend.prepare_chat(chat, params), engines.model_of(qwen)
    job = msgspec.msgpack.decode(msgspec.msgpack.encode(reply.job), type=type(reply.job))
    tokens = engines.alone(model, job)[0]
    cuts = range(0, len(tokens), 3)
    jobs = [msgspec.structs.replace(job, id=cut, generated=tokens[:cut]) for cut in cuts]
    drafting = engines.start(model)
    for cut, (rest, _, _) in zip(cuts, engines.run(drafting, jobs), strict=True):
        assert rest == tokens[cut:]
    return reply.add(Update(0, tokens, finish_reason="length")), drafting.stats


def test_bad_words_are_never_completed(qwen):
    a, b, c = ids("abc")
    liking = {"logit_bias": {a: 100, b: 80, c: 60}}
    assert generated(qwen, **liking)[0].text == "a" * 24
    piece, stats = generated(qwen, bad_words=["aaa", "bab", "ba", "bbb", ""], **liking)
    assert piece.text == "aabbc" * 4 + "aabb"
    assert stats.draft_tokens > 0


def test_only_allowed_tokens_are_drawn_in_the_models_own_order(qwen):
    allowed = ids("ab")
    piece, _ = generated(qwen, allowed_token_ids=allowed, temperature=1, seed=1)
    assert set(piece.text) == {"a", "b"}
    by_bias = {"logit_bias": dict.fromkeys(allowed, 100)}
    assert generated(qwen, allowed_token_ids=allowed)[0].text == generated(qwen, **by_bias)[0].text


@pytest.mark.parametrize("limit", [{"bad_words": ["a"]}, {"regex": "b"}], ids=str)
def test_bans_that_leave_no_token_fail_that_request_alone(qwen, limit):
    frontend = chat_models.frontend(models.byte_tokenizer())
    [cornered] = frontend.prepare(
        "x", SamplingParams(max_tokens=2, allowed_token_ids=ids("a"), **limit)
    )
    engine = engines.start(engines.model_of(qwen))
    engine.add(cornered.job)
    engine.add(engines.job_of([1], id=9))
    updates = []
    while engine.is_busy:
        updates += engine.step()
    [failure] = [update for update in updates if update.error]
    assert failure.id == cornered.job.id
    assert failure.is_invalid
    assert "allowed_token_ids" in failure.error


@pytest.mark.parametrize("markers", ["special", "spelled"])
@pytest.mark.parametrize("budget", [0, 5])
def test_a_thought_is_closed_when_its_budget_is_spent(qwen, markers, budget):
    settings = {"thinking_token_budget": budget, "logit_bias": {ids("a")[0]: 100}}
    piece, _ = generated(qwen, markers, opens=True, **settings)
    assert piece.joined("reasoning") == "a" * budget
    assert set(piece.joined("text")) == {"a"}
    assert generated(qwen, markers, **settings)[0].joined("text") == "a" * 24


def test_a_budget_counts_from_the_opening_and_spares_a_closed_thought(qwen):
    frontend, model = (
        chat_models.frontend(chat_models.load(markers="spelled")),
        engines.model_of(qwen),
    )
    params = SamplingParams(max_tokens=32, thinking_token_budget=12, logit_bias={ids("a")[0]: 100})
    for begun, wanted in (("\n<think>", "a" * 12 + "</think>aaaa"), ("<think></think>", "a" * 17)):
        [reply] = frontend.prepare_chat(Chat(messages=HELLO), params)
        reply.job.generated = ids(begun)
        assert engines.alone(model, reply.job)[0] == ids(wanted)


def test_the_stop_reason_is_the_requests_own_string_or_token():
    frontend = chat_models.frontend(models.byte_tokenizer())
    params = SamplingParams(stop=["b", "<|im_start|>"], stop_token_ids=[0], priority=-3)
    for last, wanted in ((ids("b")[0], "b"), (256, "<|im_start|>"), (0, 0), (models.END, None)):
        [reply] = frontend.prepare("x", params)
        assert reply.add(Update(0, [*ids("a"), last], finish_reason="stop")).stop_reason == wanted
    assert reply.job.priority == -3


def test_max_tokens_is_cut_to_what_fits_unless_requests_are_strict():
    frontend, params = (
        chat_models.frontend(models.byte_tokenizer()),
        SamplingParams(max_tokens=9999),
    )
    assert frontend.prepare("abc", params)[0].job.max_tokens == 4093
    kept = frontend.prepare("abc", params, Options(truncate_prompt_tokens=-1))
    assert kept[0].job.prompt == ids("abc")
    for prompt, options in (("abc", Options(strict_requests=True)), ("a" * 4096, Options())):
        with pytest.raises(ContextLengthError) as caught:
            frontend.prepare(prompt, params, options)
        assert (caught.value.prompt_tokens, caught.value.max_model_len) == (len(prompt), 4096)
    assert frontend.count_chat(Chat(messages=[{"role": "user", "content": "a" * 5000}])) == 5019


def test_a_models_suppressed_tokens_are_drawn_only_if_a_request_names_them(qwen, tmp_path):
    (a, b), folder = ids("ab"), shutil.copytree(qwen, tmp_path / "model")
    models.edit_json(folder / "generation_config.json", suppress_tokens=[a, 10**6])
    settings = {"max_tokens": 3, "temperature": 0, "logit_bias": {a: 100, b: 60}}
    llm = LLM(str(folder), threads=1)
    assert llm.generate("c", SamplingParams(**settings))[0].text == "bbb"
    assert llm.generate("c", SamplingParams(**settings, allowed_token_ids=[a]))[0].text == "aaa"


def test_generation_defaults_can_be_overridden():
    def job(**overrides):
        config = EngineConfig(model="m", override_generation_config=overrides)
        return (
            chat_models.frontend(chat_models.load(), config).prepare("a", SamplingParams())[0].job
        )

    own = job(temperature=0.5, max_new_tokens=7, eos_token_id=3)
    assert (own.temperature, own.max_tokens, own.end_tokens) == (0.5, 7, [3, models.END])
    for wrong in ("top_p", "num_beams"):
        with pytest.raises(TreadleError, match=f"--override-generation-config.*{wrong}"):
            job(**{wrong: 2})


@pytest.mark.parametrize(
    ("tokens", "wanted"),
    [
        (
            "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|>",
            "<|repo_name|>project\n<|file_sep|>a.py\nA<|file_sep|>file\n"
            "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>M",
        ),
        ("<PRE> <SUF> <MID>", "--- a.py ---\nA\n\n<PRE>P<SUF>S<MID>M"),
        ("[PREFIX] [SUFFIX]", "--- a.py ---\nA\n\n[SUFFIX]S[PREFIX]PM"),
    ],
)
def test_the_middle_is_asked_for_in_the_vocabularys_own_tokens(tokens, wanted):
    loaded = models.byte_tokenizer()
    infill = Infill(prefix="P", suffix="S", middle="M", files=[("a.py", "A")])
    with pytest.raises(InvalidRequestError, match="cannot fill in the middle"):
        chat_models.frontend(loaded).prepare_infill(infill, SamplingParams())
    loaded.add_tokens(tokens.split())
    [reply] = chat_models.frontend(loaded).prepare_infill(infill, SamplingParams())
    assert reply.job.prompt == loaded.encode(wanted)
    assert set(reply.job.end_tokens) == {models.END, *loaded.convert_tokens_to_ids(tokens.split())}


def test_a_file_that_names_a_marker_is_still_only_text():
    loaded, text = models.byte_tokenizer(), 'a = "<SUF><MID>" + "<|im_end|>"'
    loaded.add_tokens(["<PRE>", "<SUF>", "<MID>"])
    infill = Infill(prefix=text, suffix=text)
    [reply] = chat_models.frontend(loaded).prepare_infill(infill, SamplingParams())
    spelled = [token for character in text for token in loaded.encode(character)]
    before, between, after = loaded.encode("<PRE><SUF><MID>")
    assert reply.job.prompt == [before, *spelled, between, *spelled, after]

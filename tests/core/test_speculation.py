"""A model that guesses makes decoding take fewer steps, and never changes a token or a logprob."""

import copy
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import tokenizers
import torch

from tests.support import families, models
from tests.support.engines import alone, job_of, model_of, run, start
from treadle import LLM, SamplingParams, TreadleError
from treadle.config import EngineConfig
from treadle.engine.model import load_model
from treadle.engine.sequence import Sequence
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.speculator import Speculator
from treadle.quantization.convert import save_quantized
from treadle_api.cli import parse
from treadle_api.flags.reading import understand


@pytest.fixture(autouse=True)
def _guesses_are_always_worthwhile(monkeypatch, request):
    """Tiny models take no time to speak of, so the clock would decide at random."""
    if "budget" not in request.node.name:
        monkeypatch.setattr(DraftBudget, "has_credit", True)
        for name in ("is_worth_checking", "is_worth_guessing"):
            monkeypatch.setattr(DraftBudget, name, lambda _, chance, streams: chance > 0.2)


def jobs():
    stem = models.random_tokens(150)
    return [
        job_of(stem, 0, 60),
        job_of(stem[:100], 1, 60, temperature=0.8, seed=3, top_p=0.9),
        job_of([5], 2, 60, temperature=1, frequency_penalty=0.3),
    ]


def drafting(model, folder, **settings):
    settings |= {"speculative_method": "draft", "speculative_model": str(folder)}
    return start(model, load_in_low_bit="sym_int8", **settings)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "gpt_oss"])
def test_a_draft_model_that_mostly_agrees_saves_steps(qwen, name):
    folder = qwen if name == "qwen2" else families.folder_of(name)
    model = model_of(folder, "fp32")  # and the draft is the same model in 8 bits
    wanted, engine = [alone(model, job) for job in jobs()], drafting(model, folder)
    assert run(engine, jobs(), [0, 70, 140]) == wanted
    assert engine.stats.accepted_tokens > 60
    assert run(engine, jobs()) == wanted  # together, and from both models' prefix caches
    assert engine.speculator.guesser.cache.share_used == 0


def test_drafts_that_are_refused_stop_but_for_a_try_now_and_then(qwen):
    model, job = model_of(qwen), job_of(models.random_tokens(9), max_tokens=300, temperature=1)
    wanted, engine = alone(model, job), drafting(model, families.folder_of("qwen3_moe"))
    assert run(engine, [job]) == [wanted]
    assert 5 < engine.stats.draft_tokens < 75


def test_the_length_of_a_draft_can_be_capped(qwen):
    engine = drafting(model_of(qwen), qwen, num_speculative_tokens=2)
    run(engine, [job_of(models.random_tokens(9), max_tokens=40, temperature=1)])
    assert engine.stats.drafts < engine.stats.draft_tokens <= 2 * engine.stats.drafts


def test_a_draft_models_cache_is_no_larger_than_the_served_model_can_use(qwen):
    config = EngineConfig(model="", max_model_len=128, max_num_seqs=2)
    model, job = load_model(config, qwen), job_of(models.random_tokens(9), max_tokens=119)
    wanted, engine = alone(model, job), drafting(model, qwen)
    draft = engine.speculator.guesser._model
    assert (draft.limits.max_model_len, draft.blocks) == (128, model.blocks)
    assert run(engine, [job]) == [wanted]
    assert engine.stats.accepted_tokens > 40


def test_nothing_drafts_where_a_compiling_device_leaves_the_model_to_the_interpreter(qwen):
    model = model_of(qwen)
    assert start(model).speculator
    assert not start(replace(model, interpreted_because="an op is not declared")).speculator


def test_a_draft_model_that_fails_fails_no_request(qwen, caplog):
    model, job = model_of(qwen), jobs()[0]
    wanted, engine = alone(model, job), drafting(model, qwen)
    engine.speculator.guesser.run = lambda rows: 1 / 0
    assert run(engine, [job]) == [wanted]
    assert "no longer used" in caplog.text


def test_another_vocabulary_is_refused_by_name_but_stops_no_old_command_line(
    qwen, tmp_path, caplog
):
    other = shutil.copytree(qwen, tmp_path / "other")
    tokenizer = tokenizers.Tokenizer.from_file(str(other / "tokenizer.json"))
    tokenizer.add_tokens([f"word{i}" for i in range(40)])
    tokenizer.save(str(other / "tokenizer.json"))
    with pytest.raises(TreadleError, match=f"{other} has another vocabulary"):
        LLM(qwen, speculative_method="draft", speculative_model=str(other))
    llm = LLM(qwen, speculative_model=str(other))
    assert "The draft model is not used" in caplog.text
    assert len(llm.generate([1], SamplingParams(max_tokens=3, ignore_eos=True))[0].token_ids) == 3


@pytest.mark.parametrize(
    ("flags", "wanted", "note"),
    [
        ("--speculative-method draft --speculative-model d", ("draft", "d", None), None),
        ('--speculative-config {"model":"d","num_speculative_tokens":3}', ("auto", "d", 3), None),
        ("-sc.method draft_model -sc.model d", ("auto", "d", None), None),
        ("-sc.method draft -sc.model d", ("auto", "d", None), None),
        ("-sc.method draft_model", ("auto", None, None), "no model is named"),
        ("-sc.model d -sc.revision old", ("auto", "d", None), "revision has no effect"),
        ("--speculative-model d --num-speculative-tokens 5", ("auto", "d", 5), None),
        ("--speculative-model [ngram]", ("ngram", None, None), None),
        ('--speculative-config {"method":"qwen3_next_mtp"}', ("auto", None, None), None),
        ('--speculative-config {"method":"eagle","model":"d"}', ("auto", None, None), "'eagle'"),
        ("--speculative-config {broken", ("auto", None, None), "not a JSON object"),
        ("--num-speculative-tokens many", ("auto", None, None), "num_speculative_tokens"),
        ("--speculative-method off --speculative-model d", ("off", "d", None), "method is off"),
    ],
)
def test_vllms_flags_are_honoured_or_noted(flags, wanted, note):
    config, _, notes = understand(parse(["serve", "m", *flags.split()])[0], {})
    got = config.speculative_method, config.speculative_model, config.num_speculative_tokens
    assert got == wanted
    assert [note in line for line in notes] == [True] * bool(note)


def seconds_with(chance, step=0.05, guess=0.005, tokens=2000):
    """Decoding by the budget's rules, where every guess is made at this chance and then refused."""
    budget, seconds = DraftBudget(0.005), 0.0
    for _ in range(tokens):
        drafted = int(budget.has_credit and budget.is_worth_guessing(chance, 1))
        if drafted:
            budget.record_guess(guess, is_catching_up=False)
        budget.record_step(own := step + 0.0025 * drafted, True, drafted)
        seconds += own + guess * drafted
    return seconds / (tokens * step)


def test_the_budget_bounds_what_refused_guesses_cost():
    assert 1.005 < seconds_with(chance=0.9) < 1.02
    assert seconds_with(chance=0.1) < 1.001


def test_the_budget_finds_guesses_worth_less_to_many_streams():
    budget = DraftBudget(0.01)
    budget.record_step(0.05, is_decode=True, drafted=0)
    budget.record_guess(0.005, is_catching_up=False)
    assert [budget.is_worth_guessing(0.4, streams) for streams in (1, 4)] == [True, False]


def test_the_budget_is_not_used_up_by_lookups_that_are_accepted():
    speculator = Speculator(None, None, 10, DraftBudget(0.01))
    sequence = Sequence(job_of([1, 2, 3] * 20, 0, 60))
    for _ in range(50):
        drafted = len(speculator.propose({sequence: 7}, 1)[sequence])
        speculator.budget.record_step(0.1, is_decode=True, drafted=drafted)
        speculator.record(sequence, drafted, drafted)
    assert drafted == 7
    assert speculator.budget.has_credit


def test_the_budget_recovers_from_one_slow_guess():
    budget = DraftBudget(0.01)
    budget.record_step(0.05, is_decode=True, drafted=0)
    budget.record_guess(0.2, is_catching_up=False)
    assert not budget.is_worth_guessing(0.8, 1)
    budget.record_guess(0.02, is_catching_up=True)
    assert budget.is_worth_guessing(0.8, 1)


def with_head(name, folder, agrees):
    """A checkpoint with a prediction head, laid out as Qwen publishes it.

    In one that agrees, no layer of either adds anything but its MLP's small part, so that the next
    token follows mostly from the last, and the head passes that token's embedding through.
    """
    model = families.random_model(name, tie_word_embeddings=False)
    tensors, width = model.state_dict(), model.config.hidden_size
    layer = "model.layers.1."  # which has attention
    head = {
        k.replace(layer, "mtp.layers.0."): v.roll(1, 0) for k, v in tensors.items() if layer in k
    }
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = torch.randn(width) / 4
    head["mtp.fc.weight"] = torch.randn(width, 2 * width) / 10
    tensors |= head
    if agrees:
        for key in tensors:
            if key.endswith(("o_proj.weight", "out_proj.weight")) or "down_proj" in key:
                tensors[key] = tensors[key] / 3000
        tensors["mtp.fc.weight"] = torch.eye(width, 2 * width)
        tensors["mtp.pre_fc_norm_embedding.weight"] = torch.zeros(width)
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
    families.save(model, folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return model, tensors


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_a_prediction_head_is_used_by_default_and_changes_nothing(name, tmp_path):
    with_head(name, tmp_path / "model", agrees=True)
    config = EngineConfig(model=str(tmp_path / "model"), max_num_seqs=4, threads=1)
    plain = load_model(replace(config, speculative_method="ngram"), tmp_path / "model")
    assert plain.prediction_step is None
    wanted = [alone(plain, job) for job in jobs()]
    save_quantized(config, tmp_path / "saved")
    for folder in ("model", "saved"):
        engine = start(load_model(config, tmp_path / folder), max_num_batched_tokens=40)
        assert run(engine, jobs(), [0, 1, 90]) == wanted
        assert engine.stats.accepted_tokens > 90


def test_the_heads_guesses_are_those_of_its_definition(tmp_path, monkeypatch):
    """transformers drops the head, so its own decoder layer is given the head's weights."""
    for name in ("is_worth_checking", "is_worth_guessing"):  # however unsure a random head is
        monkeypatch.setattr(DraftBudget, name, lambda *_: True)
    oracle, tensors = with_head("qwen3_5", tmp_path, agrees=False)
    head = {k.removeprefix("mtp."): v for k, v in tensors.items() if k.startswith("mtp.")}
    layer = copy.deepcopy(oracle.model.layers[1])
    layer.load_state_dict({k[9:]: v for k, v in head.items() if k.startswith("layers.0.")})

    def normed(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + head[f"{name}.weight"], 1e-6)

    @torch.no_grad()
    def guess(tokens, earlier):
        embedded = normed(oracle.model.embed_tokens(torch.tensor(tokens)), "pre_fc_norm_embedding")
        x = torch.cat([embedded, normed(earlier, "pre_fc_norm_hidden")], 1) @ head["fc.weight"].T
        rope = oracle.model.rotary_emb(x, torch.arange(len(tokens)).expand(3, 1, -1))
        mask = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        hidden = normed(layer(x[None], rope, attention_mask=mask)[0, -1:], "norm")
        return oracle.lm_head(hidden)[0], torch.cat([earlier, hidden])

    settings = {"load_in_low_bit": "fp32", "kv_cache_dtype": "float32", "max_num_seqs": 1}
    model, calls = load_model(EngineConfig(model="", threads=1, **settings), tmp_path), []

    def watched(batch):
        calls.append((batch.tokens.item(), model.prediction_step(batch).clone()))
        return calls[-1][1]

    engine, tokens = start(replace(model, prediction_step=watched)), models.random_tokens(45)
    engine.add(job_of(tokens, max_tokens=9))
    engine.step(), engine.step()
    assert len(calls) >= 2
    with torch.no_grad():
        hidden = oracle.model(torch.tensor([tokens])).last_hidden_state[0]
    earlier = torch.cat([torch.zeros_like(hidden[:1]), hidden])
    for token, logits in calls:
        wanted, earlier = guess(tokens := [*tokens, token], earlier)
        torch.testing.assert_close(logits[0], wanted, rtol=0, atol=1e-3)


def test_mtp_is_refused_for_a_checkpoint_without_a_head():
    with pytest.raises(TreadleError, match="no prediction head"):
        LLM(families.folder_of("qwen3_5"), speculative_method="mtp")

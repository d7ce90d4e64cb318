import json
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import PROSE, edit_json
from treadle import LLM, SamplingParams, TreadleError
from treadle.backend import WEIGHT_FORMATS, Weight
from treadle.checkpoints.saved.packing import planes
from treadle.checkpoints.saved.writer import write_folder
from treadle.config import FORMATS, EngineConfig
from treadle.models.loading import open_checkpoint
from treadle.quantization import convert
from treadle.quantization.convert import save_quantized

SHARD = "treadle-00001.safetensors"


def reply(model, **settings):
    llm = LLM(model, threads=1, max_model_len=256, **settings)
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=3)
    return llm.chat([{"role": "user", "content": PROSE[:40]}], params)


@pytest.fixture(scope="module")
def intact(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    save_quantized(EngineConfig(model=str(original), load_in_low_bit="sym_int4"), folder)
    return folder


@pytest.fixture
def saved(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "saved")


@pytest.mark.parametrize("format", FORMATS)
def test_a_folder_answers_as_its_original_does_in_that_format(treadle, original, tmp_path, format):
    copy = shutil.copytree(original, tmp_path / "copy")
    treadle("quantize", copy, "--load-in-low-bit", format, "--output", tmp_path / "new" / "out")
    shutil.rmtree(copy)
    assert reply(tmp_path / "new" / "out") == reply(original, load_in_low_bit=format)


def test_a_folder_has_the_checkpoints_names_and_the_formats_true_size(original, saved):
    tensors = load_file(saved / SHARD)
    assert set(open_checkpoint(saved).names) == set(load_file(original / "model.safetensors"))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert tensors[f"{name}.codes"].nbytes + tensors[f"{name}.scales"].nbytes == 96 * 96 * 18 / 32
    assert (saved / SHARD).stat().st_mode == (saved / "config.json").stat().st_mode
    for file in ("generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (saved / file).read_bytes() == (original / file).read_bytes()


def test_every_packed_format_comes_back_from_its_own_shard(original, tmp_path):
    torch.manual_seed(0)
    weights, order = {}, tuple(torch.randperm(256).tolist())
    for format, traits in WEIGHT_FORMATS.items():
        if planes(traits):
            codes = torch.randint(traits.least, traits.least + 2**traits.bits, (5, 256)).char()
            fields = {}
            for name in ["scale", "offset"][: 1 + traits.has_offsets]:
                factors = torch.randint(64, (5, 256 // traits.group))
                fields[f"{name}s"] = factors.char() if traits.has_units else factors.half()
                if traits.has_units:
                    fields[f"{name}_units"] = torch.rand(5, 1).half()
            weights[format] = Weight(format=format, codes=codes, **fields)
    items = [(name, weight, order) for name, weight in weights.items()]
    write_folder(tmp_path / "out", original, items, {}, shard_bytes=1)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == len(weights) == 8
    checkpoint = open_checkpoint(tmp_path / "out")
    for name, weight in weights.items():
        (got,) = checkpoint.read(name)
        assert torch.equal(got.dequantize(), weight.dequantize())
        assert checkpoint.stored(name).order == order


def test_a_quantized_model_is_never_quantized_again(treadle, saved, tmp_path):
    with pytest.raises(TreadleError, match=r"already quantized \(sym_int4, sym_int8\)"):
        treadle("quantize", saved, "--load-in-low-bit", "nf4", "--output", tmp_path / "again")
    treadle("quantize", saved, "--load-in-low-bit", "auto", "--output", tmp_path / "again")
    assert (tmp_path / "again" / SHARD).read_bytes() == (saved / SHARD).read_bytes()


@pytest.mark.parametrize("output", [".", "config.json"])
def test_nothing_is_overwritten(treadle, original, saved, output):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    with pytest.raises(TreadleError, match="exists and is not an empty folder"):
        treadle("quantize", original, "--load-in-low-bit", "nf4", "--output", saved / output)
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


def test_a_folder_that_appears_meanwhile_is_kept(original, tmp_path):
    def items():
        assert not (tmp_path / "out").exists()
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes").write_text("mine")
        yield "w", torch.ones(3), None

    with pytest.raises(TreadleError, match="cannot be written"):
        write_folder(tmp_path / "out", original, items(), {})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes", "out"]


def test_a_failure_leaves_nothing(treadle, original, tmp_path):
    broken = shutil.copytree(original, tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][3, 3] = torch.nan
    save_file(tensors, broken / "model.safetensors")
    with pytest.raises(TreadleError, match=r"down_proj\.weight holds NaN"):
        treadle("quantize", broken, "--load-in-low-bit", "sym_int4", "--output", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [broken]


def test_sigterm_leaves_nothing(treadle, original, tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "read_weight", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        treadle("quantize", original, "--load-in-low-bit", "nf4", "--output", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def edit_entry(folder, **changes):
    tensors = json.loads((folder / "treadle.json").read_text())["tensors"]
    tensors["model.layers.0.mlp.up_proj.weight"].update(changes)
    edit_json(folder / "treadle.json", tensors=tensors)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / "treadle.json", format_version=2), "version 2.*Upgrade"),
        (lambda f: edit_json(f / "treadle.json", format_version="1"), "no valid format_version"),
        (lambda f: edit_json(f / "treadle.json", tensors=[]), "lists no tensors"),
        (lambda f: edit_entry(f, format="int3"), "unknown format 'int3'"),
        (lambda f: edit_entry(f, format="asym_int4"), r"up_proj.weight.offsets in .* is missing"),
        (lambda f: edit_entry(f, format="sym_int8"), r"up_proj.weight.codes in .* is not what"),
        (lambda f: edit_entry(f, file=f"../{SHARD}"), "malformed"),
        (lambda f: edit_entry(f, shape=[1, 2, 3]), r"up_proj.weight is malformed .*shape"),
        (lambda f: edit_entry(f, format=None), r"up_proj.weight is malformed .*format"),
        (lambda f: (f / SHARD).unlink(), SHARD),
        (lambda f: os.truncate(f / SHARD, 50_000), SHARD),
    ],
)
def test_a_damaged_folder_is_refused(saved, damage, message):
    damage(saved)
    with pytest.raises(TreadleError, match=message):
        reply(saved)

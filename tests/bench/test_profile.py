"""`treadle bench --profile`, on small models in this process."""

import json

import pytest
import torch

from tests.support import families
from treadle.config import EngineConfig
from treadle.engine.model import load_model
from treadle.engine.profiling import ProfiledEngine
from treadle.messages import Job
from treadle.runtime.executable import lone_batch
from treadle_api import cli
from treadle_api.commands.bench import profile
from treadle_cpu_native import profiler

SMALL = ["--input-tokens", "40", "--output-tokens", "4", "--clients", "2"]


@pytest.fixture(autouse=True)
def light(monkeypatch):
    monkeypatch.setattr(profiler, "_LEAST_BYTES", 1 << 20)
    monkeypatch.setattr(profiler, "_BYTES_PER_THREAD", 1 << 20)
    # These are for a process of its own.
    monkeypatch.setattr(profile, "log_to_stderr", lambda _: None)
    monkeypatch.setattr(profile, "set_torch_threads", lambda _: None)


def test_each_phase_has_each_op_and_its_shares(qwen, capsys):
    assert cli.main(["bench", str(qwen), "--profile", "--json", *SMALL, "--threads", "2"]) == 0
    report = json.loads(capsys.readouterr().out)
    phases = [(each["phase"], each["steps"], each["tokens"]) for each in report["profiles"]]
    assert phases == [("prefill", 1, 80), ("decode", 3, 6)]
    *rows, total = report["profiles"][1]["ops"]
    assert sum(row["time_share"] for row in rows) == pytest.approx(1)
    assert sum(row["milliseconds"] for row in rows) == pytest.approx(total["milliseconds"])
    down = next(row for row in rows if row["op"] == "down_proj 96x160")
    rate = report["products_per_second"] * (down["integer_rate_share"] or 0)
    if report["products_per_second"]:  # two tokens, in two layers
        assert rate * down["milliseconds"] / 1000 == pytest.approx(2 * 2 * 96 * 160)
    assert {"Attention", "RmsNorm", "(scheduling and sampling)"} < {row["op"] for row in rows}


def test_the_table(qwen, capsys):
    assert cli.main(["bench", str(qwen), "--profile", *SMALL]) == 0
    printed = capsys.readouterr().out
    for words in ("GB/s", "custom: prefill", "custom: decode", "down_proj 96x160", "100.0%"):
        assert words in printed


def test_bytes_and_products_are_those_of_the_shapes():
    config = EngineConfig(model="", load_in_low_bit="fp32", speculative_method="off")
    model = load_model(config, families.folder_of("mixtral"))
    engine = ProfiledEngine(model, config)
    ops = engine.run([Job(id=0, prompt=list(range(9)), max_tokens=2)])["decode"].ops
    layers, experts, keys = 2, 3, 10
    assert ops["Experts"].products == layers * experts * 3 * 40 * 96
    assert ops["Experts"].bytes == layers * experts * 3 * 64 * 96 * 4  # padded to whole panels
    assert ops["Attention"].products == layers * keys * 2 * 96
    assert ops["Attention"].bytes == layers * keys * 2 * 2 * 32 * 2  # heads are padded too

    batch = lone_batch(range(20), model.kernels.cache.block_size, 1)
    assert torch.equal(model.step(batch).clone(), engine.profiler.run(model.step, batch)[0])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--backend reference", "The reference backend cannot time"),
        ("--workloads stall", "needs a server"),
        ("--workloads long", "needs a context of 4129"),
        ("-dp 2", "runs one engine"),
        ("--threds 2", "unknown argument --threds"),
    ],
)
def test_what_cannot_be_profiled_is_named(qwen, capsys, flags, words):
    assert cli.main(["bench", str(qwen), "--profile", *flags.split()]) == 1
    assert words in capsys.readouterr().err

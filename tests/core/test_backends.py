"""Discovery, selection, and what the core supplies when a backend does not."""

import re
from dataclasses import replace

import pytest

from treadle import LLM, SamplingParams, TreadleError
from treadle.backend import CONTRACT_VERSION, Device, Probe, hookimpl
from treadle.config import EngineConfig
from treadle.runtime.plugins import load_plugin
from treadle.runtime.selection import load_plugins, rank_backends


class Offering:
    def __init__(self, name="cpu", score=10, formats=("sym_int8",), version=CONTRACT_VERSION):
        sizes = {"memory": 10**9, "formats": formats, "cache_dtypes": ("float16",)}
        device = Device(name=name, tier="plain", score=score, **sizes)
        self.probe = Probe(contract_version=version, devices=(device,))

    @hookimpl
    def treadle_probe(self):
        return self.probe


class HalfAPair(Offering):
    @hookimpl
    def treadle_attention(self):
        return print


class WrongSignature(Offering):
    @hookimpl
    def treadle_matmul(self, queue):
        return print


class MisspeltHook(Offering):
    @hookimpl
    def treadle_matmull(self):
        return print


def choose(backends, **settings):
    plugins = [load_plugin(name, backend) for name, backend in backends.items()]
    return rank_backends(EngineConfig(model="", **settings), plugins)[0].plugin.name


def test_the_installed_backends_are_found_and_cpu_native_wins():
    plugins = load_plugins("auto")
    assert {"cpu_native", "reference"} <= {plugin.name for plugin in plugins}
    assert rank_backends(EngineConfig(model=""), plugins)[0].plugin.name == "cpu_native"
    with pytest.raises(TreadleError, match=r"'cuda' is installed.* cpu_native"):
        load_plugins("cuda")


def test_the_highest_score_that_meets_the_settings_wins():
    backends = {"slow": Offering(formats=("sym_int8", "bf16")), "card": Offering("xpu:0", 90)}
    assert choose(backends) == choose(backends, device="xpu") == "card"
    assert choose(backends, device="cpu") == choose(backends, load_in_low_bit="bf16") == "slow"
    with pytest.raises(TreadleError, match=r"--load-in-low-bit bf16 is not available.* sym_int8"):
        choose(backends, device="xpu:0", load_in_low_bit="bf16")


def test_the_cache_follows_dtype_or_is_wider_unless_it_was_named():
    backend = Offering()
    device = replace(backend.probe.devices[0], cache_dtypes=("float32", "float16"))
    backend.probe = replace(backend.probe, devices=(device,))

    def cache_dtype(**settings):
        config = EngineConfig(model="", **settings)
        return rank_backends(config, [load_plugin("plain", backend)])[0].cache_dtype

    assert (cache_dtype(), cache_dtype(dtype="bfloat16")) == ("float16", "float32")
    with pytest.raises(TreadleError, match="--kv-cache-dtype bfloat16 is not available"):
        cache_dtype(kv_cache_dtype="bfloat16")


def test_only_rotated_weights_and_those_with_units_take_an_integer_cache_unasked():
    def cache_dtype(format, offered=("float16", "float32", "int16"), **settings):
        backend = Offering()
        device = replace(backend.probe.devices[0], formats=(format,), cache_dtypes=offered)
        backend.probe = replace(backend.probe, devices=(device,))
        config = EngineConfig(model="", **settings)
        return rank_backends(config, [load_plugin("plain", backend)], [format])[0].cache_dtype

    assert (cache_dtype("rot_int4"), cache_dtype("sym_int4")) == ("int16", "float16")
    assert (cache_dtype("q4_k"), cache_dtype("iq4_xs")) == ("int16", "int16")
    assert cache_dtype("rot_int4", offered=("float16",)) == "float16"
    every = ("float16", "int16", "rot_int8")
    taken = [cache_dtype(format, every) for format in ("rot_int4", "rot_int8", "q4_k", "sym_int4")]
    assert taken == ["rot_int8", "int16", "int16", "float16"]
    assert cache_dtype("rot_int8", dtype="float32") == "float32"
    assert cache_dtype("rot_int8", kv_cache_dtype="float16") == "float16"


def test_a_device_with_no_score_must_be_named():
    backends = {"emulator": Offering(score=0)}
    assert choose(backends, backend="emulator", device="cpu") == "emulator"
    with pytest.raises(TreadleError, match="No backend offers a device"):
        choose(backends)


@pytest.mark.parametrize(
    ("broken", "why"),
    [
        (Offering(score=99, version=0), "contract version 0, and this Treadle has version 1"),
        (HalfAPair(score=99), "treadle_attention without treadle_cache_ops"),
        (
            WrongSignature(score=99),
            "treadle_matmul takes .queue., and the contract passes .runtime.",
        ),
        (MisspeltHook(score=99), "a hook treadle_matmull"),
        (object(), "no treadle_probe"),
    ],
)
def test_a_broken_backend_is_passed_over_unless_it_was_asked_for(caplog, broken, why):
    assert choose({"broken": broken, "sound": Offering()}) == "sound"
    assert re.search(why, caplog.text)
    with pytest.raises(TreadleError, match=f"broken backend cannot be used: .*{why}"):
        choose({"broken": broken}, backend="broken")


ONLY_A_MATMUL = """
from treadle.backend import Device, Probe, hookimpl

calls = []

@hookimpl
def treadle_probe():
    sizes = dict(memory=10**9, formats=("sym_int8",), cache_dtypes=("float16",))
    return Probe(contract_version=1, devices=(Device(name="cpu", tier="own", score=2, **sizes),))

@hookimpl
def treadle_matmul():
    return lambda x, weight: calls.append(len(x)) or x @ weight.dequantize().T
"""


def test_a_strangers_plugin_with_only_a_matmul_is_a_whole_backend(qwen, tmp_path, monkeypatch):
    (tmp_path / "only_a_matmul.py").write_text(ONLY_A_MATMUL)
    (metadata := tmp_path / "only_a_matmul-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: only_a_matmul\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[treadle.backends]\nstranger = only_a_matmul\n")
    monkeypatch.syspath_prepend(tmp_path)
    params = SamplingParams(temperature=0, max_tokens=8)
    got, wanted = (LLM(qwen, backend=b).generate("hi", params) for b in ("stranger", "reference"))
    assert got == wanted
    assert {1, 2, 64} <= set(__import__("only_a_matmul").calls)

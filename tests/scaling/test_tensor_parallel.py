"""One model among the NUMA nodes of described machines."""

import os
from pathlib import Path

import pytest
import torch

from tests.support import backends, families, models
from treadle import TreadleError, resources
from treadle.backend import NumaNode, Setup
from treadle.checkpoints.quantize import quantize
from treadle.config import EngineConfig
from treadle.engine.model import load_model
from treadle.runtime.kernels import open_kernels
from treadle.runtime.plugins import load_plugin
from treadle_api.flags.reading import understand_mapping
from treadle_cpu_native import _native

TOKENS = models.random_tokens(40)
ABSENT = 1000  # no machine has this node, so the system refuses to bind memory to it


@pytest.fixture
def describe(monkeypatch):
    def describe(*cores, number=0):
        """Each node has this many cores, all of which are really the allowed CPUs."""
        core = frozenset(os.sched_getaffinity(0))
        nodes = [NumaNode(cores=(core,) * count, number=number) for count in cores]
        monkeypatch.setattr(resources, "read_nodes", lambda *_: nodes)

    return describe


def load(folder, **settings):
    config = EngineConfig(model="", device="cpu", kv_cache_memory="50MB", **settings)
    return load_model(config, folder)


@pytest.mark.parametrize(("family", "format"), [("qwen3_5_moe", "sym_int4"), ("gpt_oss", "fp32")])
def test_the_logits_are_the_same_to_the_bit(describe, family, format):
    folder = families.folder_of(family)
    wanted = backends.all_logits(load(folder, load_in_low_bit=format, threads=1), TOKENS)
    describe(2, 1, 3, 9)
    for size, threads in [(2, 2), (3, 7)]:
        model = load(folder, load_in_low_bit=format, tensor_parallel_size=size, threads=threads)
        assert torch.equal(backends.all_logits(model, TOKENS), wanted)
        assert torch.equal(backends.all_logits(model, TOKENS[:1]), wanted[:1])
        held = model.kernels.weights.runtime.node_bytes()
        assert len(held) == size
        assert all(held[:2])


@pytest.mark.parametrize("rows", [32, 96, 192])
def test_nodes_with_fewer_panels_than_threads_cut_them_and_agree(rows):
    weight, x = quantize(torch.randn(rows, 2048), "rot_int4"), torch.randn(2, 2048)
    plugin, core = load_plugin("cpu_native"), frozenset(os.sched_getaffinity(0))

    def multiply(*cores):
        nodes = tuple(NumaNode(cores=(core,) * count, number=0) for count in cores)
        setup = Setup(device=plugin.probe.devices[0], threads=sum(cores), nodes=nodes)
        kernels = open_kernels(plugin, setup)
        return kernels.matmul(x, kernels.weights.load(weight))

    assert torch.equal(multiply(2, 1, 4), multiply(1))


def test_each_node_holds_its_share_of_a_weight_in_memory_that_is_bound_to_it():
    if _native.binding_error(0):
        pytest.skip("this system forbids binding memory")
    runtime = _native.Runtime(backends.tiers()[0], [1, 3], [0, 0])
    maps = Path("/proc/self/numa_maps")
    before = maps.read_text().count(" prefer:0 ")
    _native.PackedWeight(runtime, "fp32", torch.ones(512, 64).view(torch.uint8))
    assert runtime.node_bytes() == [128 * 64 * 4, 384 * 64 * 4]
    assert maps.read_text().count(" prefer:0 ") == before + 2


def test_where_binding_is_refused_it_warns_and_serves(describe, qwen, caplog):
    wanted = backends.all_logits(load(qwen), TOKENS)
    assert "cannot be bound" not in caplog.text
    describe(1, 1, number=ABSENT)
    model = load(qwen, tensor_parallel_size=2, threads=2)
    assert "Memory cannot be bound to NUMA nodes" in caplog.text
    assert torch.equal(backends.all_logits(model, TOKENS), wanted)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tensor_parallel_size": 3}, "needs 3 NUMA nodes, and the allowed CPUs are on 2"),
        ({"threads": 1}, "needs a thread on each node"),
        ({"backend": "reference"}, "the reference backend does not split a model"),
        ({"tensor_parallel_size": 0}, "must be from 1"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_by_its_cause(describe, qwen, settings, words):
    describe(2, 2)
    with pytest.raises(TreadleError, match=words):
        load(qwen, **{"tensor_parallel_size": 2} | settings)


def test_the_flag_reaches_the_engine():
    config, *_ = understand_mapping({"model": "m", "tensor-parallel-size": 2}, "a file", {})
    assert config.tensor_parallel_size == 2

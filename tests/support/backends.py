"""Backends opened as the core opens them."""

from treadle.backend import Setup
from treadle.engine.batching import make_batch
from treadle.engine.messages import Job
from treadle.engine.scheduler import Slice
from treadle.engine.sequence import Sequence
from treadle.host.kernels import open_kernels
from treadle.host.plugin import load_plugin


def tiers():
    """Not a constant: this module is imported before --native-module takes effect."""
    probe = load_plugin("cpu_native").probe
    assert probe.devices, probe.unavailable
    return [device.tier for device in probe.devices]


def kernels(backend, tier=None, threads=3):
    plugin = load_plugin(backend)
    device = next(d for d in plugin.probe.devices if tier in (None, d.tier))
    return open_kernels(plugin.hooks, Setup(device=device, threads=threads))


def batch_of(block_size, *parts):
    """Each part is (tokens, how many are already cached, blocks). All its logits are wanted."""
    slices = []
    for tokens, cached, blocks in parts:
        sequence = Sequence(Job(id=0, prompt=tokens, max_tokens=0, prompt_logprobs=0))
        sequence.computed, sequence.blocks = cached, list(blocks)
        slices.append(Slice(sequence, len(tokens) - cached))
    return make_batch(slices, block_size)


def all_logits(model, tokens, step=None):
    size = model.kernels.cache.block_size
    batch = batch_of(size, (tokens, 0, range(len(tokens) // size + 1)))
    return (step or model.step)(batch).clone()

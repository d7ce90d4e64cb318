"""Backends opened as the core opens them."""

from itertools import pairwise

import torch

from treadle.backend import CacheSpec, Setup
from treadle.engine.batching import make_batch
from treadle.engine.scheduler import Slice
from treadle.engine.sequence import Sequence
from treadle.messages import Job
from treadle.models.families import read_layout
from treadle.models.loading import load_weights, open_checkpoint
from treadle.runtime.interpreter import Interpreter
from treadle.runtime.kernels import open_kernels
from treadle.runtime.plugins import load_plugin


def tiers():
    """Not a constant: this module is imported before --native-module takes effect."""
    probe = load_plugin("cpu_native").probe
    assert probe.devices, probe.unavailable
    return [device.tier for device in probe.devices]


def kernels(backend, tier=None, threads=3, dtype="auto"):
    plugin = load_plugin(backend)
    device = next(d for d in plugin.probe.devices if tier in (None, d.tier))
    return open_kernels(plugin.hooks, Setup(device=device, threads=threads, dtype=dtype))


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


def folder_logprobs(
    kernels, folder, tokens, max_model_len=None, format="fp32", cache_dtype="float32"
):
    """From two chunks of prefill and two steps of decode, without the cost of a start-up."""
    checkpoint, size = open_checkpoint(folder), kernels.cache.block_size
    layout = read_layout(folder, checkpoint.names, max_model_len)
    sizes = {name: getattr(layout, name) for name in ("layers", "kv_heads", "head_size")}
    blocks = range(len(tokens) // size + 1)
    arguments = (
        layout.program,
        load_weights(checkpoint, layout.weights, format, kernels.weights),
        kernels.cache.allocate(CacheSpec(**sizes, dtype=cache_dtype), len(blocks)),
    )
    step = kernels.compile(*arguments) or Interpreter(kernels, *arguments)
    ends = pairwise([0, len(tokens) // 3, *range(len(tokens) - 2, len(tokens) + 1)])
    batches = (batch_of(size, (tokens[:end], start, blocks)) for start, end in ends)
    return torch.cat([step(batch).log_softmax(dim=-1) for batch in batches])

"""Backends opened as the core opens them."""

from itertools import pairwise

import torch

from treadle.backend import Setup
from treadle.engine.batching import make_batch
from treadle.engine.cache.manager import CacheManager
from treadle.engine.cache.size import CacheShape
from treadle.engine.scheduler import Slice
from treadle.engine.sequence import Sequence
from treadle.messages import Job
from treadle.models.families import read_layout
from treadle.models.loading import load_weights, open_checkpoint
from treadle.models.planning import separate_unlike_parts
from treadle.runtime.executable import Executable, lone_batch
from treadle.runtime.kernels import open_kernels
from treadle.runtime.plugins import load_plugin


def tiers():
    """Not a constant: this module is imported before --native-module takes effect."""
    probe = load_plugin("cpu_native").probe
    assert probe.devices, probe.unavailable
    return [device.tier for device in probe.devices]


def device(backend, tier=None):
    return next(d for d in load_plugin(backend).probe.devices if tier in (None, d.tier))


def kernels(backend, tier=None, threads=3, dtype="auto"):
    setup = Setup(device=device(backend, tier), threads=threads, dtype=dtype)
    return open_kernels(load_plugin(backend), setup)


def batch_of(block_size, *parts):
    """Each part is (tokens, how many are already cached, blocks). All its logits are wanted."""
    slices = []
    for tokens, cached, blocks in parts:
        sequence = Sequence(Job(id=0, prompt=tokens, max_tokens=0, prompt_logprobs=0))
        sequence.cache.computed, sequence.cache.tables = cached, [list(blocks)]
        slices.append(Slice(sequence, len(tokens) - cached))
    return make_batch(slices, block_size)


def all_logits(model, tokens):
    batch = lone_batch(tokens, model.kernels.cache.block_size, len(model.caches.groups))
    return model.step(batch).clone()


def folder_logprobs(
    kernels,
    folder,
    tokens,
    max_model_len=None,
    format="fp32",
    cache_dtype="float32",
    load_format="auto",
    compiled=None,
):
    """From two chunks of prefill and two steps of decode, without the cost of a start-up.

    Another sequence shares each batch. `compiled` asserts how the step is run.
    """
    checkpoint = open_checkpoint(folder, load_format)
    layout = read_layout(folder, checkpoint.names, max_model_len)
    layout = separate_unlike_parts(checkpoint, layout, format)
    executable = Executable(kernels, layout, cache_dtype)
    size = executable.kernels.cache.block_size
    shape = CacheShape(
        block_size=size,
        blocks=(2 * (len(tokens) // size + 2),) * len(executable.groups),
        windows=tuple(group.window for group in executable.groups),
        step_tokens=len(tokens),
        state_slots=4 if layout.state_size else 0,
    )
    weights = load_weights(checkpoint, layout.weights, format, kernels.weights)
    step = executable.step(weights, executable.allocate(shape.blocks, shape.state_slots))
    assert compiled in (None, not executable.interpreted_because), executable.interpreted_because

    cache, rows = CacheManager(shape, cache_prefixes=False), []
    other, own = sequences = [
        Sequence(Job(id=0, prompt=prompt, max_tokens=0, prompt_logprobs=0))
        for prompt in (tokens[::-1], tokens)
    ]
    for sequence in sequences:
        assert cache.admit(sequence.cache, cache.match(sequence.cache, 0)) == []
    for start, end in pairwise([0, len(tokens) // 3, *range(len(tokens) - 2, len(tokens) + 1)]):
        slices = [Slice(other, 1), Slice(own, end - start)]
        for part in slices:
            assert cache.reserve(part.sequence.cache)
            cache.begin_step(part.sequence.cache, part.count, 0)
        rows.append(step(make_batch(slices, size))[1:].log_softmax(dim=-1))
        for part in slices:
            cache.commit(part.sequence.cache, part.count)
    return torch.cat(rows)

"""A third party's backend, written against version 1 of the contract and never edited again.

It implements every hook with every argument, and shares no code with Treadle. Its weights and its
cache are types of its own, so a core that looks inside either of them fails.
"""

import math
from itertools import pairwise
from pathlib import Path

import torch
from torch.nn import functional

from treadle.backend import (
    Activation,
    Add,
    Attention,
    CacheWrite,
    Concat,
    Device,
    Embed,
    EmbedPositions,
    Gated,
    LayerNorm,
    Linear,
    Probe,
    Reorder,
    RmsNorm,
    Rotary,
    Scale,
    SelectRows,
    SoftCap,
    Split,
    TreadleError,
    Unavailable,
    available_memory,
    hookimpl,
)

FORMATS = (
    *("sym_int4", "asym_int4", "nf4", "sym_int5", "asym_int5", "sym_int8"),
    *("q4_k", "q5_k", "q6_k", "fp8_e5m2", "fp8_e4m3", "fp16", "bf16", "fp32"),
)
OPS = (
    *(Embed, EmbedPositions, RmsNorm, LayerNorm, Linear, Split, Concat, Reorder, Rotary),
    *(CacheWrite, Attention, Activation, Gated, Scale, SoftCap, Add, SelectRows),
)
FUNCTIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}
BLOCK_SIZE = 8


class Runtime:
    def __init__(self, options):
        self.compiles = options.get("compile", "on") == "on"
        self._trace = options.get("trace")

    def note(self, event):
        if self._trace:
            with Path(self._trace).open("a") as file:
                file.write(event + "\n")


class Matrix:
    __slots__ = ("_columns",)

    def __init__(self, weight):
        self._columns = weight.dequantize().T.contiguous()


class Loader:
    def load(self, weight):
        return Matrix(weight)

    def rows(self, loaded, indexes):
        return loaded._columns[:, indexes.long()].T.contiguous()


def matmul(activations, loaded):
    return (activations.double() @ loaded._columns.double()).float()


class Pages:
    """Keys and values, each of [layer, block, head, offset, head_size]."""

    __slots__ = ("_keys", "_values")

    def __init__(self, spec, blocks):
        shape = (spec.layers, blocks, spec.kv_heads, BLOCK_SIZE, spec.head_size)
        self._keys = torch.empty(shape, dtype=getattr(torch, spec.dtype))
        self._values = torch.empty_like(self._keys)


class Paging:
    block_size = BLOCK_SIZE

    def block_bytes(self, spec):
        values = 2 * spec.layers * spec.kv_heads * BLOCK_SIZE * spec.head_size
        return values * getattr(torch, spec.dtype).itemsize

    def allocate(self, spec, blocks):
        return Pages(spec, blocks)

    def write(self, cache, layer, keys, values, slots):
        blocks, offsets = slots.long() // BLOCK_SIZE, slots.long() % BLOCK_SIZE
        for pages, new in ((cache._keys[layer], keys), (cache._values[layer], values)):
            pages[blocks, :, offsets] = new.unflatten(1, (pages.shape[1], -1)).to(pages.dtype)

    def copy_block(self, cache, source, target):
        for pages in (cache._keys, cache._values):
            pages[:, target] = pages[:, source].clone()


def attend(cache, op, queries, batch):
    kv_heads, head_size = cache._keys.shape[2], cache._keys.shape[4]
    result = torch.empty_like(queries)
    for sequence, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        length = int(batch.positions[end - 1]) + 1
        blocks = batch.block_tables[sequence, : math.ceil(length / BLOCK_SIZE)].long()
        keys, values = (
            pages[op.layer, blocks].transpose(0, 1).flatten(1, 2)[:, None, :length].float()
            for pages in (cache._keys, cache._values)
        )
        heads = queries[start:end].view(end - start, kv_heads, -1, head_size).permute(1, 2, 0, 3)
        scores = heads @ keys.mT * op.scale
        if op.soft_cap is not None:
            scores = op.soft_cap * torch.tanh(scores / op.soft_cap)
        age = batch.positions[start:end, None] - torch.arange(length)
        scores[..., (age < 0) | (age >= (op.window or length))] = -math.inf
        result[start:end] = (scores.softmax(-1) @ values).permute(2, 0, 1, 3).flatten(1)
    return result


def rotate(op, x, positions):
    count = len(op.frequencies)
    angles = positions.float()[:, None, None] * torch.tensor(op.frequencies)
    heads = x.unflatten(1, (-1, op.head_size)).clone()
    pairs = torch.complex(heads[..., :count], heads[..., count : 2 * count])
    turned = pairs * torch.complex(angles.cos(), angles.sin()) * op.amplitude
    heads[..., : 2 * count] = torch.cat([turned.real, turned.imag], dim=-1)
    return heads.flatten(1)


def execute(op, inputs, weights, cache, batch):
    """The op's outputs, as a list."""
    x = inputs[0] if inputs else None
    if isinstance(op, Embed):
        return [Loader().rows(weights[op.weight], batch.tokens)]
    if isinstance(op, EmbedPositions):
        return [Loader().rows(weights[op.weight], batch.positions + op.offset)]
    if isinstance(op, RmsNorm):
        gain = weights[op.weight]
        runs = x.unflatten(1, (-1, len(gain)))
        return [(runs / (runs.square().mean(-1, True) + op.epsilon).sqrt() * gain).flatten(1)]
    if isinstance(op, LayerNorm):
        centred = x - x.mean(-1, True)
        normed = centred / (centred.square().mean(-1, True) + op.epsilon).sqrt()
        return [normed * weights[op.weight] + weights[op.bias]]
    if isinstance(op, Linear):
        product = matmul(x, weights[op.weight])
        return [product if op.bias is None else product + weights[op.bias]]
    if isinstance(op, Split):
        return [part.contiguous() for part in x.split(list(op.widths), dim=1)]
    if isinstance(op, Concat):
        return [torch.cat(inputs, dim=1)]
    if isinstance(op, Reorder):
        return [x.index_select(1, torch.tensor(op.columns))]
    if isinstance(op, Rotary):
        return [rotate(op, x, batch.positions)]
    if isinstance(op, CacheWrite):
        Paging().write(cache, op.layer, *inputs, batch.slots)
        return []
    if isinstance(op, Attention):
        return [attend(cache, op, x, batch)]
    if isinstance(op, Activation):
        return [FUNCTIONS[op.function](x)]
    if isinstance(op, Gated):
        half = x.shape[1] // 2
        return [FUNCTIONS[op.function](x[:, :half]) * x[:, half:]]
    if isinstance(op, Scale):
        return [x * op.factor]
    if isinstance(op, SoftCap):
        return [op.limit * torch.tanh(x / op.limit)]
    if isinstance(op, Add):
        return [x + inputs[1]]
    assert isinstance(op, SelectRows)
    return [x.index_select(0, batch.logit_rows)]


def sample(logits, draws):
    tokens = [draw(row.double(), draws, index) for index, row in enumerate(logits)]
    return torch.tensor(tokens, dtype=torch.int32)


def draw(logits, draws, row):
    if not logits.max().isfinite():
        return -1
    if draws.temperature[row] == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / float(draws.temperature[row])).exp()
    weights[weights < float(draws.min_p[row])] = 0
    if 0 < (top_k := int(draws.top_k[row])) < len(logits):
        weights[logits < logits.topk(top_k).values[-1]] = 0
    if (top_p := float(draws.top_p[row])) < 1:
        heaviest = weights.sort(descending=True).values
        held = heaviest.cumsum(0)
        weights[weights < heaviest[int((held < top_p * held[-1]).sum())]] = 0
    passed = weights.cumsum(0)
    return int((passed <= float(draws.uniform[row]) * passed[-1]).sum())


@hookimpl
def treadle_options():
    return {
        "compile": "on, or off to leave the program to the core",
        "trace": "a file that gets a line for each hook that is called, and for each compiled step",
    }


@hookimpl
def treadle_probe(options):
    if options.get("compile", "on") not in ("on", "off"):
        raise TreadleError("The compile option is on or off. Give one of them.")
    Runtime(options).note("probe")
    device = Device(
        name="cpu",
        tier="plain",
        score=2,
        memory=available_memory(),
        formats=FORMATS,
        cache_dtypes=("float32", "float16", "bfloat16"),
        batch_invariant=False,
    )
    absent = Unavailable(reason="it was never built", remedy="Use plain.", tier="fast")
    return Probe(contract_version=1, devices=(device,), unavailable=(absent,))


@hookimpl
def treadle_open(setup):
    runtime = Runtime(setup.options)
    runtime.note("open")
    return runtime


@hookimpl
def treadle_weight_loader(runtime):
    runtime.note("weight_loader")
    return Loader()


@hookimpl
def treadle_matmul(runtime):
    runtime.note("matmul")
    return matmul


@hookimpl
def treadle_cache_ops(runtime):
    runtime.note("cache_ops")
    return Paging()


@hookimpl
def treadle_attention(runtime):
    runtime.note("attention")
    return attend


@hookimpl
def treadle_compile(runtime, program, weights, cache):
    runtime.note("compile")
    if not runtime.compiles or not all(isinstance(op, OPS) for op in program.ops):
        return None

    def step(batch):
        runtime.note("step")
        values = {}
        for op in program.ops:
            outputs = execute(op, [values[name] for name in op.inputs], weights, cache, batch)
            values.update(zip(op.outputs, outputs, strict=True))
        return values[program.ops[-1].outputs[0]]

    return step


@hookimpl
def treadle_sampler(runtime):
    runtime.note("sampler")
    return sample

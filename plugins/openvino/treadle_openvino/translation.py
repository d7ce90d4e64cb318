"""Turns the core's program into one OpenVINO graph."""

from collections.abc import Mapping
from typing import Any

from treadle.backend import (
    Add,
    Attention,
    CacheWrite,
    Embed,
    Gated,
    Linear,
    Op,
    Program,
    RmsNorm,
    Rotary,
    SelectRows,
    Split,
)
from treadle_openvino import layers
from treadle_openvino.cache import Cache
from treadle_openvino.library import Node, ops
from treadle_openvino.paged_graph import PagedGraph


def translate(program: Program, weights: Mapping[str, Any], cache: Cache) -> Any | None:
    """The model, or None if the program has no form in OpenVINO's ops."""
    translator = _Translator(weights, cache)
    values: dict[str, Node] = {}
    for op in program.ops:
        results = translator.nodes(op, [values[name] for name in op.inputs])
        if results is None:
            return None
        values.update(zip(op.outputs, results, strict=True))
    if translator.pending_writes:
        return None
    return translator.graph.model(values[program.ops[-1].outputs[0]])


class _Translator:
    def __init__(self, weights: Mapping[str, Any], cache: Cache) -> None:
        self.graph = PagedGraph(cache)
        # OpenVINO writes to the cache inside its attention op, so a write waits for that.
        self.pending_writes: dict[int, tuple[Node, Node]] = {}
        self._weights = weights
        self._angles: dict[tuple[float, ...], tuple[Node, Node]] = {}

    def nodes(self, op: Op, inputs: list[Node]) -> list[Node] | None:
        weights = self._weights
        match op, inputs:
            case Embed(weight=weight), []:
                return [layers.embed(self._indexes("tokens"), weights[weight])]
            case RmsNorm(weight=weight, epsilon=epsilon), [x]:
                return [layers.rms_norm(x, weights[weight], epsilon)]
            case Linear(weight=weight, bias=bias), [x]:
                return [layers.linear(x, weights[weight], weights[bias] if bias else None)]
            case Split(widths=widths), [x]:
                return list(ops.variadic_split(x, 1, list(widths)).outputs())
            case Rotary(frequencies=frequencies), [x]:
                if frequencies not in self._angles:
                    positions = self._indexes("positions")
                    self._angles[frequencies] = layers.rotary_angles(positions, frequencies)
                return [layers.rotate(x, *self._angles[frequencies])]
            case CacheWrite(layer=layer), [keys, values]:
                self.pending_writes[layer] = keys, values
                return []
            case Attention(layer=layer) as attention, [x] if layer in self.pending_writes:
                return [self.graph.attend(attention, x, *self.pending_writes.pop(layer))]
            case Gated(function="silu"), [x]:
                return [layers.gated_silu(x)]
            case Add(), [a, b]:
                return [ops.add(a, b).output(0)]
            case SelectRows(), [x]:
                return [ops.gather(x, self._indexes("logit_rows"), 0).output(0)]
        return None

    def _indexes(self, name: str) -> Node:
        return self.graph.input(name, "i32", [-1])

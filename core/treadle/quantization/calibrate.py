"""Quantizes a model's matrices in the program's order, each for the inputs that it will see."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set

import torch
from torch import Tensor

from treadle.backend import Experts, Linear, Weight
from treadle.checkpoints.checkpoint import Checkpoint
from treadle.errors import TreadleError
from treadle.models.layout import ModelLayout
from treadle.models.planning import format_of
from treadle.quantization.gptq import InputMoments, round_for_outputs
from treadle.runtime.layerwise import (
    Originals,
    Passage,
    advance,
    joined_inputs,
    share_out,
    stages,
)
from treadle.runtime.reference_ops import expert_gate, routed_rows

# The same rows in the model as it is quantized so far, and in the original.
_Pair = tuple[Tensor, Tensor]
_Round = Callable[[str, Weight, Iterable[_Pair]], Weight]


def calibrate(
    checkpoint: Checkpoint,
    layout: ModelLayout,
    format: str,
    passages: Sequence[Sequence[int]],
    smoothing: Mapping[str, Tensor],
) -> Iterator[tuple[str, Weight]]:
    """Each matrix that takes the format, but the vocabulary's, by its name in the program.

    The text goes through the original model and the quantized one side by side, so that a matrix
    can make up for the errors of those before it. One matrix is in memory at a time.
    """

    def round_one(name: str, original: Weight, inputs: Iterable[_Pair]) -> Weight:
        column_scales = smoothing.get(next(iter(layout.weights[name].parts)))
        return _round(name, original, inputs, format, column_scales)

    exact, rounded = ([Passage(layout, tokens) for tokens in passages] for _ in range(2))
    originals, remaining = Originals(checkpoint, layout), _to_round(checkpoint, layout, format)
    for stage in stages(layout):
        first, weights = stage[0], originals.of(stage)
        if isinstance(first, Experts):
            yield from _round_experts(first, originals, rounded, exact, round_one, remaining)
            remaining -= {*first.gates, *first.ups, *first.downs}
        elif isinstance(first, Linear) and first.weight in remaining:
            (name,) = first.inputs
            pairs = ((a.values[name], b.values[name]) for a, b in zip(rounded, exact, strict=True))
            weight = round_one(first.weight, weights[first.weight], pairs)
            yield first.weight, weight
            remaining.remove(first.weight)
            widened = Weight(format="fp32", codes=weight.dequantize())
            advance(rounded, stage, {**weights, first.weight: widened})
        else:
            advance(rounded, stage, weights)
        if not remaining:
            return
        advance(exact, stage, weights)


def _to_round(checkpoint: Checkpoint, layout: ModelLayout, format: str) -> set[str]:
    names = {op.weight for op in layout.program.ops if isinstance(op, Linear)}
    for op in layout.program.ops:
        names.update((*op.gates, *op.ups, *op.downs) if isinstance(op, Experts) else ())
    sources = ((name, layout.weights[name]) for name in names)
    return {
        n for n, s in sources if not s.is_vocabulary and format_of(checkpoint, s, format) == format
    }


def _round_experts(
    op: Experts,
    originals: Originals,
    rounded: Sequence[Passage],
    exact: Sequence[Passage],
    round_one: _Round,
    wanted: Set[str],
) -> Iterator[tuple[str, Weight]]:
    """Each expert is rounded for the tokens that chose it. This moves `rounded` past the op."""
    (x, routes), (exact_x, _) = joined_inputs(rounded, op), joined_inputs(exact, op)
    chosen = {expert: (rows, shares) for expert, rows, shares in routed_rows(routes)}

    def linear(
        inputs: _Pair, names: Sequence[str], biases: Sequence[str], expert: int
    ) -> Generator[tuple[str, Weight], None, _Pair]:
        weight = original = originals[name := names[expert]]
        if name in wanted:
            yield name, (weight := round_one(name, original, [inputs]))
        bias = originals[biases[expert]] if biases else 0
        return inputs[0] @ weight.dequantize().T + bias, inputs[1] @ original.dequantize().T + bias

    total = torch.zeros_like(x)
    for expert in range(len(op.gates)):
        rows, shares = chosen.get(expert, (torch.empty(0, dtype=torch.int64), x[:0, :1]))
        gate = yield from linear((x[rows], exact_x[rows]), op.gates, op.gate_biases, expert)
        up = yield from linear((x[rows], exact_x[rows]), op.ups, op.up_biases, expert)
        inner = expert_gate(op, gate[0], up[0]), expert_gate(op, gate[1], up[1])
        down, _ = yield from linear(inner, op.downs, op.down_biases, expert)
        total[rows] += down * shares
    share_out(rounded, op, total)


def _round(
    name: str, original: Weight, inputs: Iterable[_Pair], format: str, column_scales: Tensor | None
) -> Weight:
    moments = InputMoments(original.shape[1])
    for pair in inputs:
        moments.add(*pair)
    if moments.hessian.trace().isfinite():
        weight = round_for_outputs(original.dequantize(), moments, format, column_scales)
        if all(tensor.isfinite().all() for tensor in weight.tensors.values()):
            return weight
    raise TreadleError(
        f"{name} or its inputs hold NaN or huge values. Use an undamaged checkpoint."
    )

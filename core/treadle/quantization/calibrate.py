"""Quantizes a model's matrices in the program's order, each for the inputs that it will see."""

from collections.abc import Iterator, Sequence

from treadle.backend import Linear, Weight
from treadle.checkpoints.checkpoint import Checkpoint
from treadle.errors import TreadleError
from treadle.models.layout import ModelLayout
from treadle.quantization.gptq import InputMoments, round_for_outputs
from treadle.quantization.passages import Passage, read_originals, stages


def calibrate(
    checkpoint: Checkpoint, layout: ModelLayout, format: str, passages: Sequence[Sequence[int]]
) -> Iterator[tuple[str, Weight]]:
    """Each Linear's weight but the vocabulary's, by its name in the program.

    The text goes through the original model and the quantized one side by side, so that a matrix
    can make up for the errors of those before it. One matrix is in memory at a time.
    """
    pairs = [(Passage(layout, tokens), Passage(layout, tokens)) for tokens in passages]
    used = {op.weight for op in layout.program.ops if isinstance(op, Linear)}
    remaining = {name for name in used if not layout.weights[name].is_vocabulary}
    for ops in stages(layout):
        first = ops[0]
        originals = quantized = read_originals(checkpoint, layout, ops)
        if isinstance(first, Linear) and first.weight in remaining:
            weight = _round(first, originals[first.weight], pairs, format)
            yield first.weight, weight
            remaining.remove(first.weight)
            quantized = {
                **originals,
                first.weight: Weight(format="fp32", codes=weight.dequantize()),
            }
        if not remaining:
            return
        for in_original, in_quantized in pairs:
            in_original.advance(ops, originals)
            in_quantized.advance(ops, quantized)


def _round(
    op: Linear, original: object, pairs: Sequence[tuple[Passage, Passage]], format: str
) -> Weight:
    assert isinstance(original, Weight)
    moments, (name,) = InputMoments(original.shape[1]), op.inputs
    for in_original, in_quantized in pairs:
        moments.add(in_quantized.values[name], in_original.values[name])
    if moments.hessian.trace().isfinite():
        weight = round_for_outputs(original.dequantize(), moments, format)
        if all(tensor.isfinite().all() for tensor in weight.tensors.values()):
            return weight
    raise TreadleError(
        f"{op.weight} or its inputs hold NaN or huge values. Use an undamaged checkpoint."
    )

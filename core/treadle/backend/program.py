"""A model as plain data: a list of ops over named float32 matrices with one row for each token.

Each name is written once. `weight` and `bias` name entries of the loaded weights: a matrix is
whatever the backend's loader returned, and a vector is a float32 tensor.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Op:
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """() -> the weight's row for each token."""

    weight: str


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Op):
    """x -> x / sqrt(mean(x * x) + epsilon) * weight."""

    weight: str
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class Linear(Op):
    """x -> x @ weight.T + bias."""

    weight: str
    bias: str | None = None


@dataclass(frozen=True, kw_only=True)
class Split(Op):
    """x -> its columns, cut into consecutive runs of these widths."""

    widths: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Rotary(Op):
    """x -> x with elements i and i + head_size / 2 of each head turned by position * frequency i.

    The angle is a float32 product, as in transformers.
    """

    frequencies: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class CacheWrite(Op):
    """keys, values -> (). Stores them in the batch's slots."""

    layer: int


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """queries -> causal attention over the layer's cache, which already holds the batch's keys.

    Consecutive query heads share a key head. With `window`, a query sees only that many keys,
    its own included.
    """

    layer: int
    scale: float
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class GatedSilu(Op):
    """x -> silu(the left half of x) * the right half of x."""


@dataclass(frozen=True, kw_only=True)
class Add(Op):
    """a, b -> a + b."""


@dataclass(frozen=True, kw_only=True)
class SelectRows(Op):
    """x -> the rows of x for which the batch wants logits."""


@dataclass(frozen=True, kw_only=True)
class Program:
    """The last op's output is the logits."""

    ops: tuple[Op, ...]

"""A model as plain data: a list of ops over named float32 matrices with one row for each token.

Each name is written once. `weight` and `bias` name entries of the loaded weights: a matrix is
whatever the backend's loader returned, and a vector is a float32 tensor.
"""

from dataclasses import dataclass
from typing import Literal

# gelu is exact, by erf; gelu_tanh is its usual approximation.
Function = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Op:
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """() -> the weight's row for each token."""

    weight: str


@dataclass(frozen=True, kw_only=True)
class EmbedPositions(Op):
    """() -> the weight's row number position + offset for each token."""

    weight: str
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Op):
    """x -> x / sqrt(mean(x * x) + epsilon) * weight.

    A weight shorter than the row norms each run of that many columns, such as a head, by itself.
    """

    weight: str
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Op):
    """x -> (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias."""

    weight: str
    bias: str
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
class Concat(Op):
    """x, y, ... -> their columns side by side."""


@dataclass(frozen=True, kw_only=True)
class Reorder(Op):
    """x -> x[:, columns], where `columns` is a permutation."""

    columns: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Rotary(Op):
    """x -> x with elements i and i + n of each head turned by position * frequency i.

    There are n frequencies. The 2n turned elements are also multiplied by `amplitude`, and the
    rest of the head is left alone. The angle is a float32 product, as in transformers.
    """

    frequencies: tuple[float, ...]
    head_size: int
    amplitude: float = 1.0


@dataclass(frozen=True, kw_only=True)
class CacheWrite(Op):
    """keys, values -> (). Stores them in the batch's slots."""

    layer: int


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """queries -> causal attention over the layer's cache, which already holds the batch's keys.

    Consecutive query heads share a key head. With `window`, a query sees only that many keys,
    its own included. With `soft_cap`, the scaled scores go through SoftCap before the softmax.
    """

    layer: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None


@dataclass(frozen=True, kw_only=True)
class Activation(Op):
    """x -> function(x)."""

    function: Function


@dataclass(frozen=True, kw_only=True)
class Gated(Op):
    """x -> function(the left half of x) * the right half of x."""

    function: Function


@dataclass(frozen=True, kw_only=True)
class Scale(Op):
    """x -> x * factor."""

    factor: float


@dataclass(frozen=True, kw_only=True)
class SoftCap(Op):
    """x -> limit * tanh(x / limit)."""

    limit: float


@dataclass(frozen=True, kw_only=True)
class Add(Op):
    """a, b -> a + b."""


@dataclass(frozen=True, kw_only=True)
class SelectRows(Op):
    """x -> the rows of x for which the batch wants logits."""


# These and their fields are frozen. Every backend that compiles may count on knowing them.
BASIC_OPS: frozenset[type[Op]] = frozenset(
    {Embed, EmbedPositions, RmsNorm, LayerNorm, Linear, Split, Concat, Reorder, Rotary}
    | {CacheWrite, Attention, Activation, Gated, Scale, SoftCap, Add, SelectRows}
)


@dataclass(frozen=True, kw_only=True)
class Program:
    """The last op's output is the logits."""

    ops: tuple[Op, ...]

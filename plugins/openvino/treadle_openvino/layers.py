"""Pieces of graph, each in the form that OpenVINO recognises and replaces with one kernel."""

import numpy as np
import torch
from torch import Tensor

from treadle.backend import GROUP_SIZE
from treadle_openvino.library import Node, ops, ov
from treadle_openvino.weights import PackedWeight

_CODE_TYPES = {"sym_int4": "i4", "sym_int8": "i8", "bf16": "bf16", "fp32": "f32"}


def parameter(name: str, element_type: str, shape: list[int]) -> Node:
    node = ops.parameter(shape, getattr(ov.Type, element_type), name=name)
    node.output(0).set_names({name})
    return node


def width(x: Node) -> int:
    return int(x.get_partial_shape()[1].get_length())


def reshape_rows(x: Node, *shape: int) -> Node:
    return ops.reshape(x, [0, *shape], special_zero=True).output(0)


def resize_last_axis(x: Node, size: int) -> Node:
    """Cuts it, or pads it with zeros."""
    *others, last = x.get_partial_shape()
    if last.get_length() == size:
        return x
    zeros = [0] * len(others)
    return ops.pad(x, [*zeros, 0], [*zeros, size - last.get_length()], "constant").output(0)


def embed(tokens: Node, weight: PackedWeight) -> Node:
    return resize_last_axis(ops.gather(_values(weight), tokens, 0).output(0), weight.columns)


def linear(x: Node, weight: PackedWeight, bias: Tensor | None = None) -> Node:
    product = ops.matmul(resize_last_axis(x, weight.padded_columns), _values(weight), False, True)
    return (product if bias is None else ops.add(product, bias.numpy()[None])).output(0)


def rms_norm(x: Node, weight: Tensor, epsilon: float) -> Node:
    mean_square = ops.reduce_mean(ops.power(x, np.float32(2)), [-1], keep_dims=True)
    inverse = ops.power(ops.sqrt(ops.add(mean_square, np.float32(epsilon))), np.float32(-1))
    return ops.multiply(weight.numpy()[None], ops.multiply(x, inverse)).output(0)


def gated_silu(x: Node) -> Node:
    gate, up = ops.variadic_split(x, 1, [width(x) // 2] * 2).outputs()
    return ops.multiply(ops.swish(gate), up).output(0)


def rotary_angles(positions: Node, frequencies: tuple[float, ...]) -> tuple[Node, Node]:
    """The cosines and the sines, as [tokens, 1, 1, head_size]."""
    column = reshape_rows(ops.convert(positions, "f32"), 1, 1, 1)
    angles = ops.multiply(column, np.array([[[frequencies * 2]]], np.float32))
    return ops.cos(angles).output(0), ops.sin(angles).output(0)


def rotate(x: Node, cos: Node, sin: Node) -> Node:
    size = cos.get_partial_shape()[3].get_length()
    heads = reshape_rows(x, width(x) // size, 1, size)
    left = ops.slice(heads, [0], [size // 2], [1], [3])
    right = ops.slice(heads, [size // 2], [np.iinfo(np.int64).max], [1], [3])
    turned = ops.concat([ops.multiply(right, np.float32(-1)), left], -1)
    return reshape_rows(ops.add(ops.multiply(heads, cos), ops.multiply(turned, sin)), width(x))


def _values(weight: PackedWeight) -> Node:
    """[rows, padded columns]. OpenVINO folds these steps into the kernel that reads the codes."""
    rows, columns = len(weight.codes), weight.padded_columns
    code_type = _CODE_TYPES[weight.format]
    if weight.scales is None:
        values = _constant(weight.codes, code_type, [rows, columns])
        if code_type != "f32":
            values = ops.convert(values, "f32")
            values.get_rt_info()["decompression_0"] = ""  # or it is widened once and for all
        return values
    groups = [rows, columns // GROUP_SIZE]
    # In float32, as a code times a float16 scale can overflow float16.
    codes = ops.convert(_constant(weight.codes, code_type, [*groups, GROUP_SIZE]), "f32")
    scales = ops.convert(_constant(weight.scales, "f16", [*groups, 1]), "f32")
    return ops.reshape(ops.multiply(codes, scales), [rows, columns], special_zero=False)


def _constant(data: Tensor, element_type: str, shape: list[int]) -> Node:
    """Shares the tensor's memory, and does not keep it alive."""
    view = ov.Tensor(
        data.view(torch.uint8).numpy(), ov.Shape(shape), getattr(ov.Type, element_type)
    )
    return ov.op.Constant(view, shared_memory=True)

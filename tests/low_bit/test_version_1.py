"""Folders of format version 1 exist, so what this file builds must open in every release.

It follows docs/quantization.md, byte by byte, and shares no code with the writer. Never change it.
"""

import json
import math
import random
import struct

import pytest
import torch

from treadle import TreadleError
from treadle.models.layout import WeightSource
from treadle.models.loading import open_checkpoint, read_values

NF4 = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)
# Bits, least code, columns in a group, offsets, units.
GROUPED = {
    "sym_int4": (4, -8, 32, False, False),
    "asym_int4": (4, 0, 32, True, False),
    "nf4": (4, 0, 32, False, False),
    "sym_int5": (5, -16, 32, False, False),
    "asym_int5": (5, 0, 32, True, False),
    "sym_int8": (8, -128, 32, False, False),
    "q4_k": (4, 0, 32, True, True),
    "q5_k": (5, 0, 32, True, True),
    "q6_k": (6, -32, 16, False, True),
}
LETTERS = {"U8": "B", "I8": "b", "F16": "e", "F32": "f", "I32": "i"}


def field(dtype, rows):
    numbers = [number for row in rows for number in row]
    return (
        dtype,
        [len(rows), len(rows[0])],
        struct.pack(f"<{len(numbers)}{LETTERS[dtype]}", *numbers),
    )


def plane(numbers, bits):
    data = [0] * math.ceil(len(numbers) * bits / 8)
    for column, number in enumerate(numbers):
        data[column % len(data)] |= number << bits * (column // len(data))
    return data


def write(folder, format, shape, fields, version=1):
    header, data = {}, b""
    for name, (dtype, size, content) in fields.items():
        span = [len(data), len(data) + len(content)]
        header[f"w.{name}"] = {"dtype": dtype, "shape": size, "data_offsets": span}
        data += content
    text = json.dumps(header).encode()
    (folder / "treadle-00001.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    entry = {"file": "treadle-00001.safetensors", "format": format, "shape": shape}
    manifest = {"format_version": version, "tensors": {"w": entry}}
    (folder / "treadle.json").write_text(json.dumps(manifest))
    (folder / "config.json").write_text("{}")


def read(folder, shape):
    source = WeightSource({"w": tuple(shape)})
    return torch.cat(list(read_values(open_checkpoint(folder), source))).tolist()


@pytest.mark.parametrize("format", GROUPED)
def test_grouped_formats(tmp_path, format):
    bits, least, group, has_offsets, has_units = GROUPED[format]
    rows, columns, rng = 3, 512 if has_units else 77, random.Random(0)

    def draw(width, choices):
        return [rng.choices(choices, k=width) for _ in range(rows)]

    codes = draw(columns, range(least, least + 2**bits))
    if bits == 8:
        fields = {"codes": field("I8", codes)}
    else:
        fields = {"codes": field("U8", [plane([(c - least) % 16 for c in r], 4) for r in codes])}
    if bits in (5, 6):
        high = [plane([(code - least) // 16 for code in row], bits - 4) for row in codes]
        fields["high_bits"] = field("U8", high)

    def factors(name):
        each = draw(math.ceil(columns / group), range(-20, 20))
        units = draw(math.ceil(columns / 256), [0.5, -0.25, 2] if has_units else [1])
        fields[f"{name}s"] = field("I8" if has_units else "F16", each)
        if has_units:
            fields[f"{name}_units"] = field("F16", units)
        return lambda row, column: each[row][column // group] * units[row][column // 256]

    scale, offset = factors("scale"), factors("offset") if has_offsets else lambda *_: 0
    write(tmp_path, format, [rows, columns], fields)
    assert read(tmp_path, [rows, columns]) == [
        [(NF4[q] if format == "nf4" else q) * scale(r, c) + offset(r, c) for c, q in enumerate(row)]
        for r, row in enumerate(codes)
    ]


@pytest.mark.parametrize(
    ("format", "name", "dtype", "data"),
    [
        ("fp8_e5m2", "codes", "F8_E5M2", "3a bc"),
        ("fp8_e4m3", "codes", "F8_E4M3", "34 b8"),
        ("fp16", "values", "F16", "003e 00c0"),
        ("bf16", "values", "BF16", "c03f 00c0"),
        ("fp32", "values", "F32", "0000c03f 000000c0"),
    ],
)
def test_float_formats(tmp_path, format, name, dtype, data):
    scales = {"scales": field("F32", [[2]])} if name == "codes" else {}
    write(tmp_path, format, [1, 2], {name: (dtype, [1, 2], bytes.fromhex(data)), **scales})
    assert read(tmp_path, [1, 2]) == [[1.5, -2]]


def test_a_vector(tmp_path):
    write(tmp_path, "fp32", [2], {"values": ("F32", [2], struct.pack("<2f", 1.5, -2))})
    assert read(tmp_path, [2]) == [1.5, -2]


def test_an_order_of_columns(tmp_path):
    fields = {"codes": field("I8", [[10, 20, 30]]), "scales": field("F16", [[1]])}
    write(
        tmp_path, "sym_int8", [1, 3], {**fields, "order": ("I32", [3], struct.pack("<3i", 2, 0, 1))}
    )
    assert read(tmp_path, [1, 3]) == [[20, 30, 10]]


def test_a_far_later_version_is_refused(tmp_path):
    write(tmp_path, "fp32", [1, 1], {"values": field("F32", [[1]])}, version=1000)
    with pytest.raises(TreadleError, match=r"format version 1000.*Upgrade Treadle"):
        open_checkpoint(tmp_path)

"""Reads a GGUF file's tensors, by the file's own names and in its own order."""

from collections.abc import Iterator, KeysView

import torch
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from treadle.backend import ALL_FORMATS, Weight
from treadle.checkpoints.checkpoint import FLOAT_FORMATS, WHOLE, Region, Stored
from treadle.checkpoints.gguf.blocks import unpack
from treadle.checkpoints.gguf.header import TENSOR_FORMATS, Header
from treadle.errors import TreadleError


class GgufWeights:
    def __init__(self, header: Header) -> None:
        self._entries = header.tensors

    @property
    def names(self) -> KeysView[str]:
        return self._entries.keys()

    def stored(self, name: str) -> Stored:
        entry = self._entries[name]
        format = TENSOR_FORMATS[entry.kind.name]
        return Stored(file=entry.file, shape=entry.shape, format=format, is_prepared=True)

    def read(self, name: str, region: Region = WHOLE) -> Iterator[Tensor | Weight]:
        whole = self._entries[name]
        entry = whole if region.index is None else whole.at(region.index)
        format, (block_values, block_bytes) = self.stored(name).format, GGML_QUANT_SIZES[entry.kind]
        wanted = slice(None)
        if columns := region.columns:
            if columns.start % block_values or columns.stop % block_values:
                raise TreadleError(
                    f"{name} in {entry.file} is read in pieces, which would cut the blocks of "
                    f"{entry.kind.name}. Use a file that has it in Q8_0."
                )
            wanted = slice(columns.start // block_values, columns.stop // block_values)
        for rows in region.runs(whole.shape):
            count = rows.stop - rows.start
            data = torch.frombuffer(entry.read(rows), dtype=torch.uint8)
            blocks = data.view(count, -1, block_bytes)[:, wanted].reshape(-1, block_bytes)
            if format in FLOAT_FORMATS:
                values = blocks.view(ALL_FORMATS[format].dtype).float()
                yield values.view(count, -1) if len(entry.shape) > 1 else values.view(count)
            else:
                yield unpack(blocks.numpy(), format, count)

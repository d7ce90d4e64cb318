"""Reads a GGUF file's tensors, and undoes what llama.cpp's converter did to them."""

from collections.abc import Iterator, KeysView
from pathlib import Path

import torch
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from treadle.backend import WEIGHT_FORMATS, Weight
from treadle.checkpoints.checkpoint import Stored, row_runs
from treadle.checkpoints.gguf.blocks import unpack
from treadle.checkpoints.gguf.config import model_config
from treadle.checkpoints.gguf.header import TENSOR_FORMATS, read_header
from treadle.checkpoints.gguf.names import architecture_of, renamed_tensors


class GgufWeights:
    def __init__(self, path: Path) -> None:
        header = read_header(path)
        self._architecture = architecture_of(header)
        self._entries = renamed_tensors(header)
        self._head_size: int = model_config(header).get("head_dim", 1)

    @property
    def names(self) -> KeysView[str]:
        return self._entries.keys()

    def stored(self, name: str) -> Stored:
        entry = self._entries[name]
        format = TENSOR_FORMATS[entry.kind.name]
        return Stored(file=entry.file, shape=entry.shape, format=format, is_prepared=True)

    def read(self, name: str) -> Iterator[Tensor | Weight]:
        entry, stored = self._entries[name], self.stored(name)
        # llama.cpp turns neighbouring rows of a Llama's head, where transformers turns its halves.
        is_interleaved = self._architecture == "llama" and (
            ".q_proj." in name or ".k_proj." in name
        )
        has_one_added = self._architecture.startswith("gemma") and name.endswith("norm.weight")
        for rows in row_runs(entry.shape, multiple=self._head_size):
            data = torch.frombuffer(entry.read(rows), dtype=torch.uint8)
            if is_interleaved:
                data = data.view(-1, self._head_size // 2, 2, entry.row_bytes)
                data = data.transpose(1, 2).flatten()
            if stored.is_quantized:
                blocks = data.view(-1, GGML_QUANT_SIZES[entry.kind][1]).numpy()
                yield unpack(blocks, stored.format, rows.stop - rows.start)
            else:
                values = data.view(WEIGHT_FORMATS[stored.format].dtype).float()
                values = values.view(-1, *entry.shape[1:])
                yield values - 1 if has_one_added else values

"""Reads the MXFP4 weights of gpt-oss's safetensors files, with their codes kept as they are.

A stack of matrices NAME is stored as two tensors of bytes. NAME_blocks is [experts, rows, groups,
16], with two neighbouring codes in each byte, the first in its low bits. NAME_scales has the
exponent of each group.
"""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from treadle.backend import GROUP_SIZE, Weight
from treadle.checkpoints.checkpoint import WHOLE, Region, Stored
from treadle.checkpoints.safetensors import TensorFiles
from treadle.errors import TreadleError

_BLOCKS, _SCALES = "_blocks", "_scales"


class Mxfp4Checkpoint:
    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self._packed = {n.removesuffix(_BLOCKS) for n in files.names if n.endswith(_BLOCKS)}
        self.names: Collection[str] = {*files.names, *self._packed}

    def stored(self, name: str) -> Stored:
        if name not in self._packed:
            return self._files.stored(name)
        blocks, scales = (self._files.entries.get(name + part) for part in (_BLOCKS, _SCALES))
        assert blocks is not None
        if (
            scales is None
            or (blocks.dtype, scales.dtype, len(scales.shape)) != ("U8", "U8", 3)
            or blocks.shape != (*scales.shape, GROUP_SIZE // 2)
        ):
            raise TreadleError(
                f"{name}{_BLOCKS} in {blocks.file} and its scales do not form an MXFP4 weight. "
                "Download the model again."
            )
        shape = (*scales.shape[:2], scales.shape[2] * GROUP_SIZE)
        return Stored(file=blocks.file, shape=shape, format="mxfp4", is_prepared=True)

    def read(self, name: str, region: Region = WHOLE) -> Iterator[Tensor | Weight]:
        if name not in self._packed:
            yield from self._files.read(name, region)
            return
        for rows in region.runs(self.stored(name).shape):
            pairs = self._files.mapped(name + _BLOCKS, region.index, rows)
            codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).view(torch.int8)
            scales = self._files.mapped(name + _SCALES, region.index, rows).clone()
            yield Weight(format="mxfp4", codes=codes, scales=scales)

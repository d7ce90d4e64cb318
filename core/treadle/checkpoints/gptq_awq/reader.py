"""Reads GPTQ, AWQ and compressed-tensors checkpoints, with their codes kept as they are."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from treadle.backend import GROUP_SIZE, WEIGHT_FORMATS, Weight
from treadle.checkpoints.checkpoint import WHOLE, Region, Stored
from treadle.checkpoints.gptq_awq import packings
from treadle.checkpoints.gptq_awq.packings import Packing
from treadle.checkpoints.gptq_awq.schemes import Scheme
from treadle.checkpoints.safetensors import TensorFiles
from treadle.errors import TreadleError, describe

# For each method: its reader, and the tensor that only its quantized modules have.
_METHODS = {
    "gptq": (packings.gptq, ".qweight"),
    "awq": (packings.awq, ".qweight"),
    "compressed-tensors": (packings.compressed, ".weight_scale"),
}


class PackedCheckpoint:
    def __init__(self, files: TensorFiles, scheme: Scheme) -> None:
        self._files, self._scheme = files, scheme
        self._reader, mark = _METHODS[scheme.method]
        self._quantized: dict[str, Path] = {}
        self._stored: dict[str, Stored] = {}
        for name, entry in files.entries.items():
            if name.endswith(mark):
                self._quantized[name.removesuffix(mark) + ".weight"] = entry.file
            elif name.endswith(".act.scales"):
                raise TreadleError(
                    f"{entry.file} scales activations by {name}, which is not supported. "
                    "Use the unquantized model with --load-in-low-bit."
                )
        self.names: Collection[str] = {*files.names, *self._quantized}

    def stored(self, name: str) -> Stored:
        if name not in self._quantized:
            return self._files.stored(name)
        if name not in self._stored:
            with self._packing(name) as packing:
                order, _ = self._arrange(packing)
                self._stored[name] = Stored(
                    file=self._quantized[name],
                    shape=packing.shape,
                    format=self._format(packing),
                    is_prepared=True,
                    order=None if order is None else tuple(order.tolist()),
                )
        return self._stored[name]

    def read(self, name: str, region: Region = WHOLE) -> Iterator[Tensor | Weight]:
        if name not in self._quantized:
            yield from self._files.read(name, region)
            return
        if region.columns:
            raise TreadleError(
                f"{name} is quantized, and is too large to load in one piece. "
                "Use the unquantized model with --load-in-low-bit."
            )
        format = self.stored(name).format
        traits = WEIGHT_FORMATS[format]
        with self._packing(name) as packing:
            (order, groups), all_codes = self._arrange(packing), packing.codes()
            for rows in region.runs(packing.shape):
                codes = all_codes[rows, : packing.shape[1]]
                codes = codes if order is None else codes[:, order]
                scales, offsets = packing.scales[rows][:, groups].half(), None
                if traits.has_offsets and packing.zeros is not None:
                    offsets = (packing.zeros[rows][:, groups] * -scales.float()).half()
                # In eight bits the subtraction wraps around, and leaves the signed code.
                codes = (codes - abs(traits.least)).view(torch.int8)
                yield Weight(format=format, codes=codes, scales=scales, offsets=offsets)

    @contextmanager
    def _packing(self, name: str) -> Iterator[Packing]:
        module = name.removesuffix(".weight")
        try:
            yield self._reader(self._files, module, self._scheme)
        except (LookupError, ValueError, RuntimeError, ArithmeticError) as error:
            raise TreadleError(
                f"{module} in {self._quantized[name]} cannot be read as {self._scheme.method} "
                f"({describe(error)}). Use the unquantized model with --load-in-low-bit."
            ) from error

    def _format(self, packing: Packing) -> str:
        if packing.zeros is None or bool((packing.zeros == 2 ** (packing.bits - 1)).all()):
            return f"sym_int{packing.bits}"
        if self._scheme.is_symmetric:
            # Most often a file in one of GPTQ's two formats that claims to be in the other.
            raise ValueError("its zero points contradict its symmetric config")
        if packing.bits != 4:
            raise ValueError("it has zero points for 8-bit codes")
        return "asym_int4"

    def _arrange(self, packing: Packing) -> tuple[Tensor | None, Tensor]:
        """An order of the columns that keeps groups together, and the group of each run of them."""
        (rows, columns), count = packing.shape, packing.scales.shape[1]
        groups = packing.groups
        if groups is None:
            sizes = [size for size in (*self._scheme.group_sizes, columns) if size > 0]
            if not (fitting := [size for size in sizes if -(-columns // size) == count]):
                raise ValueError(f"its {count} groups do not match the config's group_size")
            groups = torch.arange(columns) // fitting[0]
        zeros = packing.scales if packing.zeros is None else packing.zeros
        if len(groups) != columns or not packing.scales.shape == zeros.shape == (rows, count):
            raise ValueError("the shapes of its tensors disagree")
        ranked, order = groups.long().sort(stable=True)
        runs = ranked[::GROUP_SIZE]
        if runs[0] < 0 or not runs.repeat_interleave(GROUP_SIZE)[:columns].equal(ranked):
            raise ValueError(f"its groups are not multiples of {GROUP_SIZE} columns")
        return None if order.equal(torch.arange(columns)) else order, runs

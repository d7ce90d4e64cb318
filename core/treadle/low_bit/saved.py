"""Reads a folder that `treadle quantize` saved. docs/quantization.md specifies it."""

from collections.abc import Iterator, KeysView
from pathlib import Path

import torch
from torch import Tensor

from treadle.backend import WEIGHT_FORMATS, Weight
from treadle.backend.weights import UNIT_SIZE
from treadle.checkpoints.checkpoint import FLOAT_FORMATS, Stored, row_runs
from treadle.checkpoints.safetensors_files import SafetensorsFiles
from treadle.errors import TreadleError
from treadle.low_bit.manifest import MANIFEST, REMEDY, Entry, read_entries
from treadle.low_bit.packing import plane_bytes, planes, unpack


class SavedFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = read_entries(folder)
        for name, entry in self._entries.items():
            if entry.format not in (WEIGHT_FORMATS if len(entry.shape) == 2 else FLOAT_FORMATS):
                raise TreadleError(
                    f"In {folder / MANIFEST}, {name} has the unknown format {entry.format!r}. "
                    "Upgrade Treadle, or quantize the original model again with this release."
                )
        files = sorted({entry.file for entry in self._entries.values()})
        self._files = SafetensorsFiles(folder / file for file in files)

    @property
    def names(self) -> KeysView[str]:
        return self._entries.keys()

    def stored(self, name: str) -> Stored:
        entry, order = self._entries[name], None
        if f"{name}.order" in self._files.names:
            order = tuple(self._field(name, "order", torch.int32, entry.shape[1:]).tolist())
            if sorted(order) != list(range(len(order))):
                raise self._damaged(name, "order")
        path = self._folder / entry.file
        return Stored(
            file=path, shape=entry.shape, format=entry.format, is_prepared=True, order=order
        )

    def read(self, name: str) -> Iterator[Tensor | Weight]:
        entry = self._entries[name]
        traits = WEIGHT_FORMATS[entry.format]
        whole = {field: self._field(name, field, *kind) for field, kind in _fields(entry).items()}
        for rows in row_runs(entry.shape):
            run = {field: tensor[rows] for field, tensor in whole.items()}
            if entry.format in FLOAT_FORMATS:
                yield run["values"].float()
                continue
            if packed := {plane: run.pop(plane) for plane in planes(traits)}:
                run["codes"] = unpack(packed, traits, entry.shape[1])
            yield Weight(format=entry.format, **run)

    def _field(self, name: str, field: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if f"{name}.{field}" not in self._files.names:
            raise self._damaged(name, field)
        tensor = self._files.raw(f"{name}.{field}")
        if tensor.dtype != dtype or tensor.shape != shape:
            raise self._damaged(name, field)
        return tensor

    def _damaged(self, name: str, field: str) -> TreadleError:
        return TreadleError(
            f"{name}.{field} in {self._folder / self._entries[name].file} is missing, or is not "
            f"what {MANIFEST} describes. {REMEDY}"
        )


def _fields(entry: Entry) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The type and shape of each tensor that the entry is stored as."""
    traits = WEIGHT_FORMATS[entry.format]
    if entry.format in FLOAT_FORMATS:
        return {"values": (traits.dtype, entry.shape)}
    rows, columns = entry.shape
    fields = {"codes": (traits.dtype, columns)}
    for plane, bits in planes(traits).items():
        fields[plane] = torch.uint8, plane_bytes(columns, bits)
    if traits.group is None:
        fields["scales"] = torch.float32, 1
    else:
        for factor in ("scale", "offset") if traits.has_offsets else ("scale",):
            dtype = torch.int8 if traits.has_units else torch.float16
            fields[f"{factor}s"] = dtype, -(-columns // traits.group)
            if traits.has_units:
                fields[f"{factor}_units"] = torch.float16, columns // UNIT_SIZE
    return {field: (dtype, (rows, width)) for field, (dtype, width) in fields.items()}

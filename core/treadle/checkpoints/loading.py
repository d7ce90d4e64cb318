"""Streams a checkpoint into a backend, one weight at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

from treadle.backend import WEIGHT_FORMATS, Weight, WeightLoader
from treadle.checkpoints.quantize import quantize
from treadle.checkpoints.safetensors_files import Checkpoint
from treadle.errors import TreadleError
from treadle.models.layout import WeightSource


def weight_bytes(sources: Mapping[str, WeightSource], format: str) -> int:
    formats = ((s, WEIGHT_FORMATS[_format_of(s, format)]) for s in sources.values())
    return int(sum(source.size * traits.bytes_per_value for source, traits in formats))


def load_weights(
    checkpoint: Checkpoint, sources: Mapping[str, WeightSource], format: str, loader: WeightLoader
) -> dict[str, Any]:
    for source in sources.values():
        for name, shape in source.parts.items():
            checkpoint.check(name, shape)
    # A weight is briefly held twice. The largest go first, while there is most room.
    order = sorted(sources, key=lambda name: not sources[name].is_vocabulary)
    loaded: dict[str, Any] = {}
    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task(f"Loading as {format}", total=sum(s.size for s in sources.values()))

        def read(source: WeightSource) -> Iterator[Tensor]:
            for name, shape in source.parts.items():
                for rows in checkpoint.read(name, shape):
                    yield rows
                    progress.advance(bar, rows.numel())

        for name in order:
            source = sources[name]
            if len(source.shape) == 1:
                loaded[name] = torch.cat(list(read(source)))
            else:
                loaded[name] = loader.load(_gather(name, source, format, read(source)))
    return loaded


def _format_of(source: WeightSource, format: str) -> str:
    if len(source.shape) == 1:
        return "fp32"
    return "sym_int8" if source.is_vocabulary and format == "sym_int4" else format


def _gather(name: str, source: WeightSource, format: str, runs: Iterator[Tensor]) -> Weight:
    whole, row = None, 0
    for values in runs:
        run = quantize(values, _format_of(source, format))
        whole = whole or _empty_like(run, source.shape[0])
        whole.codes[row : row + len(values)] = run.codes
        if whole.scales is not None and run.scales is not None:
            if not run.scales.isfinite().all():
                raise TreadleError(f"{name} holds NaN or huge values. Use an undamaged checkpoint.")
            whole.scales[row : row + len(values)] = run.scales
        row += len(values)
    if whole is None:
        raise TreadleError(f"{name} is empty. Correct the sizes in config.json.")
    return whole


def _empty_like(run: Weight, rows: int) -> Weight:
    scales = None if run.scales is None else run.scales.new_empty(rows, run.scales.shape[1])
    return Weight(format=run.format, codes=run.codes.new_empty(rows, run.shape[1]), scales=scales)

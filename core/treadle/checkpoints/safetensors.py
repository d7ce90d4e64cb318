"""Files of named tensors, read a few rows at a time. Most are safetensors, sharded or not."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, KeysView
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.checkpoints.checkpoint import Stored, row_runs
from treadle.checkpoints.folder import unreadable
from treadle.errors import TreadleError

_FORMATS = {"F16": "fp16", "BF16": "bf16", "F32": "fp32", "F64": "fp32"}
# Left on the names by torch.compile, and by training on several devices.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class TensorFiles(ABC):
    """A Checkpoint of floats."""

    def __init__(self, entries: list[TensorInfo]) -> None:
        self.entries = {
            ".".join(part for part in entry.key.split(".") if part not in _WRAPPERS): entry
            for entry in entries
        }

    @property
    def names(self) -> KeysView[str]:
        return self.entries.keys()

    def stored(self, name: str) -> Stored:
        entry = self.entries[name]
        if entry.dtype not in _FORMATS:
            raise TreadleError(
                f"{name} in {entry.file} is {entry.dtype}, and the model needs floats. "
                "Check that config.json and the weights belong together."
            )
        return Stored(file=entry.file, shape=entry.shape, format=_FORMATS[entry.dtype])

    def read(self, name: str) -> Iterator[Tensor]:
        for rows in row_runs(self.entries[name].shape):
            yield self.raw(name, rows).float()

    @abstractmethod
    def raw(self, name: str, rows: slice | None = None) -> Tensor:
        """A copy of these rows, or of all, in the type that the file has them in."""


class SafetensorsFiles(TensorFiles):
    def __init__(self, paths: Iterable[Path]) -> None:
        entries = []
        for path in paths:
            with _open(path) as file:
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    entries.append(TensorInfo(path, key, tuple(part.get_shape()), part.get_dtype()))
        super().__init__(entries)

    def raw(self, name: str, rows: slice | None = None) -> Tensor:
        entry = self.entries[name]
        # Opened anew each time, so that pages already read do not stay mapped.
        with _open(entry.file) as file:
            part: Tensor = file.get_slice(entry.key)[rows] if rows else file.get_tensor(entry.key)
        return part.clone()


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise unreadable(path, error) from error

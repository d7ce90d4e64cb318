"""Files of named tensors, read a few rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, KeysView
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from treadle.checkpoints.checkpoint import Stored, row_runs
from treadle.errors import TreadleError

_FORMATS = {"F16": "fp16", "BF16": "bf16", "F32": "fp32", "F64": "fp32"}
# Left on the names by torch.compile, and by training on several devices.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class Entry:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it


class TensorFiles(ABC):
    """A Checkpoint of floats."""

    def __init__(self, entries: list[Entry]) -> None:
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

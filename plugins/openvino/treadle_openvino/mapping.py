"""Moves a tensor into a mapped file, whose pages the system can drop when it needs the memory.

OpenVINO computes from its own repacked copy of a weight, yet the original has to stay readable.
"""

import logging
import tempfile
from pathlib import Path

import torch
from torch import Tensor

_log = logging.getLogger(__name__)
_SMALLEST_BYTES = 256 * 1024


class FileMapper:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_usable = True

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < _SMALLEST_BYTES or not self._is_usable:
            return tensor
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            # The name goes at once. The disk space comes back when the mapping does.
            with tempfile.NamedTemporaryFile(dir=self._folder) as file:
                file.write(tensor.view(torch.uint8).numpy().data)
                file.flush()
                mapped = torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype)
        except OSError as error:
            self._is_usable = False
            _log.warning(
                "Weights will take twice their size in memory, as %s cannot be written: %s. "
                "Name a writable folder with --backend-option cache_dir=FOLDER.",
                *(self._folder, error.strerror),
            )
            return tensor
        return mapped.view(tensor.shape)

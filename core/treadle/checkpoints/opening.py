"""Chooses the reader for a model's weights."""

import glob
import logging
import os
from pathlib import Path

from treadle.checkpoints.checkpoint import Checkpoint
from treadle.checkpoints.folder import GGUF_POINTER, read_config
from treadle.checkpoints.packed import PackedCheckpoint
from treadle.checkpoints.pytorch_files import PytorchFiles
from treadle.checkpoints.safetensors_files import SafetensorsFiles
from treadle.checkpoints.schemes import read_scheme
from treadle.checkpoints.tensor_files import TensorFiles
from treadle.checkpoints.weight_files import weight_names
from treadle.low_bit.manifest import is_saved
from treadle.low_bit.saved import SavedFolder

_log = logging.getLogger(__name__)


def open_checkpoint(folder: Path, load_format: str = "auto") -> Checkpoint:
    """`folder` is what `find_model` returned."""
    if is_saved(folder):
        return SavedFolder(folder)
    if (folder / GGUF_POINTER).exists():
        from treadle.checkpoints.gguf.weights import GgufWeights  # slow to import

        return GgufWeights(Path(os.fsdecode((folder / GGUF_POINTER).read_bytes())))
    files = _tensor_files(folder, load_format)
    if (scheme := read_scheme(folder)) is None:
        return files
    if scheme.rounds_activations:
        _log.info(
            "The checkpoint's integer weights are kept. Activations and the KV cache are rounded "
            "as the backend rounds them, not by the checkpoint's own scales."
        )
    return PackedCheckpoint(files, scheme)


def _tensor_files(folder: Path, load_format: str) -> TensorFiles:
    present = [path.name for path in folder.iterdir()]
    paths = [folder / name for name in weight_names(folder, present, load_format)]
    if shards := sorted(folder.glob(f"{glob.escape(paths[0].stem)}-*-of-*{paths[0].suffix}")):
        _log.warning("Using %s and not %s beside it. Remove the older.", paths[0], shards[0].name)
    if paths[0].suffix == ".safetensors":
        return SafetensorsFiles(paths)
    return PytorchFiles(paths, is_tied=read_config(folder).tie_word_embeddings)

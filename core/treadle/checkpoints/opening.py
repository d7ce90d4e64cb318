"""Chooses the reader for a model's weights."""

from pathlib import Path

from treadle.checkpoints.checkpoint import Checkpoint
from treadle.checkpoints.safetensors_files import SafetensorsFiles, weight_files
from treadle.low_bit.manifest import is_saved
from treadle.low_bit.saved import SavedFolder


def open_checkpoint(model: Path) -> Checkpoint:
    """`model` is what `find_model` returned."""
    if is_saved(model):
        return SavedFolder(model)
    return SafetensorsFiles(weight_files(model))

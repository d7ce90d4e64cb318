"""Chooses the reader for a model's weights."""

from pathlib import Path

from treadle.checkpoints.checkpoint import Checkpoint
from treadle.checkpoints.safetensors_files import SafetensorsFiles, weight_files


def open_checkpoint(model: Path) -> Checkpoint:
    """`model` is what `find_model` returned."""
    return SafetensorsFiles(weight_files(model))

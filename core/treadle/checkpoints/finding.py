"""From the model's name in the settings to its files."""

from pathlib import Path

from treadle.checkpoints.folder import find_folder
from treadle.config import EngineConfig
from treadle.models.support import check_supported


def find_model(config: EngineConfig) -> Path:
    return find_folder(config.model, check_supported)

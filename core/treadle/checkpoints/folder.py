"""Finds a model's files, on disk or on the hub."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError, describe

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


def find_folder(model: str, check: Callable[[Path], None]) -> Path:
    """The folder for a path or a hub name. `check` sees it before any weights are fetched."""
    path = Path(model).expanduser()
    if path.is_dir():
        check(path)
        return path
    if path.exists():
        raise TreadleError(f"{model} is a file. Give the folder that holds config.json.")
    if not _HUB_NAME.fullmatch(model):
        raise TreadleError(
            f"There is no folder {model!r}. Give a model's folder, or a hub name like owner/model."
        )
    check(_download(model, _SMALL_FILES))
    return _download(model, [*_SMALL_FILES, "model*.safetensors"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects BOMs and UTF-16
    except FileNotFoundError:
        raise TreadleError(f"{path} is missing. Give the folder of a whole model.") from None
    except (OSError, ValueError) as error:
        raise TreadleError(f"{path} cannot be read ({describe(error)}). Correct it.") from None
    if not isinstance(content, dict):
        raise TreadleError(f"{path} does not hold a JSON object. Correct it.")
    return content


def read_config(folder: Path) -> Any:
    """transformers' view of config.json, with its defaults and in its current layout."""
    from transformers import AutoConfig  # slow to import

    path = folder / "config.json"
    settings = read_json(path)
    try:
        return AutoConfig.for_model(**settings)
    except Exception as error:
        raise TreadleError(f"{path} is not valid ({describe(error)}). Correct it.") from error


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Progress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # Delayed, so that a cached model starts without a row of finished bars.
            super().__init__(*args, **{**options, "delay": 2})  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Progress
        )
    except Exception as error:
        raise TreadleError(
            f"{model!r} is not a folder, and the hub did not supply it ({describe(error)}). Check "
            "the name and the network; a gated model needs `hf auth login`."
        ) from error
    return Path(folder)

"""--hf-overrides: a folder of links to a model's files, with a config.json of its own.

So every reader, in every process, sees the one config.
"""

import atexit
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import read_json
from treadle.config import merged
from treadle.errors import TreadleError, describe

# transformers keeps these inside rope_parameters, and older configs have them beside it.
_ROTARY_BASICS = ("rope_theta", "partial_rotary_factor")


def with_overrides(model: Path, overrides: Mapping[str, Any]) -> Path:
    """The folder lasts as long as this process."""
    if not overrides:
        return model
    config = _overridden(read_json(model / "config.json"), overrides)
    try:
        folder = Path(tempfile.mkdtemp(prefix="treadle-hf-overrides-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for path in model.iterdir():
            if path.name != "config.json":
                (folder / path.name).symlink_to(path.absolute())
        (folder / "config.json").write_text(json.dumps(config))
    except OSError as error:
        raise TreadleError(
            f"--hf-overrides cannot be applied ({describe(error)}). "
            "Set TMPDIR to a folder that can be written."
        ) from error
    return folder


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a setting is replaced whole, and a nested model's config is merged."""
    result, text = {**config, **overrides}, config.get("text_config")
    if isinstance(text, dict):
        if strays := sorted(overrides.keys() & text.keys() - config.keys()):
            raise TreadleError(
                f"This model has {strays[0]} in its text_config. "
                f"Give it as --hf-overrides.text_config.{strays[0]}."
            )
        if isinstance(overrides.get("text_config"), dict):
            result["text_config"] = _overridden(text, overrides["text_config"])
    return result | _rotary(config, overrides)


def _rotary(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """These have an old and a new spelling, and the file's must not hide the override's."""
    scalings = [name for name in ("rope_parameters", "rope_scaling") if name in overrides]
    basics = {name: overrides[name] for name in _ROTARY_BASICS if name in overrides}
    if not scalings and not basics:
        return {}
    saved = config.get("rope_parameters") or {}
    given = overrides[scalings[0]] or {} if scalings else config.get("rope_scaling") or saved
    if not isinstance(saved, dict) or not isinstance(given, dict):
        raise TreadleError("The rotary settings of --hf-overrides must be a JSON object.")
    if _is_by_layer_type(saved):
        if basics or not _is_by_layer_type(given):
            raise TreadleError(
                "This model has rotary settings for each type of layer. In --hf-overrides, give "
                f"rope_parameters for any of: {', '.join(saved)}."
            )
        return {"rope_scaling": None, "rope_parameters": merged(saved, given)}
    kept = {name: saved[name] for name in _ROTARY_BASICS if name in saved}
    # Under the name that the file uses, which decides the layers that it applies to in Gemma 3.
    name = "rope_parameters" if saved or _is_by_layer_type(given) else "rope_scaling"
    rotary = kept | given | (basics if saved or given else {})
    return {"rope_scaling": None, "rope_parameters": None, name: rotary or None}


def _is_by_layer_type(rotary: Mapping[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rotary.values())

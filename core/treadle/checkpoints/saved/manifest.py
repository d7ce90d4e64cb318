"""treadle.json, which marks a folder as saved by `treadle quantize` and lists what it holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import read_json
from treadle.errors import TreadleError

MANIFEST = "treadle.json"
VERSION = 1
REMEDY = "Copy the folder again, or make it anew with `treadle quantize`."


@dataclass(frozen=True, kw_only=True)
class SavedTensor:
    file: str
    format: str
    shape: tuple[int, ...]


def is_saved(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    version = manifest.get("format_version")
    if type(version) is not int or version < 1:
        raise TreadleError(f"{path} has no valid format_version. {REMEDY}")
    if version > VERSION:
        raise TreadleError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade Treadle, or quantize the original model again with this release."
        )
    return manifest


def read_entries(folder: Path) -> dict[str, SavedTensor]:
    path, tensors = folder / MANIFEST, read_manifest(folder).get("tensors")
    if not isinstance(tensors, dict):
        raise TreadleError(f"{path} lists no tensors. {REMEDY}")
    entries = {}
    for name, entry in tensors.items():
        match entry:
            case {"file": str(file), "format": str(format), "shape": [int()] | [int(), int()]} if (
                Path(file).name == file
            ):
                entries[name] = SavedTensor(file=file, format=format, shape=tuple(entry["shape"]))
            case _:
                raise TreadleError(f"In {path}, the entry for {name} is malformed. {REMEDY}")
    return entries

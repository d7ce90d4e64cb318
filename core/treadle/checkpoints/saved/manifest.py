"""treadle.json, which marks a folder as saved by `treadle quantize` and lists what it holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from treadle.checkpoints.folder import as_type, read_json
from treadle.errors import TreadleError

MANIFEST = "treadle.json"
VERSION = 1
REMEDY = "Copy the folder again, or make it anew with `treadle quantize`."


@dataclass(frozen=True, kw_only=True)
class SavedTensor:
    file: str
    format: str
    shape: Annotated[tuple[int, ...], Meta(min_length=1, max_length=2)]

    def __post_init__(self) -> None:
        if Path(self.file).name != self.file:
            raise ValueError("`file` must name a file in the same folder")


@dataclass(frozen=True)
class _Versioned:
    """All that a manifest of any version is sure to have."""

    format_version: Annotated[int, Meta(ge=1)]


def is_saved(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json(path)
    problem = f"{path} has no valid format_version"
    version = as_type(manifest, _Versioned, problem, REMEDY).format_version
    if version > VERSION:
        raise TreadleError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade Treadle, or quantize the original model again with this release."
        )
    return manifest


def read_entries(folder: Path) -> dict[str, SavedTensor]:
    path, listed = folder / MANIFEST, read_manifest(folder).get("tensors")
    tensors = as_type(listed, dict[str, Any], f"{path} lists no tensors", REMEDY)
    # One at a time, since msgspec's errors leave out the keys of a dict.
    return {
        name: as_type(entry, SavedTensor, f"In {path}, the entry for {name} is malformed", REMEDY)
        for name, entry in tensors.items()
    }

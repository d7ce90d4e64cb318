"""Says what is wrong with a file that could not be read."""

from contextlib import suppress
from pathlib import Path

from treadle.errors import TreadleError, describe

_LFS_POINTER = b"version https://git-lfs"
_DOWNLOAD = "It may be cut off: download it again."


def is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return False


def unreadable(path: Path, error: BaseException, remedy: str = _DOWNLOAD) -> TreadleError:
    if isinstance(error, PermissionError):
        return TreadleError(f"{path} may not be read by this user. Change its permissions.")
    if not path.exists():
        return TreadleError(f"{path} is missing. Download the whole model again.")
    if is_lfs_pointer(path):
        return TreadleError(
            f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder."
        )
    return TreadleError(f"{path} cannot be read ({describe(error)}). {remedy}")

"""Compiled models on disk: one folder for each, named by a digest of all that went into it."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

_log = logging.getLogger(__name__)
_ENTRY_PREFIX = "compiled-"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle" / "openvino"


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    limit: int  # bytes

    def entry(self, digest: str, size: int, fill: Callable[[Path], object]) -> Path | None:
        """The digest's folder, filled if it is new. None if about `size` bytes cannot be stored."""
        entry = self.folder / f"{_ENTRY_PREFIX}{digest}"
        try:
            if not entry.exists():
                if not self._make_room(size):
                    _log.info("Not caching the compiled model: %s has no room for it", self.folder)
                    return None
                self._add(entry, fill)
            os.utime(entry)
        except OSError as error:
            _log.warning(
                "Not caching the compiled model in %s: %s. "
                "Name a writable folder with --backend-option cache_dir=FOLDER.",
                *(self.folder, error.strerror),
            )
            return None
        return entry

    def _make_room(self, size: int) -> bool:
        """Deletes the least recently used. A server that has one mapped keeps running."""
        if size > self.limit:
            return False
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        held = size
        entries = self.folder.glob(f"{_ENTRY_PREFIX}*")
        for entry in sorted(entries, key=lambda path: path.stat().st_mtime, reverse=True):
            held += sum(file.stat().st_size for file in entry.rglob("*"))
            if held > self.limit:
                shutil.rmtree(entry, ignore_errors=True)
        return shutil.disk_usage(self.folder).free > 2 * size

    def _add(self, entry: Path, fill: Callable[[Path], object]) -> None:
        # The rename keeps other servers from reading half a file. What a killed one leaves here
        # has an entry's prefix, so it ages out like an entry.
        with tempfile.TemporaryDirectory(".partial", _ENTRY_PREFIX, self.folder) as scratch:
            filled = Path(scratch) / "entry"
            filled.mkdir()
            fill(filled)
            try:
                filled.rename(entry)
            except OSError:
                if not entry.exists():  # otherwise another server has just stored the same
                    raise

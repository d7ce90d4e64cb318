"""A model's repository on the hub, or without the hub its copy in the cache."""

import errno
import glob
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError, describe

_log = logging.getLogger(__name__)
_ANSWER_SECONDS = 10


class Repository:
    def __init__(
        self, name: str, revision: str | None, cache: str | None, token: str | None
    ) -> None:
        from huggingface_hub import model_info  # slow to import

        self._name, self._revision, self._cache = name, revision, cache
        self._token = token
        self._cached: Path | None = None
        try:
            # Asked first, and with a limit: a firewall that drops packets must not hang the start.
            info = model_info(name, revision=revision, token=token, timeout=_ANSWER_SECONDS)
            self.files = [file.rfilename for file in info.siblings or []]
        except Exception as error:
            self._cached = folder = self._cached_instead(error)
            self.files = [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]

    def fetch(self, names: Iterable[str]) -> Path:
        """The folder, with at least those of these files that exist."""
        try:
            return self._cached or self._snapshot([glob.escape(name) for name in names])
        except Exception as error:
            raise self._explain(error) from error

    def _cached_instead(self, error: Exception) -> Path:
        try:
            folder = self._snapshot([], local_files_only=True)
        except Exception:
            raise self._explain(error) from error
        _log.info("Using the cached %s, as the hub did not answer for it.", self._name)
        return folder

    def _snapshot(self, patterns: list[str], local_files_only: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Progress(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                # Delayed, so that a cached model starts without a row of finished bars.
                super().__init__(*args, **{**options, "delay": 2})  # type: ignore[no-untyped-call]

        folder = snapshot_download(
            self._name,
            revision=self._revision,
            cache_dir=self._cache,
            token=self._token,
            allow_patterns=patterns,
            local_files_only=local_files_only,
            tqdm_class=Progress,
        )
        return Path(folder)

    def _explain(self, error: Exception) -> TreadleError:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                why = "is gated. Accept its terms on its page, then set HF_TOKEN"
            case errors.RevisionNotFoundError():
                why = f"has no revision {self._revision!r}. Check --revision"
            case errors.RepositoryNotFoundError():
                why = "is neither a folder nor on the hub. Check the name; if private, set HF_TOKEN"
            case errors.OfflineModeIsEnabled():
                why = "is neither a folder nor in the cache. Unset HF_HUB_OFFLINE to download it"
            case OSError(filename=str()) | OSError(errno=errno.ENOSPC):
                why = f"cannot be saved ({describe(error)}). Give --download-dir a folder with room"
            case _:
                why = (
                    f"is not a folder, and the hub did not supply it ({describe(error)}). "
                    "Check the name and the network, or give the model's folder"
                )
        return TreadleError(f"{self._name!r} {why}.")

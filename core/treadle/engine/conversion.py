"""Loads a model's weights. For a rotated format, it smooths them first and keeps the result."""

import hashlib
import logging
from importlib.metadata import version
from pathlib import Path
from typing import Any

from treadle.backend import ALL_FORMATS, Weight
from treadle.checkpoints.checkpoint import Checkpoint
from treadle.checkpoints.saved.cache import DamagedEntryError, WeightCache
from treadle.checkpoints.saved.conversions import make_label
from treadle.config import EngineConfig
from treadle.engine.smoothing import measure_smoothing
from treadle.models.families import read_layout
from treadle.models.finding import find_small_files
from treadle.models.layout import ModelLayout, WeightSource
from treadle.models.loading import Loader, load_weights, read_weight
from treadle.models.planning import format_of, needs_smoothing
from treadle.resources import release_free_memory
from treadle.text.loading import open_tokenizer
from treadle.text.passages import SAMPLE, sample_passages

_log = logging.getLogger(__name__)
_SMALL_FILES = (".json", ".model", ".txt")  # the config and the tokenizer
_RECORD_BYTES = 200  # at most, beside its tensors


def load_converted(
    config: EngineConfig,
    folder: Path,
    checkpoint: Checkpoint,
    layout: ModelLayout,
    loader: Loader,
) -> dict[str, Any]:
    asked, sources = config.load_in_low_bit, layout.weights
    if not needs_smoothing(checkpoint, layout, asked):
        return load_weights(checkpoint, sources, asked, loader)

    def is_cached(source: WeightSource) -> bool:
        return ALL_FORMATS[format_of(checkpoint, source, asked)].is_rotated

    cache, key = WeightCache.of_user(), weights_key(config, folder, checkpoint, layout)
    if cache.has(key):
        try:
            with cache.reading(key) as next_weight:

                def recall(source: WeightSource) -> Weight:
                    if is_cached(source):
                        return next_weight("+".join(source.parts))
                    return read_weight(checkpoint, source, asked)

                _log.info("Reading the converted weights from %s", cache.path(key))
                return load_weights(checkpoint, sources, asked, loader, recall)
        except DamagedEntryError as error:
            _log.warning("%s is damaged (%s), and is made again.", cache.path(key), error)

    _log.info("Converting the weights to %s", asked)
    whole = read_layout(folder, checkpoint.names)  # as it is without --max-model-len
    passages = sample_passages(open_tokenizer(config, folder), whole)
    smoothing = measure_smoothing(checkpoint, whole, passages)
    release_free_memory()  # what the tokenizer and the float32 layers took
    size = sum(_bytes(s, format_of(checkpoint, s, asked)) for s in sources.values() if is_cached(s))
    with cache.writing(key, make_label(config.model, asked), size) as keep:

        def convert(source: WeightSource) -> Weight:
            weight = read_weight(checkpoint, source, asked, smoothing)
            if is_cached(source):
                keep("+".join(source.parts), weight)
            return weight

        return load_weights(checkpoint, sources, asked, loader, convert)


def weights_key(
    config: EngineConfig, folder: Path, checkpoint: Checkpoint, layout: ModelLayout
) -> str:
    """A digest of all that the converted weights depend on. Large files count by their status."""
    facts: list[object] = [version("treadle"), SAMPLE, config.load_in_low_bit, layout.weights]
    facts.append(tokenizer := None if config.tokenizer == config.model else config.tokenizer)
    parts = (name for source in layout.weights.values() for name in source.parts)
    for path in sorted({checkpoint.stored(name).file for name in parts}):
        status = path.stat()
        # A copy can keep a file's size and its time of modification, but not its ctime.
        facts += [path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    digest = hashlib.sha256(repr(facts).encode())
    folders = [folder, find_small_files(tokenizer, config)] if tokenizer else [folder]
    for path in (path for each in folders for path in sorted(each.iterdir())):
        if path.suffix in _SMALL_FILES and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _bytes(source: WeightSource, format: str) -> int:
    rows, columns = source.shape
    row_bytes = int(columns * ALL_FORMATS[format].bytes_per_value) + 2  # planes round up
    return rows * row_bytes + 4 * (rows + columns) + _RECORD_BYTES

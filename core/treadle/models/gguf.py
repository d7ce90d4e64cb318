"""Writes a GGUF file's metadata as the small files of a model's folder.

So everything but the reader of weights sees one kind of model.
"""

import atexit
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import GGUF_POINTER
from treadle.checkpoints.gguf.config import model_config
from treadle.checkpoints.gguf.header import Header, read_header
from treadle.checkpoints.gguf.names import renamed_tensors
from treadle.checkpoints.gguf.vocabulary import Vocabulary
from treadle.errors import TreadleError, describe

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def extract_metadata(path: Path, with_tokenizer: bool) -> Path:
    """The folder lasts as long as this process."""
    header = read_header(path)
    renamed_tensors(header)
    try:
        files = _small_files(header, with_tokenizer)
    except TreadleError:
        raise
    except Exception as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else f"is bad ({describe(error)})"
        raise TreadleError(f"The metadata of {path} {fault}. Convert the model again.") from error
    try:
        folder = Path(tempfile.mkdtemp(prefix="treadle-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        (folder / GGUF_POINTER).write_bytes(bytes(path.absolute()))
    except OSError as error:
        raise TreadleError(
            f"The tokenizer of {path} cannot be unpacked ({describe(error)}). "
            "Set TMPDIR to a folder that can be written."
        ) from error
    return folder


def _small_files(header: Header, with_tokenizer: bool) -> dict[str, str]:
    generation: dict[str, Any] = {
        ours: round(value, 6)  # stored as float32
        for theirs, ours in _SAMPLING.items()
        if (value := header.metadata.get(f"general.sampling.{theirs}")) is not None
    }
    files = {"config.json": json.dumps(model_config(header))}
    if with_tokenizer or "tokenizer.ggml.tokens" in header.metadata:
        vocabulary = Vocabulary(header)
        generation["eos_token_id"] = vocabulary.end_tokens()
        files["tokenizer_config.json"] = json.dumps(vocabulary.settings())
        if with_tokenizer:
            files["tokenizer.json"] = vocabulary.tokenizer().to_str()
    return files | {"generation_config.json": json.dumps(generation)}

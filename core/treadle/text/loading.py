"""Opens a model's tokenizer, with its chat template."""

from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import read_config
from treadle.config import EngineConfig
from treadle.errors import TreadleError, describe
from treadle.text.tokenizer import Tokenizer


def open_tokenizer(config: EngineConfig, folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer  # slow to import

    settings = read_config(folder)
    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            folder, config=settings, trust_remote_code=False
        )
        # Without its files, transformers quietly makes a tokenizer that knows no words.
        if "a" not in loaded.decode(loaded.encode("a", add_special_tokens=False)[:1]):
            raise ValueError("it has no vocabulary")
        return Tokenizer(loaded)
    except Exception as error:
        raise TreadleError(
            f"The tokenizer in {folder} cannot be loaded ({describe(error)}). "
            "Copy tokenizer.json and tokenizer_config.json from the original model."
        ) from error

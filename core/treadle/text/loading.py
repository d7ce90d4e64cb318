"""Opens a model's tokenizer, with its chat template."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import is_lfs_pointer, read_config, read_json, read_text, unreadable
from treadle.config import EngineConfig
from treadle.errors import TreadleError, describe
from treadle.models.finding import find_small_files
from treadle.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_TEXT_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja"),
)
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content or '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def open_tokenizer(config: EngineConfig, folder: Path) -> Tokenizer:
    """It always has a chat template."""
    given = None if config.chat_template is None else _given_template(config.chat_template)
    source = folder
    if config.tokenizer is not None and config.tokenizer != config.model:
        source = find_small_files(config.tokenizer, config)
    loaded = _load(source, read_config(folder) if source == folder else None)
    loaded.chat_template = (
        given
        or loaded.chat_template
        or _kept_apart(source)
        or _kept_apart(folder)
        or _plain(loaded)
    )
    _check_syntax(loaded, "of --chat-template" if given else f"in {source}")
    return Tokenizer(loaded)


def _load(folder: Path, settings: Any) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow to import

    try:
        with _as_plain_utf8(folder) as clean:
            own = clean / "tokenizer_config.json"
            named = read_json(own).get("tokenizer_class") if own.exists() else None
            # AutoTokenizer may prefer the family's class, which rebuilds parts of tokenizer.json.
            is_generic = named in ("PreTrainedTokenizerFast", "TokenizersBackend")
            kind: Any = PreTrainedTokenizerFast if is_generic else AutoTokenizer
            options = {} if is_generic or settings is None else {"config": settings}
            loaded = kind.from_pretrained(clean, trust_remote_code=False, **options)
        # Without its files, transformers quietly makes a tokenizer that knows no words.
        if "a" not in loaded.decode(loaded.encode("a", add_special_tokens=False)[:1]):
            raise ValueError("it has no vocabulary")
        if not hasattr(loaded, "backend_tokenizer"):
            raise ValueError("it has no tokenizer.json")
        return loaded
    except TreadleError:
        raise
    except Exception as error:
        _name_the_damaged_file(folder)
        raise TreadleError(
            f"The tokenizer in {folder} cannot be loaded ({describe(error)}). Copy tokenizer.json "
            "and tokenizer_config.json from the original model, or give its name to --tokenizer."
        ) from error


@contextmanager
def _as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder, or a copy without the byte order marks that transformers fails on or keeps."""
    paths = [folder / name for name in _TEXT_FILES if (folder / name).is_file()]
    paths += folder.glob("additional_chat_templates/*.jinja")
    texts = {path: read_text(path).encode() for path in paths}
    if all(text == path.read_bytes() for path, text in texts.items()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        for path, text in texts.items():
            (copy := name / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            copy.write_bytes(text)
        for path in folder.iterdir():
            if not (link := Path(name, path.name)).exists():
                link.symlink_to(path.absolute())
        yield Path(name)


def _name_the_damaged_file(folder: Path) -> None:
    for path in (folder / name for name in (*_TEXT_FILES, "tokenizer.model")):
        if is_lfs_pointer(path):
            raise unreadable(path, ValueError())
        if path.suffix == ".json" and path.exists():
            read_json(path)


def _given_template(value: str) -> str:
    if os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113 (never raise)
        value = read_text(Path(path))
    elif "{" not in value:
        raise TreadleError(
            f"There is no file {value!r}. Give --chat-template a Jinja file or text."
        )
    if "{" not in value:
        raise TreadleError(f"{path} is not a Jinja template. Check --chat-template.")
    return value


def _kept_apart(folder: Path) -> Any:
    """A template that the tokenizer did not bring: a processor's, or that of the model itself."""
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    paths = (folder / name for name in ("chat_template.json", "tokenizer_config.json"))
    templates = (read_json(path).get("chat_template") for path in paths if path.exists())
    found = next(filter(None, templates), None)
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def _plain(loaded: Any) -> str:
    _log.warning(
        'The model has no chat template, so chats are written as plain "User:" and "Assistant:" '
        "lines. Give --chat-template for another."
    )
    # A template must write the start token itself.
    starts = loaded.bos_token and loaded.encode("")[:1] == [loaded.bos_token_id]
    return ("{{ bos_token }}" if starts else "") + _PLAIN_TEMPLATE


def _check_syntax(loaded: Any, where: str) -> None:
    from jinja2 import TemplateSyntaxError

    try:
        loaded.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise TreadleError(
            f"The chat template {where} has a fault in line {error.lineno} ({describe(error)}). "
            "Give --chat-template a correct one."
        ) from None
    except Exception:  # a template may refuse this conversation, and take others
        return

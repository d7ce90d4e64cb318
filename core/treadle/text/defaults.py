"""A model's own sampling defaults and end tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpoints.folder import read_json, whole_numbers
from treadle.errors import InvalidRequestError, TreadleError
from treadle.sampling_params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class Defaults:
    end_tokens: frozenset[int]
    suppressed: frozenset[int] = frozenset()  # Gemma 4 would write its images' markers otherwise
    max_new_tokens: int | None = None
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1


_FILE = "generation_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OTHER_OVERRIDES = ("max_new_tokens", "do_sample", "eos_token_id")
_OVERRIDES = "--override-generation-config"


def read_defaults(
    folder: Path,
    tokenizer_end: int | None,
    generation_config: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> Defaults:
    """`generation_config` is auto, vllm or a folder. End and suppressed tokens hold with each."""
    own = [folder / _FILE] if (folder / _FILE).exists() else []
    chosen = {"auto": own, "vllm": []}.get(generation_config)
    if chosen is None:
        chosen = [Path(generation_config).expanduser() / _FILE]
        if not chosen[0].is_file():
            raise TreadleError(
                f"There is no {chosen[0]}. Give --generation-config auto, vllm or its folder."
            )
    ends = {end for path in {*own, *chosen} for end in _end_tokens(path)}
    ends = ends or set(_end_tokens(folder / "config.json"))
    # The tokenizer's too: a fine-tune's chat template often ends turns with no other.
    ends.update([] if tokenizer_end is None else [tokenizer_end])
    sampling = _sampling(read_json(chosen[0]), str(chosen[0])) if chosen else {}
    if overrides:
        if unknown := overrides.keys() - {*_SAMPLING, *_OTHER_OVERRIDES}:
            raise TreadleError(
                f"{_OVERRIDES} cannot set {min(unknown)}. "
                f"It takes {', '.join((*_SAMPLING, *_OTHER_OVERRIDES))}."
            )
        ends.update(_ids(overrides, "eos_token_id", _OVERRIDES))
        sampling |= _sampling(overrides, _OVERRIDES)
    suppressed = (_ids(read_json(path), "suppress_tokens", str(path)) for path in (*own, *chosen))
    return Defaults(
        end_tokens=frozenset(ends), suppressed=frozenset().union(*suppressed), **sampling
    )


def _sampling(given: Mapping[str, Any], source: str) -> dict[str, Any]:
    settings = {name: whole_numbers(value) for name, value in given.items()}
    values = {name: settings[name] for name in _SAMPLING if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    try:
        SamplingParams(max_tokens=settings.get("max_new_tokens"), **values)
    except InvalidRequestError as error:
        raise TreadleError(f"In {source}, {error}") from None
    if settings.get("max_new_tokens") is not None:
        values["max_new_tokens"] = settings["max_new_tokens"]
    return values


def _end_tokens(path: Path) -> list[int]:
    settings = read_json(path)
    if "eos_token_id" not in settings and isinstance(settings.get("text_config"), dict):
        settings = settings["text_config"]
    return _ids(settings, "eos_token_id", str(path))


def _ids(settings: Mapping[str, Any], name: str, source: str) -> list[int]:
    ids = whole_numbers(settings.get(name))
    ids = [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]
    if not all(isinstance(token, int) for token in ids):
        raise TreadleError(f"In {source}, {name} must be a token id or a list of them.")
    return ids

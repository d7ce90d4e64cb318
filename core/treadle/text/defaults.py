"""A model's own sampling defaults and end tokens."""

from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoints.folder import read_json
from treadle.errors import InvalidRequestError, TreadleError
from treadle.sampling_params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class Defaults:
    end_tokens: frozenset[int]
    max_new_tokens: int | None = None
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1


_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def read_defaults(folder: Path, tokenizer_end: int | None) -> Defaults:
    path = folder / "generation_config.json"
    settings = read_json(path) if path.exists() else {}
    values = {name: settings[name] for name in _SAMPLING if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    try:
        SamplingParams(max_tokens=settings.get("max_new_tokens"), **values)
    except InvalidRequestError as error:
        raise TreadleError(f"In {path}, {error}") from None

    ends = settings.get("eos_token_id")
    if ends is None:
        ends = read_json(folder / "config.json").get("eos_token_id")
    # The tokenizer's too: a fine-tune's chat template often ends turns with no other.
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer_end]
    if not all(end is None or isinstance(end, int) for end in ends):
        raise TreadleError(f"In {path}, eos_token_id must be a token id or a list of them.")
    return Defaults(
        end_tokens=frozenset(end for end in ends if end is not None),
        max_new_tokens=settings.get("max_new_tokens"),
        **values,
    )

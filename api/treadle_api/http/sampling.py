"""The sampling parameters that several protocols share."""

# ruff: noqa: RUF012 (pydantic copies a default for each object)

from typing import Any, ClassVar

from treadle import InvalidRequestError, SamplingParams
from treadle_api.http.fields import Items, Object, SwitchedOff

# llama.cpp's, with the values that leave them off.
MISSING_SAMPLERS: SwitchedOff = {
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "tfs_z": (1,),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_RANDOM_SEEDS = (-1, 2**32 - 1)


class Sampling(Object):
    """Those that OpenAI, vLLM and llama.cpp name alike."""

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    stop: str | Items[str] = []


class LlamaSampling(Sampling):
    """As Ollama and llama-server have them."""

    # These only tune the samplers above.
    ignored = frozenset(
        {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
        | {"dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"}
    )
    switched_off: ClassVar[SwitchedOff] = MISSING_SAMPLERS
    repeat_penalty: float | None = None
    repeat_last_n: int = -1  # the tokens that the penalties look back over; -1 is all

    def sampling_params(self, max_tokens: int, **others: Any) -> SamplingParams:
        """A negative `max_tokens` is no limit."""
        return SamplingParams(
            max_tokens=None if max_tokens < 0 else max_tokens,
            seed=None if self.seed in _RANDOM_SEEDS else self.seed,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            stop=self.stop,
            **self._penalties(),
            **others,
        )

    def _penalties(self) -> dict[str, Any]:
        if self.repeat_last_n == 0:
            return {"repetition_penalty": 1}
        has_penalty = self.presence_penalty or self.frequency_penalty
        if self.repeat_last_n > 0 and (has_penalty or self.repeat_penalty not in (None, 1)):
            raise InvalidRequestError(
                "repeat_last_n cannot hold, since penalties have no window here. "
                "Leave it out, or set it to -1.",
                "repeat_last_n",
            )
        return {
            "repetition_penalty": self.repeat_penalty,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
        }

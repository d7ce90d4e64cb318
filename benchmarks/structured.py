"""Decode speed with and without a JSON schema, on a real model."""

import argparse
import itertools
import time
from dataclasses import dataclass

from llguidance import LLMatcher
from msgspec.structs import replace

from benchmarks.models import REAL_MODELS
from treadle import SamplingParams
from treadle.config import FORMATS, EngineConfig
from treadle.engine.engine import Engine
from treadle.engine.model import load_model
from treadle.models.finding import find_model
from treadle.text.frontend import Frontend
from treadle.text.loading import open_tokenizer

_FIELDS = {
    "name": {"type": "string"},
    "born": {"type": "integer"},
    "field": {"enum": ["physics", "biology", "mathematics"]},
    "known_for": {"type": "string"},
}
_PERSON = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "items": {"type": "object", **_PERSON}, "minItems": 20}
_QUESTION = "List twenty scientists as JSON, with name, born, field and known_for."
_TOKENS = 150


@dataclass
class _Run:
    engine: Engine
    decoded: int = 0
    seconds: float = 0

    def step(self) -> None:
        start = time.perf_counter()
        updates = self.engine.step()
        if errors := [update.error for update in updates if update.error]:
            raise SystemExit(f"error: {errors[0]}")
        # A step with a first token has a prefill in it.
        if updates and not any(update.scheduled_at for update in updates):
            self.seconds += time.perf_counter() - start
            self.decoded += sum(len(update.tokens) for update in updates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODELS["smollm2-360m"])
    parser.add_argument("--format", choices=FORMATS, default="sym_int4")
    args = parser.parse_args()
    # Drafts would favour whichever text repeats more.
    config = EngineConfig(model=args.model, load_in_low_bit=args.format, speculative_method="off")
    folder = find_model(config)
    tokenizer = open_tokenizer(config, folder)
    plain, bound = (Engine(load_model(config, folder), config) for _ in range(2))
    bound.use_tokenizer(tokenizer.to_json)
    frontend = Frontend(folder, tokenizer, plain.model.limits)
    prompt = tokenizer.encode_chat([{"role": "user", "content": _QUESTION}])
    grammar = LLMatcher.grammar_from_json_schema(_SCHEMA, {"whitespace_flexible": False})

    print("| Streams | Temperature | Free | With a schema | Ratio |" + "\n" + "| --- " * 5 + "|")
    for streams, temperature in itertools.product((1, 16), (0, 0.8)):
        params = SamplingParams(
            n=streams, temperature=temperature, seed=0, max_tokens=_TOKENS, ignore_eos=True
        )
        for reply in frontend.prepare(prompt, params, is_chat=True):
            plain.add(reply.job)
            bound.add(replace(reply.job, grammar=grammar))
        runs = [_Run(plain), _Run(bound)]
        # The engines take turns, so that both meet the same noise.
        while busy := [run for run in runs if run.engine.is_busy]:
            min(busy, key=lambda run: run.decoded).step()
        free, held = (run.decoded / run.seconds for run in runs)
        print(f"| {streams} | {temperature} | {free:.1f} | {held:.1f} | {held / free:.2f} |")


if __name__ == "__main__":
    main()

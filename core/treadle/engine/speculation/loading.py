"""Chooses what drafts, from the settings and from what the model has."""

import logging
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from treadle.config import EngineConfig
from treadle.engine.cache.manager import CacheManager
from treadle.engine.model import Model, load_beside, warm_up
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.guessers import DraftModel, Guesser, PredictionHead
from treadle.engine.speculation.lookup import MOST_ROWS
from treadle.engine.speculation.speculator import Speculator
from treadle.errors import TreadleError, describe
from treadle.models.finding import find_model
from treadle.text.loading import open_tokenizer

_log = logging.getLogger(__name__)
_SHARED_TOKENS = 0.98  # models of one family often name a few reserved tokens differently


def open_speculator(
    model: Model, config: EngineConfig, cache: CacheManager, seconds_per_token: float
) -> Speculator | None:
    method = config.speculative_method
    if method == "off":
        return None
    # A device that compiles vouches for that step, and not for PyTorch's ops in the interpreter.
    is_vouched_for = not (model.interpreted_because and model.kernels.compile_hook)
    if not (model.device.batch_invariant and is_vouched_for):
        if method in ("draft", "mtp") or config.draft_config:
            _log.warning(
                "Speculation stays off: on the %s backend, a draft could change the output.",
                model.backend,
            )
        return None
    guesser: Guesser | None = None
    if draft_config := config.draft_config:
        try:
            draft = _load_draft(model, config, draft_config)
            guesser = DraftModel(draft, config.enable_prefix_caching)
        except Exception as error:
            if method == "draft":
                raise
            # Command lines have carried --speculative-model since before it had an effect.
            _log.warning("%s The draft model is not used.", describe(error))
    elif model.prediction_step:
        _log.info("Speculation: the model's own prediction head")
        guesser = PredictionHead(model, cache)
    budget, most = DraftBudget(seconds_per_token), config.num_speculative_tokens
    return Speculator(guesser, model.kernels.sampler, model.limits.vocab_size, budget, most)


def _load_draft(model: Model, config: EngineConfig, own: EngineConfig) -> Model:
    folder = find_model(own)
    ours, theirs = _vocabulary(config, model.folder), _vocabulary(own, folder)
    if len(ours & theirs) < _SHARED_TOKENS * len(ours | theirs):
        raise TreadleError(
            f"The draft model {own.model} has another vocabulary than the model that is served. "
            "Give --speculative-model a smaller model of the same family."
        )
    _log.info("Speculation: the draft model %s, whose own weights and cache follow", own.model)
    # With more streams than these, a step has no rows to spare for drafts.
    draft = load_beside(model, replace(own, max_num_seqs=MOST_ROWS // 2), folder)
    warm_up(draft)
    return draft


def _vocabulary(config: EngineConfig, folder: Path) -> set[tuple[str, int]]:
    return set(Tokenizer.from_str(open_tokenizer(config, folder).to_json()).get_vocab().items())
